"""`fault_tolerance`: what happens when something breaks."""

from typing import Annotated, Literal

from pydantic import Field

from trainer.schema.base import Auto, Count, Natural, Role, Spec
from trainer.schema.interval import Duration, Interval, Span

FaultKind = Literal["kill", "hang", "exception", "nonfinite", "corrupt", "memory", "disk_full"]


class InjectionSpec(Spec):
    """A fault to cause on purpose, once per run."""

    kind: FaultKind
    """What goes wrong."""

    step: Count
    """The step that it strikes. `disk_full` fails the first save from that step on."""

    rank: Natural = 0
    """The worker that it strikes."""


class FaultToleranceSpec(Spec):
    """Recovery from faults. It is on by default, and changes no bit of the result."""

    save_on_failure: bool = True
    """When the run cannot go on, save the last consistent step."""

    replace_workers: bool = True
    """Replace a worker that died, raised or hung."""

    repair: bool = True
    """Restore a worker in place after a memory error, and compare replicas' checksums."""

    rollback: bool = True
    """After a non-finite loss or gradient, or a loss spike, try the step again."""

    spares: Annotated[Natural, Field(le=64)] | Auto = "auto"
    """Warm workers that wait on each host. `auto` is 1 on the CPU with several workers, else 0."""

    hang_timeout: Duration = Interval(120, "seconds")
    """A worker is stuck after this long without a heartbeat, or without finishing a step."""

    slow_timeout: Duration = Interval(3600, "seconds")
    """The same for work that may be slow: starting, compiling, evaluating, loading and saving."""

    join_timeout: Duration = Interval(300, "seconds")
    """How long hosts wait for each other, at the start and after one is lost."""

    verify_every: Span = Interval(200, "steps")
    """Steps or epochs between comparisons of the replicas' checksums."""

    max_recoveries: Natural | Auto = "auto"
    """Recoveries per launch. `auto` allows any number, but only 5 in a row that get no further."""

    spike_factor: float | None = Field(default=None, gt=1)
    """Treat a loss of over this many times its running mean as a fault."""

    skip_bad_batches: bool = False
    """Skip a batch that fails twice, and record it, where the run would otherwise stop."""

    shrink: bool = False
    """With no replacement to be had, go on with fewer workers. Changes bits, if it happens."""

    inject: Annotated[list[InjectionSpec], Role.NEUTRAL] = Field(default_factory=list)
    """Faults to cause on purpose, such as `[{kind: kill, step: 40, rank: 1}]`."""
