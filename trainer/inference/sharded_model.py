"""`mode=eval` and `mode=predict` under a layout: this process is rank 0, and forks the others."""

import contextlib
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from trainer.builder.sharded_assembly import warm_up
from trainer.builder.threshold import decided_preprocessing
from trainer.distributed.group import GroupBrokenError
from trainer.distributed.torch_group import TorchGroup
from trainer.errors import EXIT_FAILED, InputError, RunError
from trainer.inference.run import Run
from trainer.inference.sharded_weights import partition_to_serve, read_own_slices
from trainer.parallel.partition import Partition
from trainer.parallel.serving import Serving
from trainer.process.channel import LOOPBACK
from trainer.process.children import ForkedProcess
from trainer.process.heartbeat import Heartbeat
from trainer.runtime.device import choose_device, set_up_device
from trainer.schema.run import RunSpec
from trainer.tasks import build_task
from trainer.torch_internals import FileStore


@contextlib.contextmanager
def open_sharded(spec: RunSpec) -> Iterator[Run]:
    """Open the model of `run_dir` on the workers of `spec.parallel`."""
    assert spec.run_dir is not None
    torch.set_num_threads(1)  # a thread pool would not survive a fork
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # nor would CUDA
    ranks = spec.parallel.ranks
    kind = choose_device(spec.device, ranks).type
    fitted = decided_preprocessing(spec)
    task = build_task(spec.task, fitted.info)
    partition = partition_to_serve(spec, fitted, task)
    warm_up(partition)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        meeting = spec, partition, kind, Path(folder, "store")
        others = []
        for rank in range(1, ranks):
            others.append(ForkedProcess(partial(_serve, *meeting, rank)))
            stack.callback(others[-1].kill)
        group = TorchGroup(0, ranks, Heartbeat())
        for other in others:
            threading.Thread(target=_watch, args=(other, group), daemon=True).start()
        stack.callback(_leave, group)
        try:
            serving, device, description = _join(*meeting, group)
            description += f", sharded among {ranks} workers"
            yield Run(spec, serving.forward, device, task, fitted, description)
        except GroupBrokenError:
            raise RunError("A worker that held a part of the model has ended.") from None


def _join(
    spec: RunSpec, partition: Partition, kind: str, store: Path, group: TorchGroup
) -> tuple[Serving, torch.device, str]:
    device = set_up_device(kind, group.rank, int(spec.threads))
    group.connect(FileStore(str(store)), LOOPBACK, device)
    slices, description = read_own_slices(spec, partition, group)
    return Serving(partition, slices, group, device), device, description


def _serve(spec: RunSpec, partition: Partition, kind: str, store: Path, rank: int) -> int:
    try:
        group = TorchGroup(rank, spec.parallel.ranks, Heartbeat())
        serving, _, _ = _join(spec, partition, kind, store, group)
        serving.serve()
    except (InputError, RunError):
        signal.pause()  # rank 0 has the same error, and would take an exit for a lost worker
    except GroupBrokenError:
        pass
    except Exception as error:
        print(f"Worker {rank}: {type(error).__name__}: {error}", file=sys.stderr, flush=True)
    return EXIT_FAILED


def _watch(other: ForkedProcess, group: TorchGroup) -> None:
    """Interrupt the group when a rank ends. Gloo tells only a dead rank's neighbours."""
    other.watch()
    if not group.interrupted:
        group.interrupt()


def _leave(group: TorchGroup) -> None:
    group.close()
    if dist.is_initialized():
        dist.destroy_process_group()
