"""`hydra`: those of Hydra's own keys that have a meaning here."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from trainer.schema.base import PathText, Spec, Text

INERT = ("job_logging", "hydra_logging", "output_subdir", "verbose", "sweep.subdir")
"""Keys that a config made for Hydra may hold. They have no effect, and a launch says so."""


def _stays(chdir: bool | None) -> bool | None:
    if chdir:
        raise ValueError("Relative paths always start where the command is typed. Leave it out.")
    return chdir


class HydraRunSpec(Spec):
    """Where a single run goes."""

    dir: PathText | None = None
    """The `run_dir` of a command that gives none."""


class HydraSweepSpec(Spec):
    """Where a sweep goes."""

    dir: PathText | None = None
    """The `run_dir` of a sweep that gives none."""

    subdir: Any = None
    """No effect: a point's directory is named after its values, so that the sweep can resume."""


class HydraJobSpec(Spec):
    """What `${hydra:job.NAME}` refers to."""

    name: Text = "train"
    """For references only."""

    config_name: Text | None = None
    """The primary config's name."""

    override_dirname: str = ""
    """The command's arguments, sorted and joined by commas."""

    chdir: Annotated[bool | None, AfterValidator(_stays)] = None
    """It cannot be true."""


class HydraSpec(Spec):
    """Hydra's own keys. Its settings for logs are accepted, but a run writes logs of its own."""

    mode: Literal["RUN", "MULTIRUN"] | None = None
    """`MULTIRUN` starts a sweep, as `-m` does."""

    run: HydraRunSpec = Field(default_factory=HydraRunSpec)
    sweep: HydraSweepSpec = Field(default_factory=HydraSweepSpec)
    job: HydraJobSpec = Field(default_factory=HydraJobSpec)

    sweeper: dict[str, Any] = Field(default_factory=dict)
    """A sweep's `params`, and the settings of its sweeper. `hydra/sweeper=NAME` sets `type`."""

    launcher: dict[str, Any] = Field(default_factory=dict)
    """The settings of a sweep's launcher. `hydra/launcher=NAME` sets `type`."""

    runtime: dict[str, Any] = Field(default_factory=dict)
    """Set by the launch, for references: `cwd`, `output_dir`, `choices` and `started`."""

    job_logging: Any = None
    """No effect."""

    hydra_logging: Any = None
    """No effect."""

    output_subdir: Any = None
    """No effect."""

    verbose: Any = None
    """No effect."""
