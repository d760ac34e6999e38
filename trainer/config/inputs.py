"""Checks of a composed config against the files that it names and the run that it continues."""

import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from trainer.config.changes import Change
from trainer.config.layers import COMMAND_LINE, SAVED
from trainer.config.paths import exists, is_url, neighbour_hint
from trainer.errors import Problem
from trainer.schema.base import Key, Role
from trainer.schema.checks import ANSWERING_MODES, SCORING_MODES, TRAINING_MODES
from trainer.schema.data.mix import MixableSpec, training_paths
from trainer.schema.parallel import DEGREES, ParallelSpec
from trainer.schema.run import RunSpec
from trainer.schema.shape import dotted, leaves, shape_at, within
from trainer.schema.wording import spelled

_DESTINATIONS = (
    *("run_dir", "output", "checkpoint.mirror", "hydra.run.dir", "hydra.sweep.dir"),
    *("callbacks.flops.dir", "callbacks.cluster_monitor.dir", "callbacks.prometheus.dir"),
    *("callbacks.mlflow.tracking_uri", "callbacks.on_request_exit.export"),
    "callbacks.on_request_exit.config_file",  # written by whoever wants the stop
)


def missing_files(spec: RunSpec, origins: Mapping[Key, str]) -> Iterator[Problem]:
    """Refuse the input paths that do not exist."""
    for key, value in leaves(spec.model_dump(mode="json")):
        shape = shape_at(key)
        is_path = shape.path and isinstance(value, str) and value not in shape.choices
        is_input = is_path and dotted(key) not in _DESTINATIONS and not is_url(value)
        # These readers take a pattern of parts too, and say what they do not find.
        has_parts = spec.data.type in ("table", "tagged", "text_pairs", "series") or isinstance(
            spec.data, MixableSpec
        )
        is_pattern = is_input and has_parts and re.search(r"[*?[]", value)
        if is_input and not is_pattern and origins.get(key) != SAVED and not exists(value):
            yield Problem(dotted(key), f"There is no such file.{neighbour_hint(value)}")


def missing_data(spec: RunSpec, doubtful: Collection[Key], label: bool) -> Iterator[Problem]:
    """Refuse a training run with no data. With `label`, also a table with no label."""
    # A mistyped `data.pth` has been reported, and is no reason to ask for `data.path` too.
    if spec.mode not in TRAINING_MODES or any(
        key[:1] in (("data",), ("mode",)) for key in doubtful
    ):
        return
    if spec.run_dir is not None and spec.checkpoint.mirror is not None:
        return  # The config of a lost run directory may come back from its mirror.
    if spec.data.type == "custom":
        return
    if not training_paths(spec.data):
        reason = "There is nothing to train on. Give data.path=FILE, or +experiment=NAME."
        if spec.run_dir is not None:
            reason += "\nrun_dir holds no run to resume." + _run_hint(spec.run_dir)
        yield Problem("data.path", reason)
    asks = spec.needs_label and (label or spec.data.path is None)
    if asks and spec.data.type == "table" and not spec.data.label:
        yield Problem("data.label", "Name the column to predict: data.label=COLUMN.")


def without_a_run(
    spec: RunSpec, origins: Mapping[Key, str], doubtful: Collection[Key]
) -> Iterator[Problem]:
    """Check the keys of a mode that does not train, when there is no saved run to read."""
    if spec.run_dir is not None and spec.mode != "report":  # which takes sweeps too
        there = exists(spec.run_dir)
        what = "It holds no run: it has no config.yaml." if there else "It does not exist."
        yield Problem("run_dir", what + _run_hint(spec.run_dir))
    elif spec.input is not None or spec.mode == "report":
        for key, _ in leaves(spec.model_dump(mode="json")):
            # A recipe is there for training too, so only what was typed must matter here.
            if origins.get(key) == COMMAND_LINE and key not in doubtful and _is_unread(spec, key):
                yield Problem(dotted(key), f"mode={spec.mode} has no use for it. Leave it out.")


def _run_hint(run_dir: str) -> str:
    if not exists(run_dir):
        return neighbour_hint(run_dir)
    inside = sorted(config.parent.name for config in Path(run_dir).glob("*/config.yaml"))
    return f" Did you mean the run {inside[-1]} inside it?" if inside else ""


def refused_changes(
    spec: RunSpec, changes: list[Change], origins: Mapping[Key, str], doubtful: Collection[Key]
) -> Iterator[Problem]:
    """Refuse changes of a saved run that would falsify its state, or that the mode ignores."""
    mode = spec.mode
    for change in changes:
        key = tuple(change.key.split("."))
        if any(within(key, bad) or within(bad, key) for bad in doubtful):
            continue
        if mode not in TRAINING_MODES and origins.get(key) == SAVED:
            continue  # A file that moved, or another environment: nothing that was asked for.
        was = f"The run has {change.key}={spelled(change.old)}"
        if change.old == change.new:
            was = "The environment gave it another value when the run began"
        if change.role is Role.FIXED:
            way_out = "use a new run_dir" if mode in TRAINING_MODES else "train a new run"
            reason = f"{was}, and its saved state depends on that. Keep it, or {way_out}."
            yield Problem(change.key, reason)
        elif mode not in TRAINING_MODES and _is_unread(spec, key):
            yield Problem(change.key, f"{was}, and mode={mode} would ignore this. Leave it out.")


def _is_unread(spec: RunSpec, key: Key) -> bool:
    """Whether a mode that does not train would ignore the key."""
    if shape_at(key).role in (Role.INVOCATION, Role.PLACEMENT):
        return False
    read = ["checkpoint.key_file", "vars"]
    if spec.mode in (*ANSWERING_MODES, "export"):
        read += ["task.threshold"]
    if getattr(spec.task, "threshold", None) == "auto" or spec.mode == "explain":
        read += ["objective"]
    if spec.mode in (*SCORING_MODES, *ANSWERING_MODES):
        read += ["data.decimal", "data.date_order", "data.sheet", "data.encoding"]
        read += ["data.header", "data.quotes"]
        read += ["data.missing", "data.time_zone", "data.allow_drift", "threads"]
        read += [] if spec.input else ["data.readers"]
        read += [f"parallel.{name}" for name in (*DEGREES, "columns", "rows", "layers")]
    if spec.mode in SCORING_MODES:
        read += ["task"] if spec.input else ["task", "data"]
    if spec.mode == "eval":  # `EvalCallbacks` refuses those of their keys that are for training
        read += [f"callbacks.{name}" for name in ("hooks", "loss_monitor", "time_monitor")]
    if spec.mode == "predict" and spec.input is None:
        read += ["data.path", "data.valid", "data.test"]
    if spec.mode in ANSWERING_MODES and spec.run_dir is None:
        read += ["task.type", "task.target", "task.args"]  # An ONNX file cannot vouch for code.
    if spec.mode == "export" and spec.input is None:
        read += ["checkpoint.metadata"]
    elif spec.mode == "export" and spec.run_dir is None:
        read += ["data", "task", "model"]  # They describe the network for the file's weights.
    exports_run = spec.mode == "export" and spec.input is None
    of_the_run = spec.mode in (*SCORING_MODES, *ANSWERING_MODES) or exports_run
    if of_the_run and spec.weights not in (None, "best"):
        read += ["ema.evaluate"]  # A checkpoint holds both the weights and their average.
    return not any(within(key, tuple(name.split("."))) for name in read)


def idle_parallel_keys(parallel: ParallelSpec, origins: Mapping[Key, str]) -> list[Problem]:
    """Refuse typed `parallel` keys that have no effect. A recipe may serve every layout."""
    return [
        Problem(f"parallel.{key}", f"It has no use without parallel.{degree}. Set that too.")
        for key, degree in parallel.idle_keys().items()
        if origins.get(("parallel", key)) == COMMAND_LINE
    ]
