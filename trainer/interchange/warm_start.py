"""`model.init_from`: start from the weights of another run or file."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer.checkpoint.inputs import KeyFile
from trainer.errors import InputError, Problem, Problems, did_you_mean, refuse
from trainer.interchange.alignment import Alignment
from trainer.interchange.mindspore.ranks.strategy import StrategyPath
from trainer.interchange.mindspore.training_state import (
    JobState,
    is_training_state,
    optimizer_of,
    read_job_state,
)
from trainer.interchange.sources import WeightSource, open_source
from trainer.schema.model import InitFromSpec
from trainer.wording import counted, excerpt, first_few

_MOST_NAMED = 8
_KEY = "model.init_from"
# Other frameworks have no such counter, and batch normalization with a momentum does not read it.
_OPTIONAL = "num_batches_tracked"
_TORCH_NAMES = {
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
    "embedding_table": "weight",
}
"""By what MindSpore calls a layer's tensor."""
_WAYS_OUT = {
    "missing": f"Map names with {_KEY}.rename, or set {_KEY}.strict=false to go on without.",
    "unexpected": f"List these in {_KEY}.exclude, or set {_KEY}.strict=false.",
    "other_shape": f"Give the model the same sizes, or set {_KEY}.strict=false to go on without.",
}
_BY_POSITION = f"set {_KEY}.align=false to load its tensors as they are"


@dataclass
class Report:
    """What a warm start did. `skipped` has the file's names; the rest, names after the rules."""

    source: str
    loaded: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    other_shape: dict[str, str] = field(default_factory=dict)
    """For each name, what the file and the model have. Another kind of number counts too."""
    cast: list[str] = field(default_factory=list)
    aligned: list[str] = field(default_factory=list)
    """Those of `loaded` whose rows were matched by the names of inputs or outputs."""
    skipped: list[str] = field(default_factory=list)
    job: JobState | None = None
    """The rest of the source's state, under `continue_job`."""
    notes: list[str] = field(default_factory=list)
    """Sentences on that state."""

    def lines(self) -> list[str]:
        groups = {
            "matched by name, with what is new left as initialized": self.aligned,
            "converted to the model's type": self.cast,
            "missing, so left as initialized": self.missing,
            "of another shape, so left as initialized": self.shapes(),
            "unexpected": self.unexpected,
            "skipped": self.skipped,
        }
        count = counted(len(self.loaded), "tensor")
        return [
            f"Loaded {count} from {self.source}: {_listed(self.loaded)}",
            *(f"  {title}: {_listed(names)}" for title, names in groups.items() if names),
            *self.notes,
        ]

    def fields(self) -> dict[str, Any]:
        """The report as plain JSON, with every name."""
        fields = {name: value for name, value in vars(self).items() if name not in ("job", "notes")}
        continued = {"continued_from_step": self.job.step} if self.job else {}
        return {**fields, "other_shape": list(self.other_shape), **continued}

    def differences(self) -> dict[str, str]:
        """Say, by kind, what keeps the source from matching the model."""
        sentences = {
            "missing": f"Nothing from {self.source} is there for {_listed(self.missing)}.",
            "unexpected": f"The model has no place for {_listed(self.unexpected)}.",
            "other_shape": f"Of another shape than in the model: {_listed(self.shapes())}.",
        }
        return {kind: sentence for kind, sentence in sentences.items() if getattr(self, kind)}

    def shapes(self) -> list[str]:
        return [f"{name} ({difference})" for name, difference in self.other_shape.items()]


def key_file_of(spec: InitFromSpec, default_key_file: str | None) -> KeyFile:
    """Choose the key of a warm start's source: its own, or else the run's."""
    if spec.key_file is None and default_key_file is not None:
        return KeyFile(default_key_file)
    return KeyFile(spec.key_file, f"{_KEY}.key_file")


def warm_start(
    model: nn.Module,
    spec: InitFromSpec,
    default_key_file: str | None,
    alignment: Alignment | None = None,
    initial_value: Callable[[Tensor], Tensor] = lambda tensor: tensor,
    convert: Callable[[Mapping[str, Tensor]], dict[str, Tensor]] = dict,
    untouched: str | tuple[()] = (),
) -> Report:
    """Copy the source's weights into `model`. After an `InputError`, it is as it was.

    `initial_value` gives what a tensor of a model on the meta device would hold. `convert` is
    applied to the source's tensors before the rules are. The model's tensors whose names start
    with `untouched` need no source.
    """
    alignment = alignment or Alignment()
    key_file = key_file_of(spec, default_key_file)
    strategy = StrategyPath(spec.strategy, f"{_KEY}.strategy")
    source = open_source(Path(spec.path), key_file, spec.weights, strategy=strategy)
    source = replace(source, tensors=convert(source.tensors))
    if spec.strict and alignment.mismatches:
        way_out = f"Set {_KEY}.strict=false to load what the runs share, or {_BY_POSITION}."
        raise refuse(_KEY, "\n".join([*alignment.mismatches, way_out]))
    targets, names = model.state_dict(keep_vars=True), _apply_rules(source, spec)
    targets = {name: tensor for name, tensor in targets.items() if not name.startswith(untouched)}
    names = _in_torchs_words(source, names, targets)
    tensors, aligned = dict(source.tensors), []
    for new, old in names.items():
        if new in targets and alignment.fits(new, tensors[old], targets[new]):
            tensors[old] = alignment.rearranged(new, tensors[old], initial_value(targets[new]))
            aligned.append(new)
    report, offered = _compare(replace(source, tensors=tensors), names, targets)
    report.aligned = aligned
    _refuse_unplaced(alignment, {name: targets[name] for name in report.loaded})
    if not report.loaded:
        raise refuse(_KEY, _why_nothing(report, offered, targets))
    if spec.strict and (differences := report.differences()):
        problems = (Problem(_KEY, f"{text}\n{_WAYS_OUT[k]}") for k, text in differences.items())
        raise InputError(*problems)
    if spec.continue_job:
        report.job = _job_state(source, spec, {new: names[new] for new in report.loaded})
        report.skipped = [name for name in report.skipped if name not in report.job.entries]
    elif source.from_mindspore and (optimizer := optimizer_of(source.tensors)):
        report.notes.append(
            f"note: it also holds the state of MindSpore's {optimizer}, which is left behind. To "
            f"go on with that job, set {_KEY}.continue_job=true."
        )
    _copy(offered, targets, report.loaded, _KEY)
    return report


def load_exactly(model: nn.Module, source: WeightSource, subject: str) -> None:
    """Copy all of the model's weights from `source`, which must have them under the same names."""
    targets = model.state_dict(keep_vars=True)
    names = _in_torchs_words(source, {name: name for name in source.tensors}, targets)
    report, offered = _compare(source, names, targets)
    if differences := report.differences():
        way_out = "The model's config must describe the network that these weights are from."
        raise refuse(subject, "\n".join([*differences.values(), way_out]))
    _copy(offered, targets, report.loaded, subject)


def _in_torchs_words(
    source: WeightSource, names: Mapping[str, str], targets: Mapping[str, Tensor]
) -> dict[str, str]:
    """Rename `gamma` and the like, where the model has a free place only under torch's name."""

    def renamed(name: str) -> str:
        layer, dot, last = name.rpartition(".")
        other = layer + dot + _TORCH_NAMES.get(last, last)
        return other if name not in targets and other in targets and other not in names else name

    return {renamed(new) if source.from_mindspore else new: old for new, old in names.items()}


def _job_state(source: WeightSource, spec: InitFromSpec, loaded: Mapping[str, str]) -> JobState:
    if not source.from_mindspore:
        raise refuse(
            f"{_KEY}.continue_job",
            f"It is for a checkpoint that MindSpore wrote, which {source.description} is not. "
            "Leave it out. To go on with a run of train, give its run_dir.",
        )
    return read_job_state(source.tensors, loaded, spec.exclude, spec.path)


def _refuse_unplaced(alignment: Alignment, loaded: Mapping[str, Tensor]) -> None:
    for what, size in alignment.unplaced.items():
        if suspects := [name for name, tensor in loaded.items() if size in tensor.shape]:
            raise refuse(
                _KEY,
                f"Its {what} are not this run's, and the model does not show which tensors hold "
                f"them, as their size is fixed. It may be {_listed(suspects)}.\n"
                f"List those in {_KEY}.exclude, with {_KEY}.strict=false, or {_BY_POSITION}.",
            )


def _apply_rules(source: WeightSource, spec: InitFromSpec) -> dict[str, str]:
    """Filter and rename the source's tensors. Maps each new name to that in the file."""
    problems = Problems()

    def unmatched(rule: str, text: str, names: Iterable[str]) -> None:
        choices = sorted(names)
        hint = excerpt(did_you_mean(text, choices[:1000]))
        reason = f'"{text}" matches no tensor.{hint}\nThe names there: {_listed(choices)}'
        problems.add(f"{_KEY}.{rule}", reason)

    def matching(rule: str, patterns: list[str]) -> set[str]:
        found: set[str] = set()
        for pattern in patterns:
            matched = {name for name in source.tensors if fnmatchcase(name, pattern)}
            if not matched:
                unmatched(rule, pattern, source.tensors)
            found |= matched
        return found

    taken = matching("include", spec.include) if spec.include else set(source.tensors)
    names = {name: name for name in sorted(taken - matching("exclude", spec.exclude))}
    if spec.strip_prefix:
        prefix = spec.strip_prefix
        if not any(name.startswith(prefix) for name in names):
            unmatched("strip_prefix", prefix, names)
        names = {old: name.removeprefix(prefix) for old, name in names.items()}
    for rule in spec.rename:
        if not any(f".{rule.old}." in f".{name}." for name in names.values()):
            unmatched("rename", rule.old, names.values())
        names = {
            old: f".{name}.".replace(f".{rule.old}.", f".{rule.new}.")[1:-1]
            for old, name in names.items()
        }

    by_new: dict[str, str] = {}
    for old, name in names.items():
        new = (spec.add_prefix or "") + name
        if by_new.setdefault(new, old) != old:
            both = f"{excerpt(by_new[new])} and {excerpt(old)}"
            problems.add(_KEY, f"The rules turn both {both} into {excerpt(new)}. Exclude one.")
    problems.raise_if_any()
    return by_new


def _compare(
    source: WeightSource, names: Mapping[str, str], targets: Mapping[str, Tensor]
) -> tuple[Report, dict[str, Tensor]]:
    """Compare the source with the model. Returns the report, and the tensors by new name."""
    offered = {
        new: source.tensors[old]
        for new, old in names.items()
        if new in targets or not (source.from_mindspore and is_training_state(old, source.tensors))
    }
    report = Report(
        source.description,
        unexpected=[name for name in offered if name not in targets],
        skipped=sorted(source.tensors.keys() - {names[name] for name in offered}),
    )
    # A tied weight has several names, and one of them is enough.
    covered = {id(target) for name, target in targets.items() if name in offered}
    for name, target in targets.items():
        tensor = offered.get(name)
        if tensor is None:
            if id(target) not in covered and not name.endswith(_OPTIONAL):
                report.missing.append(name)
        elif tensor.shape != target.shape:
            report.other_shape[name] = f"{list(tensor.shape)}, not {list(target.shape)}"
        elif _kind(tensor) != _kind(target):
            report.other_shape[name] = f"{tensor.dtype}, not {target.dtype}"
        else:
            report.loaded.append(name)
            if tensor.dtype != target.dtype:
                report.cast.append(name)
    return report, offered


def _kind(tensor: Tensor) -> tuple[bool, bool, bool]:
    """Classify a type. Only like kinds convert, as quantized weights would turn to noise."""
    return tensor.is_floating_point(), tensor.is_complex(), tensor.dtype is torch.bool


def _copy(
    offered: Mapping[str, Tensor], targets: Mapping[str, Tensor], names: list[str], subject: str
) -> None:
    first_names: dict[int, str] = {}
    for name in names:
        first = first_names.setdefault(id(targets[name]), name)
        if first != name and not torch.equal(offered[first], offered[name].to(offered[first])):
            raise refuse(subject, f"The model ties {first} to {name}, but the two differ.")
    with torch.no_grad():
        for name in names:
            targets[name].copy_(offered[name])


def _why_nothing(
    report: Report, offered: Mapping[str, Tensor], targets: Mapping[str, Tensor]
) -> str:
    nothing = f"Nothing in {report.source} fits the model."
    if report.other_shape:
        return f"{nothing}\nOf another shape: {_listed(report.shapes())}."
    return (
        f"{nothing}\nIts names, after the rules: {_listed(list(offered)) or 'none'}\n"
        f"The model's: {_listed(list(targets))}\n"
        f"Map them with {_KEY}.strip_prefix, {_KEY}.rename or {_KEY}.add_prefix."
    )


def _listed(names: Sequence[str]) -> str:
    return first_few(names, _MOST_NAMED, excerpt)
