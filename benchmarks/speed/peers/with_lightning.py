"""The tuned loop's model, batches and optimizer under Lightning, with all extras off."""

import lightning
import torch
from torch import Tensor

from benchmarks.speed.peers.job import Job, Log
from benchmarks.speed.peers.loops import Scored, fused_adamw, resident_batches


class Module(lightning.LightningModule):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.scored = Scored(job)
        self.rows = Log(job)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        loss = self.scored(*batch)
        self.rows.add(loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return fused_adamw(self)


def fit(job: Job) -> None:
    trainer = lightning.Trainer(accelerator=job.device, devices=1, barebones=True, max_epochs=1)
    trainer.fit(Module(job), resident_batches(job))
