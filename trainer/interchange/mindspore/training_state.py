"""Telling the optimizer's entries from the weights: MindSpore stores them side by side."""

from collections.abc import Collection

_COUNTERS = {
    "beta1_power",
    "beta2_power",
    "epoch_num",
    "global_step",
    "learning_rate",
    "loss_scale",
    "momentum",
    "step_num",
}
_SLOTS = {"accum", "adam_m", "adam_v", "mean_square", "moment", "moment1", "moment2", "moments"}


def is_training_state(name: str, names: Collection[str]) -> bool:
    """Whether `name` is a counter, or an optimizer's slot for another of the file's `names`."""
    slot, _, parameter = name.partition(".")
    return name in _COUNTERS or (slot in _SLOTS and parameter in names)
