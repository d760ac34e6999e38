"""`trainer.fit`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.api.frames import columns_of_frame, is_array, is_frame, is_of, is_series
from trainer.api.process import run_job
from trainer.api.run import Run, StrPath
from trainer.api.stored import Data, as_data, is_in_memory, is_pair
from trainer.api.words import Words, key_of, names_a_file
from trainer.config.flow import unquoted
from trainer.errors import RunError, refuse, require_linux
from trainer.rundir.paths import RunDir
from trainer.schema.shape import dotted
from trainer.wording import quoted

_SPLITS = ("data.path", "data.valid", "data.test")


def fit(*words: str, data: Any = None, run_dir: StrPath | None = None, **settings: Any) -> Run:
    """Train a run, or resume `run_dir`, as the command `train` does with the same `words`.

    A keyword sets the key of its name: `epochs=5`, `optimizer={"lr": 0.01}`. `label`, `valid`,
    `test`, `loss`, `metrics` and `key_file` are short for those of `data`, `task` and `checkpoint`.
    A class or function stands for its `_target_`, wherever it is defined, and `functools.partial`
    gives it arguments.

    `data` is a path, a frame of pandas, polars or Arrow, records, texts, `(inputs, labels)`, arrays
    or columns by name, or a dataset. The run keeps a copy of what is in memory, but for a dataset.

    An interrupt saves and stops the run, and then raises `KeyboardInterrupt`. Bad input raises
    `InputError`, and a run that fails `RunError`.
    """
    require_linux()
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
    rows = given.get("data.path")
    if _are_labels(settings.get("data.label"), rows):
        if rows is None:
            raise refuse("data.label", "For data in a file, give the name of the column.")
        given["data.path"] = rows = (rows, settings.pop("data.label"))
    found = {key: as_data(value, key) for key, value in given.items()}
    if rows is not None and is_pair(rows):
        if not isinstance(table := found["data.path"], dict):
            _refuse_labels_among_inputs(rows[1], table.column_names[:-1])
        settings.setdefault("data.label", "y" if isinstance(table, dict) else "label")
    return found


def _are_labels(value: Any, rows: Any) -> bool:
    """Whether `label=` holds the labels, and not the names of columns, which each come once."""
    if rows is not None and isinstance(value, list | tuple):
        numbered = rows.columns if is_of(rows, "pandas", "DataFrame") else ()
        names = {v for v in value if isinstance(v, str) or (type(v) is int and v in numbered)}
        return len(names) < len(value)
    return is_series(value) or is_array(value) or is_frame(value)


def _refuse_labels_among_inputs(labels: Any, inputs: list[str]) -> None:
    names = columns_of_frame(labels) if is_frame(labels) else [getattr(labels, "name", None)]
    for name in (name for name in names if name and name in inputs):
        reason = f"The labels come from the column {quoted(name)}, which would be an input too."
        raise refuse("data.label", f"{reason} Give label={name!r}, or drop the column.")
