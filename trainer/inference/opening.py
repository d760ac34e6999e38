"""Opens the model that a command names: whole, from an ONNX file, or sharded among workers."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from pydantic import TypeAdapter, ValidationError

from trainer.builder.keyed_data import under_key
from trainer.builder.threshold import decided_preprocessing
from trainer.builder.trained import open_trained
from trainer.config.inputs import idle_parallel_keys
from trainer.config.layers import COMMAND_LINE, SAVED
from trainer.config.request import Request
from trainer.errors import Problems, refuse
from trainer.export.onnx_graph import GraphUsage
from trainer.export.onnx_runtime import open_onnx
from trainer.inference.run import Run
from trainer.runtime.cores import allowed_cores
from trainer.runtime.device import choose_device, set_up_device
from trainer.schema.checks import ANSWERING_MODES
from trainer.schema.parallel import DEGREES, MAX_WORKERS_PER_HOST, ParallelSpec
from trainer.schema.run import RunSpec
from trainer.schema.task import TaskSpec
from trainer.schema.task.labelled import AutoTaskSpec
from trainer.signature import DataInfo
from trainer.tasks import build_task
from trainer.tasks.regression.quantiles import quantile_keys
from trainer.wording import excerpt


@contextmanager
def open_run(request: Request) -> Iterator[Run]:
    """Open `run_dir` or `weights` for use. With a key, nothing read meanwhile is cached."""
    with _open(request) as run, under_key(request.spec.checkpoint.key_file):
        yield run


def open_as_guest(request: Request) -> Run:
    """Open a model whole in another program's process, changing none of torch's settings."""
    if _asked_layout(request):
        raise refuse("parallel", "In Python a model runs whole. To shard it, use the command.")
    if request.composition.stack.origins.get(("threads",)) == COMMAND_LINE:
        raise refuse("threads", "The model runs on yours. Call torch.set_num_threads.")
    return _open_whole(request.spec, torch.get_num_threads(), as_guest=True)


def _open(request: Request) -> AbstractContextManager[Run]:
    if (parallel := _asked_layout(request)) is None:
        return nullcontext(_open_whole(request.spec, _threads(request, workers=1)))
    from trainer.inference.sharded_model import open_sharded

    threads = _threads(request, parallel.workers)
    return open_sharded(request.spec.model_copy(update={"parallel": parallel, "threads": threads}))


def _threads(request: Request, workers: int) -> int:
    """Each worker's threads: the command's number, or else the run's, within the cores here."""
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


def _open_whole(spec: RunSpec, threads: int, as_guest: bool = False) -> Run:
    if isinstance(spec.weights, str) and _is_onnx(spec):
        if not as_guest:
            torch.set_num_threads(1)  # it only scores
        graph = open_onnx(spec.weights, spec.checkpoint.key_file, threads)
        info = graph.preprocessing.info
        task = build_task(_task_of_graph(spec, graph.usage, info), info)
        if getattr(spec.task, "threshold", None) == "auto" and not graph.preprocessing.decision:
            raise refuse("task.threshold", "The graph has none stored. Give a number.")
        task.wiring = graph.usage.wiring
        return Run(spec, graph, torch.device("cpu"), task, graph.preprocessing, spec.weights)
    device = choose_device(spec.device)
    if not as_guest:
        device = set_up_device(device.type, slot=0, threads=threads)
    trained = open_trained(spec, decided_preprocessing(spec))
    model = trained.model.to(device)
    return Run(spec, model, device, trained.task, trained.preprocessing, trained.description)


def _task_of_graph(spec: RunSpec, usage: GraphUsage, data: DataInfo) -> TaskSpec:
    """Find a graph's task: with no run, from the file. Code that it names is never imported."""
    task = spec.task
    if spec.run_dir is not None or task.type == "custom":
        return task
    if usage.task_code:
        code = excerpt(usage.task_code)
        reason = (
            f"The graph is for the task {code}. Give run_dir=, or name it: task._target_={code}"
        )
        raise refuse("task", reason)
    if task == AutoTaskSpec():
        try:
            task = TypeAdapter[TaskSpec](TaskSpec).validate_python({"type": usage.task})
        except ValidationError:
            reason = f"The graph is for the task {excerpt(usage.task)}, which this version lacks."
            raise refuse("weights", reason) from None
    if getattr(task, "loss", None) != "auto":
        return task
    if data.target and (keys := quantile_keys(data.target)):
        return task.model_copy(update=keys)
    if usage.loss is None:
        return task
    if spec.mode not in ANSWERING_MODES:  # which only needs to know what the outputs stand for
        code = excerpt(usage.loss.target)
        reason = f"The graph was trained with {code}. Give run_dir=, or name it:"
        raise refuse("task.loss", f"{reason} task.loss._target_={code}")
    return task.model_copy(update={"loss": usage.loss})
