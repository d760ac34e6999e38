"""Rules that span several groups. Those of one type are in its node's `conflicts`."""

from collections.abc import Collection, Iterator, Mapping
from functools import partial

from trainer.errors import Problem
from trainer.schema.base import Conflict, Key, walk
from trainer.schema.callbacks.deciders import NO_LENGTH, TRAIN_LOSS
from trainer.schema.parallel import MAX_WORKERS_PER_HOST
from trainer.schema.run import RunSpec
from trainer.schema.shape import within

RIVALS = {"epochs": "steps", "steps": "epochs"}
"""Setting one of these clears the other in earlier layers."""

TRAINING_MODES = ("fit", "check", "drill")
SCORING_MODES = ("eval", "explain")
"""Those that compare a trained model's outputs with labels."""
ANSWERING_MODES = ("predict", "serve")

_HELD_OUT = "held_out=true predicts the run's validation and test rows."
_NEED_NO_INPUT = ("custom", "series")
_USED_BY = {
    "input": ("eval", "predict", "explain", "export", "inspect"),
    "strategy": ("export", "inspect"),
    "output": ("check", "eval", "predict", "explain", "export", "report"),
    "weights": ("eval", "predict", "explain", "serve", "export", "inspect"),
    "prompt": ("predict",),
    "pause_at": ("fit", "check"),
    "held_out": ("predict",),
}


def cross_check(
    spec: RunSpec, stated: Collection[Key], doubtful: Collection[Key], environ: Mapping[str, str]
) -> list[Problem]:
    """The conflicts that do not rest on a `doubtful` key. `stated` keys were set by the user."""
    conflicts = [*_invocation(spec), *_generation(spec, stated), *_of_other_modes(spec, stated)]
    if spec.mode in TRAINING_MODES:
        conflicts += [found for _, node in walk(spec) for found in node.conflicts(spec)]
        conflicts += _monitoring(spec)
        conflicts += [*_length(spec, stated), *_batches(spec), *_workers(spec, environ)]
    return [
        Problem(conflict.key, conflict.reason)
        for conflict in conflicts
        if not any(
            within(tuple(key.split(".")), bad)
            for key in ("mode", conflict.key, *conflict.others)
            for bad in doubtful
        )
    ]


def _invocation(spec: RunSpec) -> Iterator[Conflict]:
    mode = spec.mode
    if mode == "export" and spec.output is None:
        yield Conflict("output", "mode=export needs output=FILE.")
    for key, modes in _USED_BY.items():
        if getattr(spec, key) is not None and mode not in modes:
            yield Conflict(key, f"mode={mode} has no use for it. It is for: {', '.join(modes)}.")
    if spec.run_dir is not None or mode in TRAINING_MODES:
        return
    if mode in ("export", "inspect"):
        if spec.input is None:
            yield Conflict("input", f"mode={mode} needs input=FILE, or run_dir=.", ("run_dir",))
    elif mode == "report":
        yield Conflict("run_dir", "mode=report needs run_dir=, the directory of a run or a sweep.")
    elif not str(spec.weights).lower().endswith(".onnx"):
        reason = f"mode={mode} needs run_dir=, the directory of a run, or weights=FILE.onnx."
        yield Conflict("run_dir", reason, ("weights",))


def _generation(spec: RunSpec, stated: Collection[Key]) -> Iterator[Conflict]:
    """Check the keys of `predict`. Whether the model writes text is known only once it is open."""
    if spec.mode == "serve":
        return
    if spec.mode != "predict":
        for key in generation_keys(stated):
            yield Conflict(key, f"mode={spec.mode} has no use for it. It is for: predict.")
    elif spec.held_out:
        for key in filter(partial(getattr, spec), ("input", "prompt")):
            yield Conflict("held_out", f"{key} is set too. Give one of the two.", (key,))
    elif spec.input is None and spec.prompt is None and spec.data.type not in _NEED_NO_INPUT:
        reason = "mode=predict needs input=FILE, or prompt=TEXT for a language model."
        yield Conflict("input", f"{reason}\n{_HELD_OUT}", ("prompt",))
    elif spec.input is not None and spec.prompt is not None:
        yield Conflict("prompt", "input is set too. Give one of the two.", ("input",))


def _of_other_modes(spec: RunSpec, stated: Collection[Key]) -> Iterator[Conflict]:
    """Refuse the keys of a group that is named after another mode."""
    for key in stated:
        if len(key) == 2 and key[0] in ("explain", "export", "serve") and key[0] != spec.mode:
            yield Conflict(
                ".".join(key), f"mode={spec.mode} has no use for it. It is for: {key[0]}."
            )


def generation_keys(stated: Collection[Key]) -> list[str]:
    """The keys of `generate` among the `stated` ones."""
    return sorted(f"generate.{key[1]}" for key in stated if len(key) == 2 and key[0] == "generate")


def _length(spec: RunSpec, stated: Collection[Key]) -> Iterator[Conflict]:
    length = tuple(RIVALS)
    if spec.epochs is not None and spec.steps is not None:
        yield Conflict("steps", f"epochs={spec.epochs} is set too. Give one of the two.", length)
    early_stopping = spec.callbacks.early_stopping
    if spec.open_ended and early_stopping is None and ("callbacks", "early_stopping") in stated:
        reason = f"{NO_LENGTH}, so this one would never end. Set epochs or steps."
        yield Conflict("callbacks.early_stopping", reason, length)


def _monitoring(spec: RunSpec) -> Iterator[Conflict]:
    callbacks = spec.callbacks
    watchers: list[tuple[str, str, str | None, tuple[str, ...]]] = []
    for name, callback in callbacks.monitoring.items():
        who = f"{name.replace('_', ' ').capitalize()} is on"
        watchers.append((who, f"remove it with ~callbacks.{name}", callback.monitor, ()))
    if spec.open_ended and callbacks.early_stopping is None:
        watchers.append((NO_LENGTH, "set epochs or steps", None, tuple(RIVALS)))
    timed = spec.eval_every.unit == "seconds"
    for who, way_out, monitor, rests_on in watchers:
        if spec.data.valid == 0 and monitor != TRAIN_LOSS:
            reason = (
                f"{who}, which needs a validation set. Give a fraction or a file, or {way_out}."
            )
            yield Conflict("data.valid", reason, rests_on)
        if timed and not (callbacks.evaluate_at and callbacks.evaluate_at.only):
            reason = (
                f"{who}, so a time here would make the result depend on the clock. "
                f"Give steps or epochs, or {way_out}."
            )
            yield Conflict("eval_every", reason, rests_on)


def _batches(spec: RunSpec) -> Iterator[Conflict]:
    if spec.micro_batch_size is None:
        if spec.parallel.reproducible:
            reason = "It needs micro_batch_size, which fixes the pieces that a batch is cut into."
            yield Conflict("parallel.reproducible", reason, ("micro_batch_size",))
    elif spec.micro_batch_size != "auto" and spec.micro_batch_size > spec.batch_size:
        reason = f"It is a part of a batch, so at most batch_size={spec.batch_size}. Raise that."
        yield Conflict("micro_batch_size", reason, ("batch_size",))


def _workers(spec: RunSpec, environ: Mapping[str, str]) -> Iterator[Conflict]:
    if spec.parallel.workers > MAX_WORKERS_PER_HOST and spec.mode != "check":
        reason = f"A host runs at most {MAX_WORKERS_PER_HOST}. Set parallel.nodes for several."
        yield Conflict("parallel.workers", reason)
        return
    if "WORLD_SIZE" in environ or "SLURM_NTASKS" in environ:
        return  # The job launcher decides the counts, which are not settled yet.
    counts, ranks = ("parallel.workers", "parallel.nodes"), spec.parallel.ranks
    if spec.batch_size < (parts := spec.parallel.mesh().batch_parts):
        reason = f"Each of the {parts} workers needs an example. Raise it, or use fewer workers."
        yield Conflict("batch_size", reason, counts)
    no_such = f"There is no such worker: the highest rank is {ranks - 1}."
    if spec.logging.ranks != "all" and max(spec.logging.ranks, default=0) >= ranks:
        yield Conflict("logging.ranks", no_such, counts)
    for index, injection in enumerate(spec.fault_tolerance.inject):
        if injection.rank >= ranks:
            yield Conflict(f"fault_tolerance.inject.{index}.rank", no_such, counts)
