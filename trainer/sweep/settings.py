"""The `hydra/...` and `hydra....` arguments: which sweeper and launcher, and their settings."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec

from hydra import compose, initialize
from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from hydra.types import HydraContext
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from trainer import extras
from trainer.errors import Problems, did_you_mean, refuse

OWN_LAUNCHER = "forks"

_PLUGINS = {
    "hydra/sweeper": {"basic": None, "optuna": "optuna"},
    "hydra/launcher": {
        OWN_LAUNCHER: None,
        "submitit_local": "submitit",
        "submitit_slurm": "submitit",
    },
}
_MODULES = {"optuna": "hydra_optuna_sweeper", "submitit": "hydra_submitit_launcher"}
_ACCEPTED = ("hydra/sweeper", "hydra/launcher", "hydra.sweeper.", "hydra.launcher.")
_ON_THE_COMMAND_LINE = "Give what varies as arguments: optimizer.lr='interval(0.001,0.1)'."
_REFUSED = {
    "hydra.sweep.dir": "Name the sweep's directory with run_dir=.",
    "hydra.sweeper.params": _ON_THE_COMMAND_LINE,
    "hydra.sweeper.search_space": _ON_THE_COMMAND_LINE,
    "hydra.sweeper.custom_search_space": _ON_THE_COMMAND_LINE,
    "hydra.sweeper.storage": "The sweep's run_dir is its storage: the same command resumes it.",
    "hydra.sweeper.max_failure_rate": "A failed trial gets the worst value, and the rest go on.",
    "hydra.sweeper.max_batch_size": "hydra.launcher.n_jobs limits the points that run at once.",
}
# A point has its own directory and log, so Hydra is to make neither.
_QUIET = ("hydra/job_logging=none", "hydra.output_subdir=null", "hydra.sweep.subdir=.")


@dataclass(frozen=True)
class HydraSettings:
    """The sweeper and the launcher that the command chooses."""

    words: tuple[str, ...] = ()
    sweeper: str = "basic"
    launcher: str = OWN_LAUNCHER
    jobs: int | None = None

    @property
    def on_this_host(self) -> bool:
        return self.launcher != "submitit_slurm"

    def states(self, key: str) -> bool:
        return key in map(_key, self.words)

    def composed(self, *more: str) -> tuple[DictConfig, HydraContext]:
        """Compose the config of Hydra's plugins. It holds nothing of the runs' config."""
        default = [] if self.states("hydra/launcher") else [f"hydra/launcher={OWN_LAUNCHER}"]
        try:
            with initialize(version_base="1.3", config_path=None, job_name="train"):
                overrides = [*default, *_QUIET, *self.words, *more]
                config = compose(overrides=overrides, return_hydra_config=True)
                loader = GlobalHydra.instance().config_loader()
        except (HydraException, OmegaConfBaseException) as error:
            raise refuse(" ".join(self.words), explained(error)) from None
        return config, HydraContext(config_loader=loader, callbacks=Callbacks(config))


def explained(error: BaseException) -> str:
    """Hydra's message and its cause's, without the search path and the types."""
    lines = [str(part).partition("\n")[0].rstrip(".") for part in (error, error.__cause__) if part]
    return ". ".join(lines) + "."


def read_settings(words: Sequence[str]) -> HydraSettings:
    """Parse and check the arguments that are meant for Hydra."""
    if not words:
        return HydraSettings()
    problems = Problems()
    chosen = {"hydra/sweeper": "basic", "hydra/launcher": OWN_LAUNCHER}
    for word in words:
        key, name = _key(word), word.partition("=")[2]
        with problems.collect():
            _check(word, key, name)
        if key in chosen:
            chosen[key] = name
    problems.raise_if_any()
    sweeper, launcher = chosen.values()
    config, _ = HydraSettings(tuple(words)).composed()
    jobs = config.hydra.launcher.n_jobs if launcher == OWN_LAUNCHER else None
    if jobs is not None and jobs < 1:
        raise refuse(f"hydra.launcher.n_jobs={jobs}", "Expected a whole number (at least 1).")
    return HydraSettings(tuple(words), sweeper, launcher, jobs)


def _key(word: str) -> str:
    return word.lstrip("+~").partition("=")[0]


def _check(word: str, key: str, name: str) -> None:
    if reason := _REFUSED.get(".".join(key.split(".")[:3])):
        raise refuse(word, reason)
    if not key.startswith(_ACCEPTED):
        raise refuse(word, "Of Hydra's own keys, a sweep takes only its sweeper's and launcher's.")
    if (options := _PLUGINS.get(key)) is None:
        return
    if name not in options:
        raise refuse(word, f"Expected one of {', '.join(options)}.{did_you_mean(name, options)}")
    if (extra := options[name]) and not find_spec(f"hydra_plugins.{_MODULES[extra]}"):
        raise refuse(word, f"It needs the extra `{extra}`.\n{extras.advice(extra)}")
    if name == "submitit_slurm" and not shutil.which("srun"):
        raise refuse(word, "This host has no SLURM: srun is not on the PATH.")
