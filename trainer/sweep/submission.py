"""Points that Hydra's submitit launcher runs, on this host or on a SLURM cluster."""

import os
import signal
import socket
import sys
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from hydra import compose, initialize
from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.types import HydraContext
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from trainer.config.references import escaped
from trainer.engine.objective import Objective
from trainer.errors import EXIT_DONE, EXIT_FAILED, refuse
from trainer.process.signals import STOP_SIGNALS, Signals
from trainer.rundir.files import write_text
from trainer.sweep.grammar import quoted
from trainer.sweep.point_command import PointCommand
from trainer.sweep.pool import VISIBLE_GPUS, Capacity, Job, Pool
from trainer.sweep.results import Result, read_result
from trainer.sweep.settings import HydraSettings

_LOOK_SECONDS = 0.5
# A point has its own directory and log, so Hydra is to make neither.
_QUIET = ("hydra/job_logging=none", "hydra.output_subdir=null", "hydra.sweep.subdir=.")


@dataclass(frozen=True)
class KeepAliveFile:
    """A file that tells submitted jobs that they are still wanted: Hydra cannot cancel them."""

    path: Path
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)

    def create(self) -> None:
        write_text(self.path, self.token)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)

    def is_alive(self) -> bool:
        """Whether the job is still wanted.

        On other hosts, jobs outlive a sweep that was killed, until it is run again.
        """
        try:
            here = self.host == socket.gethostname()
            dead = here and psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE
            return not dead and self.path.read_text() == self.token
        except (FileNotFoundError, psutil.NoSuchProcess):
            return False


@dataclass(frozen=True)
class JobFunction:
    """The task function that Hydra calls in each job."""

    commands: Sequence[PointCommand]
    objective: Objective | None
    keep_alive: KeepAliveFile
    gpus: str | None

    def __call__(self, config: DictConfig) -> float | None:
        """Train the point, and return its objective: the worst value, unless it finished."""
        command, looked_at = self.commands[config.point], time.monotonic()
        if self.gpus:
            os.environ[VISIBLE_GPUS] = self.gpus

        def look() -> None:
            nonlocal looked_at
            if time.monotonic() - looked_at > _LOOK_SECONDS:
                looked_at = time.monotonic()
                if not self.keep_alive.is_alive():
                    signal.raise_signal(signal.SIGTERM)

        if self.keep_alive.is_alive():
            with Signals() as signals:
                Pool(Capacity(cores=1), signals).run([Job(command.train)], look)
        result = read_result(command.run) or Result("failed")
        return result.objective(self.objective) if self.objective else None


@dataclass(frozen=True)
class Submitter:
    """Hands points to a submitit launcher."""

    settings: HydraSettings
    directory: Path
    objective: Objective | None
    keep_alive: KeepAliveFile

    def submit(self, commands: Sequence[PointCommand]) -> int:
        """In a fork: hand the points to the launcher, and wait for them."""
        # A user's own trainer.py must not shadow the package under submitit's `python -m`.
        os.environ["PYTHONSAFEPATH"] = "1"
        gpus = None
        if self.settings.on_this_host:
            # submitit would answer a Ctrl-C by killing its job within a second, saved or not.
            os.setsid()
            for number in STOP_SIGNALS:
                signal.signal(number, lambda *_: None)
            gpus = os.environ.get(VISIBLE_GPUS)
        config, context = launcher_config(self.settings, self.directory)
        task = JobFunction(commands, self.objective, self.keep_alive, gpus)
        try:
            launcher = Plugins.instance().instantiate_launcher(context, task, config)
            launcher.launch([[f"+point={index}"] for index in range(len(commands))], 0)
        except Exception as error:
            message = f"error: {self.settings.launcher}: {_explained(error)}"
            print(message, file=sys.stderr, flush=True)
            return EXIT_FAILED
        return EXIT_DONE


def launcher_config(settings: HydraSettings, directory: Path) -> tuple[DictConfig, HydraContext]:
    """Compose the config of Hydra's launcher. It holds nothing of the runs' config."""
    where = f"hydra.sweep.dir={quoted(escaped(str(directory)))}"
    try:
        with initialize(version_base="1.3", config_path=None, job_name="train"):
            overrides = [f"hydra/launcher={settings.launcher}", where, *_QUIET]
            config = compose(overrides=overrides, return_hydra_config=True)
            loader = GlobalHydra.instance().config_loader()
        config.hydra.launcher.merge_with(settings.launcher_options)
    except (HydraException, OmegaConfBaseException) as error:
        raise refuse("hydra.launcher", _explained(error)) from None
    return config, HydraContext(config_loader=loader, callbacks=Callbacks(config))


def _explained(error: BaseException) -> str:
    """Hydra's message and its cause's, without the search path and the types."""
    lines = [str(part).partition("\n")[0].rstrip(".") for part in (error, error.__cause__) if part]
    return ". ".join(lines) + "."
