"""`trainer.fit`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.api.frames import is_array, is_series
from trainer.api.process import run_job
from trainer.api.run import Run, StrPath
from trainer.api.stored import Data, as_data, is_in_memory, is_pair, with_labels
from trainer.api.words import Words, key_of, names_a_file
from trainer.config.flow import unquoted
from trainer.errors import RunError, refuse
from trainer.rundir.paths import RunDir
from trainer.schema.shape import dotted

_SPLITS = ("data.path", "data.valid", "data.test")


def fit(*words: str, data: Any = None, run_dir: StrPath | None = None, **settings: Any) -> Run:
    """Train a run, or resume `run_dir`, as the command `train` does with the same `words`.

    A keyword sets the key of its name: `epochs=5`, `optimizer={"lr": 0.01}`. `label`, `valid`,
    `test`, `loss`, `metrics` and `key_file` are short for those of `data`, `task` and `checkpoint`.
    A class or function stands for its `_target_`, wherever it is defined, and `functools.partial`
    gives it arguments.

    `data` is a path, a frame of pandas, polars or Arrow, records, texts, `(inputs, labels)`, arrays
    by name, or a dataset. The run keeps a copy of what is in memory, but for a dataset.

    An interrupt saves and stops the run, and then raises `KeyboardInterrupt`. Bad input raises
    `InputError`, and a run that fails `RunError`.
    """
    settings = {dotted(key_of(name)): value for name, value in settings.items()}
    settings = _settings_of_data(data) | settings
    in_memory = _take_data(settings)
    if run_dir is not None:
        settings["run_dir"] = Path(run_dir)
    (command := Words()).add(words, settings)
    for word in command.words:
        if word.startswith("run_dir="):
            command.find_code_of(RunDir(Path(unquoted(word.partition("=")[2])).expanduser()))
    if (path := run_job("fit", command, in_memory)) is None:
        raise RunError("This process has helped to train the run, and another holds its result.")
    return Run(path, Words(["trust_code=true"], command.code))


def _settings_of_data(data: Any) -> dict[str, Any]:
    if data is None:
        return {}
    if is_in_memory(data) or names_a_file(data):
        return {"data.path": data}
    if isinstance(data, Mapping):
        splits = {f"data.{n}": v for n, v in data.items() if f"data.{n}" in _SPLITS}
        rest = {name: value for name, value in data.items() if f"data.{name}" not in splits}
        return ({"data": rest} if rest else {}) | splits
    if isinstance(data, str) or callable(data) or not hasattr(data, "__getitem__"):
        return {"data": data}

    def dataset() -> Any:
        return data

    return {"data": dataset}


def _take_data(settings: dict[str, Any]) -> dict[str, Data]:
    """Move what is in memory out of the settings. Labels that are given apart join their rows."""
    given = {key: settings.pop(key) for key in _SPLITS if is_in_memory(settings.get(key))}
    found = {key: as_data(value, key) for key, value in given.items()}
    if is_series(labels := settings.get("data.label")) or is_array(labels):
        if "data.path" not in found:
            raise refuse("data.label", "For data in a file, give the name of the column.")
        found["data.path"] = with_labels(found["data.path"], settings.pop("data.label"), "label")
    elif not is_pair(given.get("data.path")):
        return found
    settings.setdefault("data.label", "y" if isinstance(found["data.path"], dict) else "label")
    return found
