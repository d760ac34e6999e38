"""The logs of MindSpore's ClusterMonitor, one for each rank."""

import time
from collections import defaultdict

from trainer.callbacks.output_folder import OutputFolder
from trainer.layout.mesh import Mesh
from trainer.schema.callbacks.monitors import ClusterMonitorSpec
from trainer.schema.parallel import ParallelSpec
from trainer.state import Lap

_SECONDS_BETWEEN_WRITES = 0.5


class PerfLogs:
    """Writes each rank's groups and step times in MindSpore's format."""

    def __init__(
        self, spec: ClusterMonitorSpec, parallel: ParallelSpec, job: str, files: OutputFolder
    ) -> None:
        self._spec = spec
        self._parallel = parallel
        self._job = job
        self._files = files
        self._names: dict[int, str] = {}
        self._unwritten: defaultdict[str, list[str]] = defaultdict(list)
        self._written_at = 0.0

    def open(self, rank: int, pid: int) -> None:
        """Start the log of a process that has taken a rank, and remove that device's old ones."""
        node, local = divmod(rank, self._parallel.workers)
        folder = f"node-{node}/" if self._parallel.nodes > 1 else ""
        self._unwritten.pop(self._names.get(rank, ""), None)
        self._names[rank] = name = f"{folder}perf_ms_{pid}_{local}.log"
        self._files.make_folder(folder)
        self._files.remove(f"{folder}perf_ms_[0-9]*_{local}.log")
        lines = [f"UUID:{self._job}", "FRAMEWORK:MindSpore", f"GLOBAL RANKID:{rank}"]
        lines += _group_lines(self._parallel.mesh()) if self._spec.groups else []
        self._files.replace(name, _joined(lines))

    def add(self, rank: int, lap: Lap, began: float) -> None:
        """Log the steps of a sink, which share its time evenly."""
        if self._spec.step_times and rank in self._names:
            edges = [
                round(1000 * (began + lap.seconds * n / lap.steps)) for n in range(lap.steps + 1)
            ]
            lines = (f"STEPTIME:{edges[n]},{edges[n + 1]}" for n in range(lap.steps))
            self._unwritten[self._names[rank]] += lines

    def tick(self) -> None:
        if time.monotonic() - self._written_at >= _SECONDS_BETWEEN_WRITES:
            self.flush()

    def flush(self) -> None:
        self._written_at = time.monotonic()
        while self._unwritten:
            name, lines = self._unwritten.popitem()
            self._files.append(name, _joined(lines))


def _group_lines(mesh: Mesh) -> list[str]:
    return [
        *(f"PP:{ranks}" for ranks in mesh.groups("replicas", "shard", "tensor")),
        *(f"dp:{ranks}" for ranks in mesh.groups("replicas", "shard")),
        *(f"tp:{ranks}" for ranks in mesh.groups("tensor")),
    ]


def _joined(lines: list[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()
