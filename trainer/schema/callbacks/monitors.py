"""Callbacks that measure speed."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from trainer.schema.base import Auto, Count, Natural, PathText, Spec, Whole
from trainer.schema.interval import Duration, Every, Interval

_OWN_LABELS = ("run", "name", "rank", "phase", "status", "kind")


class FlopsSpec(Spec):
    """Count a step's floating-point operations, and say how much of the peak they use."""

    peak: Annotated[float, Field(ge=1)] | Auto | Literal["measured"] = "auto"
    """One worker's peak in FLOP/s, such as `312e12`. `auto`: a known GPU's, or else measured."""

    whole_model: bool = True
    """With false, a line is printed for each rank's share."""

    every: Every = Interval(30, "seconds")
    """Steps, epochs or time between lines. At most one line per sink, and one at the end."""

    rank_files: bool = False
    """Write MindSpore's `flops_rank_R.txt` and `time_step_rank_R.txt`."""

    dir: PathText | None = None
    """Where the rank files go. By default, `flops/` in the run directory."""

    @model_validator(mode="after")
    def _dir_has_a_use(self) -> Self:
        if self.dir and not self.rank_files:
            raise ValueError("dir is where the rank files go. Set rank_files=true too.")
        return self


class ClusterMonitorSpec(Spec):
    """Account for each rank's time, and name a rank that holds the others up."""

    threshold: float = Field(default=1.5, gt=1)
    """A rank is slow while it takes this many times as long as its peers."""

    patience: Duration = Interval(2, "seconds")
    """The time that a slow rank may take beyond the threshold, in all, before it is named."""

    step_times: bool = False
    """Write MindSpore's `perf_ms_PID_LOCALRANK.log`, with a `STEPTIME` line for each step."""

    groups: bool = False
    """Write that log, with the `PP`, `dp` and `tp` lines of the layout."""

    dir: PathText | None = None
    """Where the logs go. By default, `cluster/` in the run directory."""

    @property
    def writes_logs(self) -> bool:
        return self.step_times or self.groups

    @model_validator(mode="after")
    def _dir_has_a_use(self) -> Self:
        if self.dir and not self.writes_logs:
            raise ValueError("dir is where the logs go. Set step_times=true or groups=true too.")
        return self


class ProfilerSpec(Spec):
    """Write a torch.profiler trace of some steps to `profile/` in the run directory."""

    start: Count = 5
    """The first step of the trace."""

    steps: Annotated[Whole, Field(ge=1, le=1000)] = 3
    """How many steps it has."""

    ranks: Annotated[list[Natural], Field(min_length=1)] | Literal["all"] = Field(
        default_factory=lambda: [0]
    )
    """The workers to trace. Each has a file."""

    shapes: bool = False
    """Record the shapes of each operation's inputs."""

    memory: bool = False
    """Record allocations."""

    stacks: bool = False
    """Record Python's calls too, which slows the traced steps down."""


def _checked_labels(labels: dict[str, str]) -> dict[str, str]:
    for name in labels:
        if not re.fullmatch(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*", name):
            raise ValueError(
                f"{name!r} cannot name a label. Use ASCII letters, digits and _, "
                "and begin with neither a digit nor __."
            )
        if name in _OWN_LABELS:
            raise ValueError(f"{name!r} is taken, as are all of: {', '.join(_OWN_LABELS)}.")
    return labels


class PrometheusSpec(Spec):
    """Offer the run's progress to Prometheus: by default as `metrics.prom` in the run directory."""

    port: Annotated[Whole, Field(ge=1, le=65535)] | Auto | None = None
    """Serve `http://127.0.0.1:PORT/metrics` in place of that file. `auto` takes a free port."""

    dir: PathText | None = None
    """Write the file to this folder, such as node_exporter's, under a name that is this run's."""

    every: Duration = Interval(5, "seconds")
    """Time between writes of the file."""

    labels: Annotated[dict[str, str], AfterValidator(_checked_labels)] = Field(default_factory=dict)
    """Added to every series, beside `run`, which is the run directory."""

    @property
    def writes_file(self) -> bool:
        return self.port is None or self.dir is not None

    @model_validator(mode="after")
    def _every_has_a_use(self) -> Self:
        if not self.writes_file and self.every != type(self).model_fields["every"].default:
            raise ValueError("every is for the file; the port is always up to date. Leave it out.")
        return self


class MonitorCallbacks(Spec):
    flops: FlopsSpec | None = None
    cluster_monitor: ClusterMonitorSpec | None = None
    profiler: ProfilerSpec | None = None
    prometheus: PrometheusSpec | None = None

    @property
    def exclusive(self) -> dict[str, str | int]:
        """By key, the folders and ports that two runs cannot share."""
        port = self.prometheus.port if self.prometheus else None
        claims = {
            "flops.dir": self.flops.dir if self.flops else None,
            "cluster_monitor.dir": self.cluster_monitor.dir if self.cluster_monitor else None,
            "prometheus.port": None if port == "auto" else port,
        }
        return {f"callbacks.{key}": claim for key, claim in claims.items() if claim}
