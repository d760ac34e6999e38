"""Rules that span several keys, and need neither torch nor the data."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from trainer.errors import Problem
from trainer.schema.callbacks.deciders import TRAIN_LOSS, LrMilestonesSpec
from trainer.schema.data import TextSpec
from trainer.schema.model import HuggingFaceSpec
from trainer.schema.parallel import MAX_WORKERS_PER_HOST
from trainer.schema.run import RunSpec
from trainer.schema.schedule import AnnealingSpec
from trainer.schema.shape import Key, within

RIVALS = {"epochs": "steps", "steps": "epochs"}
"""Setting one of these clears the other in earlier layers."""

TRAINING_MODES = ("fit", "check", "drill")

_NEEDED = {"export": ("output",)}
_USED_BY = {
    "input": ("eval", "predict", "export", "inspect"),
    "output": ("check", "eval", "predict", "export", "report"),
    "weights": ("eval", "predict", "export", "inspect"),
    "prompt": ("predict",),
}
_NO_LENGTH = "With neither epochs nor steps, the run ends by early stopping"


@dataclass(frozen=True)
class Conflict:
    key: str
    reason: str
    others: tuple[str, ...] = ()
    """The other keys that the verdict rests on."""


def cross_check(
    spec: RunSpec, stated: Collection[Key], doubtful: Collection[Key], environ: Mapping[str, str]
) -> list[Problem]:
    """The conflicts that do not rest on a `doubtful` key. `stated` keys were set by the user."""
    conflicts = [*_invocation(spec), *_generation(spec, stated)]
    if spec.mode in TRAINING_MODES:
        conflicts += [*_text(spec), *_pretrained(spec)]
        conflicts += [*_monitoring(spec), *_steering(spec), *_logging(spec)]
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
    for key in _NEEDED.get(mode, ()):
        if getattr(spec, key) is None:
            yield Conflict(key, f"mode={mode} needs {key}=FILE.")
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
    """Whether the model is a language model at all is known once it is open."""
    if spec.mode != "predict":
        for key in generation_keys(stated):
            yield Conflict(key, f"mode={spec.mode} has no use for it. It is for: predict.")
    elif spec.input is None and spec.prompt is None:
        reason = "mode=predict needs input=FILE, or prompt=TEXT for a language model."
        yield Conflict("input", reason, ("prompt",))
    elif spec.input is not None and spec.prompt is not None:
        yield Conflict("prompt", "input is set too. Give one of the two.", ("input",))


def generation_keys(stated: Collection[Key]) -> list[str]:
    return sorted(f"generate.{key[1]}" for key in stated if len(key) == 2 and key[0] == "generate")


def _text(spec: RunSpec) -> Iterator[Conflict]:
    data = spec.data
    if not isinstance(data, TextSpec):
        return
    label = ("data.label",)
    if data.label is None and data.text is not None:
        yield Conflict("data.label", "data.text names a table's column. Name its label too.")
    if data.label is None and data.tokenizer == "words":
        reason = "words drops case and spacing, so it cannot write text. Use characters."
        yield Conflict("data.tokenizer", reason, label)
    if data.label is None and data.split_seed:
        reason = "It has no use here: a language model holds out the end of its text."
        yield Conflict("data.split_seed", reason, label)
    if data.label is not None and data.stride != "auto":
        yield Conflict("data.stride", "It is for a language model, which has no data.label.", label)
    elif data.stride != "auto" and data.stride > data.context:
        reason = f"Above data.context={data.context}, it would skip some of the text."
        yield Conflict("data.stride", reason, ("data.context",))


def _pretrained(spec: RunSpec) -> Iterator[Conflict]:
    if not isinstance(spec.model, HuggingFaceSpec):
        return
    if spec.model.name is None:
        reason = "Name a folder, or a model on the Hub: model.name=distilbert/distilgpt2."
        yield Conflict("model.name", reason)
    if isinstance(spec.data, TextSpec) and spec.data.tokenizer in ("characters", "words"):
        reason = "A pretrained model understands only its own tokens. Use auto."
        yield Conflict("data.tokenizer", reason, ("model.type",))


def _length(spec: RunSpec, stated: Collection[Key]) -> Iterator[Conflict]:
    length = tuple(RIVALS)
    if spec.epochs is not None and spec.steps is not None:
        yield Conflict("steps", f"epochs={spec.epochs} is set too. Give one of the two.", length)
    if spec.open_ended and isinstance(spec.schedule, AnnealingSpec):
        reason = "This schedule is laid out over the whole run. Set epochs or steps."
        yield Conflict("schedule.type", reason, length)
    early_stopping = spec.callbacks.early_stopping
    if spec.open_ended and early_stopping is None and ("callbacks", "early_stopping") in stated:
        reason = f"{_NO_LENGTH}, so this one would never end. Set epochs or steps."
        yield Conflict("callbacks.early_stopping", reason, length)


def _monitoring(spec: RunSpec) -> Iterator[Conflict]:
    callbacks = spec.callbacks
    watchers: list[tuple[str, str, str | None, tuple[str, ...]]] = []
    for name, callback in callbacks.monitoring.items():
        who = f"{name.replace('_', ' ').capitalize()} is on"
        watchers.append((who, f"remove it with ~callbacks.{name}", callback.monitor, ()))
    if spec.open_ended and callbacks.early_stopping is None:
        watchers.append((_NO_LENGTH, "set epochs or steps", None, tuple(RIVALS)))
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


def _steering(spec: RunSpec) -> Iterator[Conflict]:
    callbacks = spec.callbacks
    if milestones := callbacks.lr_milestones:
        key, amounts = "callbacks.lr_milestones", [span.amount for span in milestones.at]
        if not amounts:
            yield Conflict(f"{key}.at", "List the steps or epochs, such as [30epochs,60epochs].")
        elif len({span.unit for span in milestones.at}) > 1 or amounts != sorted(set(amounts)):
            yield Conflict(f"{key}.at", "They must be all steps or all epochs, and ascending.")
        elif milestones.rates and len(milestones.rates) != len(amounts):
            reason = f"Give one for each of the {len(amounts)} milestones."
            yield Conflict(f"{key}.rates", reason, (f"{key}.at",))
        if milestones.rates and milestones.factor != LrMilestonesSpec().factor:
            yield Conflict(f"{key}.factor", "rates is set too. Give one of the two.")
    if callbacks.lr_function and not callbacks.lr_function.function:
        yield Conflict("callbacks.lr_function.function", "Name one, such as my_module.rate.")
    if callbacks.hooks and not callbacks.hooks.functions:
        reason = "Name a function for an event: callbacks.hooks.on_eval_end=my_module.notify."
        yield Conflict("callbacks.hooks", reason)
    if listed := callbacks.evaluate_at:
        key = "callbacks.evaluate_at"
        if not listed.epochs and not listed.steps:
            yield Conflict(f"{key}.epochs", "List some epochs, such as [1,5,10], or steps.")
        if listed.only and spec.open_ended:
            reason = f"{_NO_LENGTH}, which needs evaluations that go on. Set it to false."
            yield Conflict(f"{key}.only", reason, tuple(RIVALS))


def _logging(spec: RunSpec) -> Iterator[Conflict]:
    if spec.logging.ranks != "all" and spec.logging.level not in ("debug", "trace"):
        reason = "It chooses among debug and trace lines. Add logging.level=debug."
        yield Conflict("logging.ranks", reason, ("logging.level",))


def _batches(spec: RunSpec) -> Iterator[Conflict]:
    if spec.micro_batch_size is None:
        if spec.parallel.reproducible:
            reason = "It needs micro_batch_size, which fixes the pieces that a batch is cut into."
            yield Conflict("parallel.reproducible", reason, ("micro_batch_size",))
    elif spec.micro_batch_size > spec.batch_size:
        reason = f"It is a part of a batch, so at most batch_size={spec.batch_size}. Raise that."
        yield Conflict("micro_batch_size", reason, ("batch_size",))


def _workers(spec: RunSpec, environ: Mapping[str, str]) -> Iterator[Conflict]:
    if spec.parallel.workers > MAX_WORKERS_PER_HOST and spec.mode != "check":
        reason = f"A host runs at most {MAX_WORKERS_PER_HOST}. Set parallel.nodes for several."
        yield Conflict("parallel.workers", reason)
        return
    if "WORLD_SIZE" in environ or "SLURM_NTASKS" in environ:
        return  # The job launcher decides the counts, which are not settled yet.
    counts = ("parallel.workers", "parallel.nodes")
    workers = spec.parallel.workers * spec.parallel.nodes
    if spec.batch_size < (parts := spec.parallel.mesh().batch_parts):
        reason = f"Each of the {parts} workers needs an example. Raise it, or use fewer workers."
        yield Conflict("batch_size", reason, counts)
    if spec.logging.ranks != "all" and max(spec.logging.ranks, default=0) >= workers:
        reason = f"There is no such worker: the highest rank is {workers - 1}."
        yield Conflict("logging.ranks", reason, counts)
    for index, injection in enumerate(spec.fault_tolerance.inject):
        if injection.rank >= workers:
            reason = f"There is no such worker: the highest rank is {workers - 1}."
            yield Conflict(f"fault_tolerance.inject.{index}.rank", reason, counts)
