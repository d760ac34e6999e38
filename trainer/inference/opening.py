"""Opening the model that `eval` and `predict` use: whole, from ONNX, or split among workers."""

import math
from contextlib import AbstractContextManager, nullcontext

import torch

from trainer.builder import open_trained
from trainer.builder.trained import Opened
from trainer.config.inputs import idle_parallel_keys
from trainer.config.layers import COMMAND_LINE, SAVED
from trainer.config.request import Request
from trainer.errors import Problems
from trainer.export.onnx_runtime import open_onnx
from trainer.runtime.cores import allowed_cores
from trainer.runtime.device import choose_device, occupy
from trainer.schema.parallel import DEGREES, MAX_WORKERS_PER_HOST, ParallelSpec
from trainer.schema.run import RunSpec
from trainer.tasks import build_task


def open_model(request: Request) -> AbstractContextManager[Opened]:
    if (parallel := _asked_layout(request)) is None:
        return nullcontext(_open_whole(request.spec, _threads(request, workers=1)))
    from trainer.inference.sharded_model import open_sharded

    threads = _threads(request, parallel.workers)
    return open_sharded(request.spec.model_copy(update={"parallel": parallel, "threads": threads}))


def _threads(request: Request, workers: int) -> int:
    """For each worker: the command's number, or else what the run had, within the cores here."""
    threads, cores = request.spec.threads, allowed_cores()
    if threads != "auto":
        if request.composition.stack.origins.get(("threads",), SAVED) != SAVED:
            return threads
        cores = min(cores, threads * (request.saved or request.spec).parallel.workers)
    return max(1, cores // workers)


def _asked_layout(request: Request) -> ParallelSpec | None:
    """The command's degrees and not the run's, so that any run can be used on one device."""
    spec, origins, problems = request.spec, request.composition.stack.origins, Problems()
    # A recipe is there for training too. Over a saved run, its degrees are not stacked.
    typed = {
        name
        for name in ParallelSpec.model_fields
        if (origin := origins.get(("parallel", name), SAVED)) != SAVED
        and (request.saved or origin == COMMAND_LINE)
    }
    degrees = {name: getattr(spec.parallel, name) if name in typed else 1 for name in DEGREES}
    workers = math.prod(degrees.values())
    parallel = spec.parallel.model_copy(update=degrees | {"workers": workers})
    problems.found += idle_parallel_keys(parallel, origins)
    if workers > 1 and _is_onnx(spec):
        problems.add("weights", "An ONNX file runs whole. Leave out the parallel keys.")
    if workers > 1 and spec.parallel.nodes > 1:
        problems.add("parallel.nodes", f"mode={spec.mode} runs on one host. Leave it out.")
    if workers > MAX_WORKERS_PER_HOST:
        reason = f"That layout takes {workers:,} workers, and a host runs {MAX_WORKERS_PER_HOST}."
        problems.add(f"parallel.{max(degrees, key=degrees.__getitem__)}", reason)
    elif workers > 1 and "workers" in typed and spec.parallel.workers != workers:
        reason = f"mode={spec.mode} runs one copy of the model, on {workers}. Leave it out."
        problems.add("parallel.workers", reason)
    problems.raise_if_any()
    return parallel if workers > 1 else None


def _is_onnx(spec: RunSpec) -> bool:
    return str(spec.weights).lower().endswith(".onnx")


def _open_whole(spec: RunSpec, threads: int) -> Opened:
    if isinstance(spec.weights, str) and _is_onnx(spec):
        torch.set_num_threads(1)  # it only scores
        forward, fitted = open_onnx(spec.weights, spec.checkpoint.key_file, threads)
        task = build_task(spec.task, fitted.info)
        return Opened(forward, torch.device("cpu"), task, fitted, spec.weights)
    device = occupy(choose_device(spec.device).type, slot=0, threads=threads)
    trained = open_trained(spec)
    model = trained.model.to(device)
    return Opened(model, device, trained.task, trained.preprocessing, trained.description)
