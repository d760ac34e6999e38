"""PyTorch loops: the one that most people write, and the one that they tune."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.speed.peers.job import Job, Log
from benchmarks.workloads import ADAMW, loss_of


def plain(job: Job) -> None:
    model, log = job.workload.model().to(job.device), Log(job)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    loader = DataLoader(TensorDataset(*job.workload.data()), job.workload.batch_size, shuffle=True)
    while True:
        for inputs, labels in loader:
            optimizer.zero_grad()
            loss = loss_of(model(inputs.to(job.device)), labels.to(job.device))
            loss.backward()
            optimizer.step()
            log.add(loss)


def tuned(job: Job) -> None:
    model = Scored(job)
    optimize(model, model, resident_batches(job), Log(job).add)


def compiled(job: Job) -> None:
    model = Scored(job)
    optimize(model, compile_for(job, model), resident_batches(job), Log(job).add)


def compiled_in_bf16(job: Job) -> None:
    model = Scored(job)
    score = torch.autocast(job.device, torch.bfloat16)(compile_for(job, model))
    optimize(model, score, resident_batches(job), Log(job).add)


class Scored(nn.Module):
    """The model with its loss, so that they compile as one, and with channels last."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.model = job.workload.model().to(job.device, memory_format=torch.channels_last)

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return loss_of(self.model(inputs), labels)


def compile_for(job: Job, model: nn.Module) -> Callable[..., Tensor]:
    if job.device == "cpu":
        return torch.compile(model, dynamic=False)
    replayed = torch.compile(model, dynamic=False, mode="reduce-overhead")
    # The next replay of a CUDA graph overwrites its output, which the log still needs.
    return lambda *batch: replayed(*batch).clone()


def fused_adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), **ADAMW, fused=True)


def resident_batches(job: Job, rank: int = 0, ranks: int = 1) -> Iterator[tuple[Tensor, Tensor]]:
    """One rank's share of each batch, gathered on the device, epoch after epoch."""
    inputs, labels = (tensor.to(job.device) for tensor in job.workload.data())
    generator = torch.Generator().manual_seed(0)
    while True:
        order = torch.randperm(len(inputs), generator=generator).to(job.device)
        for rows in order.view(-1, ranks, job.workload.batch_size // ranks)[:, rank]:
            yield inputs.index_select(0, rows), labels.index_select(0, rows)


def optimize(
    model: nn.Module,
    score: Callable[..., Tensor],
    batches: Iterator[tuple[Tensor, Tensor]],
    note: Callable[[Tensor], None],
) -> None:
    optimizer = fused_adamw(model)
    for batch in batches:
        optimizer.zero_grad()
        loss = score(*batch)
        loss.backward()
        optimizer.step()
        note(loss)
