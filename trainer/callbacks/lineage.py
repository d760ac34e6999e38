"""Where a run came from, for TensorBoard and MLflow."""

import platform
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from typing import Any, Self

import yaml

from trainer.data import Dataset
from trainer.rundir.paths import RunDir
from trainer.schema.secrets import masked, without_credentials

_GIT_SECONDS = 5


@dataclass(frozen=True)
class Lineage:
    """A run's config, the hashes of its data, its libraries' versions and its git commit."""

    config: str
    facts: dict[str, str]
    """What the config does not say."""

    @classmethod
    def of(cls, run: RunDir, dataset: Dataset, parameters: int) -> Self:
        """Collect it, without secrets.

        The config is the file's, with `${oc.env:...}` unresolved.
        """
        splits = {"train": dataset.train, "valid": dataset.valid, "test": dataset.test}
        facts = {
            "parameters": str(parameters),
            **{f"examples.{name}": str(len(split)) for name, split in splits.items() if split},
            **{f"hash.{key}": digest for key, digest in dataset.preprocessing.digests.items()},
            "version.python": platform.python_version(),
        }
        for package in ("train", "torch", "numpy"):
            with suppress(metadata.PackageNotFoundError):
                facts[f"version.{package}"] = metadata.version(package)
        if commit := _git("rev-parse", "HEAD"):
            facts["git.commit"] = commit
            if (changes := _git("status", "--porcelain", "--untracked-files=no")) is not None:
                facts["git.modified"] = "true" if changes else "false"
        config = masked("", yaml.safe_load(run.config.read_bytes()))
        text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
        return cls(without_credentials(text), facts)

    def keys(self, under: str = "") -> dict[str, str]:
        """Return the config's values as it spells them, by dotted key."""
        found = _flattened(yaml.load(self.config, yaml.BaseLoader), "")
        return {key.removeprefix(under): value for key, value in found if key.startswith(under)}


def _flattened(node: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(node, list) and all(isinstance(item, str) for item in node):
        yield key, f"[{', '.join(node)}]"
    elif isinstance(node, dict | list):
        for name, item in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _flattened(item, f"{key}.{name}" if key else str(name))
    else:
        yield key, node


def _git(*arguments: str) -> str | None:
    """Run git where the command was typed, and return its output. None if that fails."""
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(
            ["git", "--no-optional-locks", *arguments],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=_GIT_SECONDS,
            text=True,
            errors="replace",
        ).strip()
    return None
