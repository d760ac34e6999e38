"""The launcher that `train -m` gives to a Hydra sweeper, which finds launchers only here.

Every Hydra application in the environment imports this file, so it imports nothing of the trainer.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


@dataclass
class BatchLauncherConfig:
    _target_: str = "hydra_plugins.train_launcher.BatchLauncher"
    n_jobs: int | None = None
    """At most this many points run at once. By default, as many as the cores and GPUs hold."""


class BatchLauncher(Launcher):
    """Its task function takes the overrides of a whole batch, and returns a value for each job."""

    def __init__(self, n_jobs: int | None = None) -> None:
        self.n_jobs = n_jobs

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self._run_batch = task_function

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        return [
            JobReturn(overrides=overrides, status=JobStatus.COMPLETED, _return_value=value)
            for overrides, value in zip(job_overrides, self._run_batch(job_overrides), strict=True)
        ]


ConfigStore.instance().store(
    group="hydra/launcher", name="forks", node=BatchLauncherConfig, provider="train"
)
