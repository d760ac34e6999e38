"""Where tensor parallelism and a pipeline may divide a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class ParallelPlan:
    """Patterns of module names, as in `parallel.columns`, `parallel.rows` and `parallel.layers`."""

    columns: Sequence[str] = ()
    rows: Sequence[str] = ()
    layers: Sequence[str] = ()
    fused: Mapping[str, int] = field(default_factory=dict)
    """The column layers that hold several projections end to end, with their number."""
    partial: Sequence[str] = ()
    """Parameters that stay whole but act on divided outputs, so that their gradients add up."""
    counts: Mapping[str, int] = field(default_factory=dict)
    """By config key, what the tensor degree must divide besides the layers' widths."""
