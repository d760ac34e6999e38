"""A job's optimizer state and counters, which MindSpore stores side by side with the weights."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import Tensor

from trainer.errors import refuse
from trainer.wording import excerpt, listing

ACCUMULATED = "accu_grads."
"""The prefix of the gradients of a step that a pipeline has not finished."""
RATE = re.compile(r"learning_rate(_group_\d+)?")

_COUNTERS = {
    *("global_step", "step_num", "epoch_num", "batch_num", "accumulation_step", "state_step"),
    *("beta1_power", "beta2_power", "momentum"),
    *("loss_scale", "scale_sense", "current_iterator_step", "last_overflow_iterator_step"),
}
_BOOKKEEPING = {
    *("cur_rank", "graceful_exit", "graceful_init", "tft_g_one_flag", "__exception_save__"),
    "random_op",
}
_PARTIAL_SUMS = {"accu_grads", "grad_accumulation"}
_OPTIMIZERS: dict[str, dict[str, str | None]] = {
    "Adam": {"moment1": "mean", "moment2": "square"},
    "AdamWeightDecay": {"adam_m": "mean", "adam_v": "square"},
    "Momentum": {"moments": "momentum"},
    "SGD": {"accum": "momentum", "stat": None},
}
"""Those that can be continued, with our name for each slot. `stat` only marks the first step."""
_OTHER_OPTIMIZERS = {
    "Adam with use_amsgrad": {"moment1", "moment2", "vhat"},
    "Adagrad or ProximalAdagrad": {"accum"},
    "Adadelta": {"accum", "accum_update"},
    "RMSProp": {"mean_square", "moment", "mean_grad"},
    "Lamb": {"lamb_m", "lamb_v"},
    "FTRL": {"moments", "linear"},
    "Rprop": {"prev", "step_size"},
    "an optimizer of mint or experimental": {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"},
}
_SLOTS = {slot for slots in (*_OPTIMIZERS.values(), *_OTHER_OPTIMIZERS.values()) for slot in slots}
_KEY = "model.init_from.continue_job"


@dataclass(frozen=True)
class JobState:
    """What a MindSpore checkpoint holds besides its weights."""

    optimizer: str
    """MindSpore's name for it."""
    slots: dict[str, dict[str, Tensor]]
    """By the model's name of a parameter, and then by our name of the slot."""
    undecayed: list[str]
    """The model's names of those that MindSpore spares weight decay, unless it is given groups."""
    rates: dict[str, list[float]]
    """By entry: one learning rate, or one for each step."""
    counters: dict[str, float]
    entries: set[str]
    """The file's names of all these."""

    @property
    def step(self) -> int:
        """The updates that the job has made, which its schedule and bias correction go by."""
        return int(self.counters.get("global_step") or self.counters.get("step_num", 0))

    @property
    def batches(self) -> int:
        """How many batches it has taken: also those whose update an overflow dropped."""
        if "accumulation_step" in self.counters:  # the others then count micro-batches
            return self.step
        tried = self.counters.get("current_iterator_step", 1) - 1
        return int(max(self.step, self.counters.get("step_num", 0), tried))


def is_training_state(name: str, names: Collection[str]) -> bool:
    """Whether `name` is a counter, or an optimizer's slot for another of the file's `names`."""
    slot, _, parameter = name.partition(".")
    if parameter in names and (slot in _SLOTS or slot in _PARTIAL_SUMS):
        return True
    return name in _COUNTERS or name in _BOOKKEEPING or bool(RATE.fullmatch(name))


def optimizer_of(names: Collection[str]) -> str | None:
    """Name the optimizer whose state a file holds, if it is one that can be continued."""
    slots = _slots_among(names)
    found = next((name for name, own in _OPTIMIZERS.items() if own.keys() == slots), None)
    # AdaMax has Adam's slots, and only one power.
    return None if found == "Adam" and "beta2_power" not in names else found


def read_job_state(
    tensors: Mapping[str, Tensor], loaded: Mapping[str, str], exclude: Sequence[str], path: str
) -> JobState:
    """Collect a job's state. `loaded` maps the model's names of its weights to the file's."""
    if (optimizer := optimizer_of(tensors)) is None:
        raise refuse(_KEY, _why_not_continued(tensors, path))
    kept = {name for name in tensors if not any(fnmatchcase(name, each) for each in exclude)}
    sources = {
        new: {f"{theirs}.{old}": ours for theirs, ours in _OPTIMIZERS[optimizer].items() if ours}
        for new, old in loaded.items()
    }
    sources = {new: own for new, own in sources.items() if own.keys() <= kept}
    rates, counters = sorted(filter(RATE.fullmatch, kept)), sorted(kept & _COUNTERS)
    entries = {*rates, *counters, *(name for own in sources.values() for name in own)}
    for name in sorted(entries):
        if not (tensors[name].numel() and tensors[name].isfinite().all()):
            raise refuse(_KEY, f"{excerpt(name)} in {path} is not finite. Take an earlier save.")
        if name in _COUNTERS and (tensors[name].numel() > 1 or tensors[name].item() < 0):
            raise refuse(_KEY, f"{name} in {path} should be one number, and not below 0.")
    return JobState(
        optimizer,
        {new: {ours: tensors[name] for name, ours in own.items()} for new, own in sources.items()},
        [new for new in sources if "gamma" in loaded[new] or "beta" in loaded[new]],
        {name: tensors[name].flatten().tolist() for name in rates},
        {name: tensors[name].item() for name in counters},
        entries,
    )


def _slots_among(names: Collection[str]) -> set[str]:
    parts = (name.partition(".") for name in names)
    return {slot for slot, _, parameter in parts if slot in _SLOTS and parameter in names}


def _why_not_continued(names: Collection[str], path: str) -> str:
    way_out = "Leave this key out to start from its weights alone."
    if not (slots := _slots_among(names)):
        return (
            f"{path} holds no optimizer's state, as when only the network was saved. "
            f"ModelCheckpoint saves all of it, unless it is given saved_network.\n{way_out}"
        )
    other = next((name for name, own in _OTHER_OPTIMIZERS.items() if slots <= own), None)
    other = "AdaMax" if slots == _OPTIMIZERS["Adam"].keys() else other
    return (
        f"{path} holds the state of {other or 'an unknown optimizer'} ({listing(sorted(slots))}). "
        f"Only these can be continued: {', '.join(_OPTIMIZERS)}.\n{way_out}"
    )
