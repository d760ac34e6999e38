"""Requests to stop that come as files: `STOP`, and MindSpore's GracefulExit JSON."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path

from trainer.rundir.paths import RunDir
from trainer.schema.callbacks.deciders import OnRequestExitSpec

_LARGEST_JSON = 2**20
_SECONDS_BETWEEN_LOOKS = 0.05


class StopFiles:
    """Polls for stop requests. One from before the launch is ignored as stale."""

    def __init__(
        self,
        run: RunDir,
        spec: OnRequestExitSpec | None,
        launched_at: float,
        emit: Callable[..., None],
    ) -> None:
        """`launched_at` is in Unix seconds."""
        self._stop = run.stop
        self._config = Path(spec.config_file) if spec and spec.config_file else None
        self._looked_at = 0.0
        # Known by their stamps from here on, so a file server's clock matters only at the start.
        self._stale = {
            path: stamp for path, stamp in self._requests().items() if stamp < launched_at * 1e9
        }
        for path in self._stale:
            text = f"{path} asks for a stop, but is older than this launch, and so is ignored."
            emit("stale_request", path=str(path), message=text)
        if self._stop in self._stale:
            self._remove_stop()

    def request(self, now: float) -> str | None:
        """Name the file that asks for a stop, if one does."""
        if now - self._looked_at < _SECONDS_BETWEEN_LOOKS:
            return None
        self._looked_at = now
        for path, stamp in self._requests().items():
            if self._stale.get(path) != stamp:
                if path == self._stop:
                    self._remove_stop()
                return f"the file {path.name}"
        return None

    def _requests(self) -> dict[Path, int]:
        """Return the files that ask for a stop, with the times at which they were written."""
        found = {}
        with contextlib.suppress(OSError):
            found[self._stop] = self._stop.stat().st_mtime_ns
        with contextlib.suppress(OSError, ValueError, RecursionError):
            if self._config and self._config.is_file():
                stamp = self._config.stat().st_mtime_ns
                if _asks_for_exit(self._config):
                    found[self._config] = stamp
        return found

    def _remove_stop(self) -> None:
        with contextlib.suppress(OSError):
            self._stop.unlink()


def _asks_for_exit(path: Path) -> bool:
    with path.open("rb") as file:
        content = json.loads(file.read(_LARGEST_JSON))  # from bytes, so with any BOM or UTF
    return isinstance(content, dict) and content.get("GracefulExit") == 1
