"""A trial of the model and its task on a few examples, on the CPU, before any worker starts."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from trainer.data import Dataset
from trainer.engine.batch import load, spread_rows, to_device
from trainer.engine.evaluate import chunk_size
from trainer.errors import InputError, refuse
from trainer.plugins import describe
from trainer.runtime.calling import Outputs, arguments_of, map_tensors
from trainer.runtime.noise import PositionalNoise
from trainer.tasks.base import Batch, Task
from trainer.tasks.baseline import trivial_metrics
from trainer.tasks.from_model import FromModel
from trainer.tasks.losses import LOSS, LossShapeError, OutputShapeError, example_losses
from trainer.tasks.scoring import score_batch, summarize
from trainer.tasks.supervised import SupervisedTask

_EXAMPLES = 3
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass
class Cost:
    """What one example costs. torch's FLOP counter is exact, but takes a second to import."""

    flops: float = 0
    """Of the forward and the backward pass."""
    activations: float = 0
    layers: int = 0
    """Calls of modules that have no children."""


@torch.no_grad()
def try_model(model: nn.Module, task: Task, dataset: Dataset, users_model: bool) -> Cost:
    """Refuse a model, loss or metric that fails on the data, and tell `task` what it will log."""
    source, cost = dataset.train, Cost()
    rows = spread_rows(len(source), _EXAMPLES)
    batch = to_device(source.take(rows), source.fields, None, "cpu")
    with _counting(model, cost, len(rows)):
        outputs = _outputs(model, task, batch, training=False)
    with _blaming(task):
        if not isinstance(task, SupervisedTask):
            _find_metrics(model, task, dataset)
        else:
            score_batch(task, outputs, batch)
            _try_user_metrics(task, dataset)
        if users_model or not isinstance(task, SupervisedTask):
            outputs = _outputs(model, task, batch, training=True)
            task.logged_terms = list(example_losses(task, outputs, batch).terms)
    return cost


def _outputs(model: nn.Module, task: Task, batch: Batch, training: bool) -> Outputs:
    """One forward pass that leaves the model as it was. Outputs with no values become zeros."""
    device, size = next(model.parameters()).device, len(next(iter(batch.values())))
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    with _blaming(task):
        args, kwargs = arguments_of(map_tensors(lambda t: t.to(device), task.feed(batch)))
    noise = PositionalNoise(torch.arange(size, device=device)) if training else nullcontext()
    try:
        with torch.random.fork_rng([]), noise:
            outputs = functional_call(model.train(training), buffers, args, kwargs)
    except InputError:
        raise
    except Exception as error:
        shapes = [str(list(tensor.shape[1:])) for tensor in args]
        shapes += [f"{name} {list(tensor.shape[1:])}" for name, tensor in kwargs.items()]
        raise refuse(
            "model", f"It fails on examples of shape {', '.join(shapes)}: {error}"
        ) from None
    finally:
        model.train()
    return map_tensors(lambda t: torch.zeros_like(t, device="cpu") if t.is_meta else t, outputs)


def _find_metrics(model: nn.Module, task: Task, dataset: Dataset) -> None:
    source = dataset.valid or dataset.train
    batch = load(source, spread_rows(len(source), chunk_size(task.data)), "cpu")
    metrics = summarize(task, score_batch(task, _outputs(model, task, batch, False), batch))
    task.metric_names = [
        n for n, value in metrics.items() if n != LOSS and not isinstance(value, list)
    ]


def _try_user_metrics(task: SupervisedTask, dataset: Dataset) -> None:
    """On a whole split's labels, as a few examples may lack a class that a metric needs."""
    if task.user_metrics:
        try:
            trivial_metrics(task, (dataset.valid or dataset.train).arrays)
        except InputError:
            raise
        except Exception as error:
            raise refuse("task.metrics", f"A metric raised {describe(error)}") from None


@contextmanager
def _blaming(task: Task) -> Iterator[None]:
    """Turn an error of the task's into a refusal that names the key at fault."""
    key = "task.loss" if isinstance(task, SupervisedTask) else "task"
    key = "model" if isinstance(task, FromModel) else key
    try:
        yield
    except InputError:
        raise
    except OutputShapeError as error:
        raise refuse("model", str(error)) from None
    except LossShapeError as error:
        raise refuse(key, str(error)) from None
    except Exception as error:
        raise refuse(key, f"It raised {describe(error)}") from None


@contextmanager
def _counting(model: nn.Module, cost: Cost, examples: int) -> Iterator[None]:
    def count(layer: nn.Module, _: Any, output: Any) -> None:
        if not isinstance(output, Tensor) or not output.ndim:
            return
        cost.layers += 1
        cost.activations += output.numel() / examples
        weight = getattr(layer, "weight", None)
        if isinstance(weight, Tensor) and weight.ndim > 1 and not isinstance(layer, nn.Embedding):
            width = output.shape[1 if isinstance(layer, _CONVOLUTIONS) else -1]
            cost.flops += 6 * weight.numel() * output.numel() / width / examples

    leaves = [layer for layer in model.modules() if not any(layer.children())]
    hooks = [layer.register_forward_hook(count) for layer in leaves]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
