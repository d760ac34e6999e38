"""A trial of the model and its task on a few examples, on the CPU, before any worker starts."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from trainer.data import Dataset
from trainer.data.sources import Source
from trainer.engine.batch import load, spread_rows, to_device
from trainer.engine.evaluate import chunk_size
from trainer.engine.layer_choice import blocks_of
from trainer.engine.lookups import sparse_tables
from trainer.engine.whole_batch import by_example
from trainer.errors import InputError, refuse
from trainer.models.token_head import SMALL_VOCABULARY, TokenHead
from trainer.optim.matrices import Matrices, find_matrices
from trainer.plugins import describe
from trainer.runtime.calling import Outputs, arguments_of, map_tensors, tensors_in
from trainer.runtime.noise import PositionalNoise
from trainer.signature import INPUTS
from trainer.tasks.base import Batch, Task, batch_size
from trainer.tasks.baseline import trivial_metrics
from trainer.tasks.losses import LOSS, LossShapeError, OutputShapeError, example_losses
from trainer.tasks.scoring import MetricWarning, score_batch, summarize
from trainer.tasks.token_task import LOG_PROBS, TokenTask
from trainer.wording import listing

_SIZES = (3, 2)
"""Two sizes of batch, as one may happen to equal the size of another axis."""
_TRIED_TOKENS = 8
"""Of each text, for a built-in language model. A cost grows in proportion to them."""
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass
class Cost:
    """What one example costs. torch's FLOP counter is exact, but takes a second to import."""

    flops: float = 0
    """Of the forward and the backward pass."""
    activations: float = 0
    recomputed_activations: float = 0
    """Those that are held at once if each block is recomputed."""
    layers: int = 0
    """Calls of modules that have no children."""


def try_model(model: nn.Module, task: Task, dataset: Dataset, users_model: bool) -> Cost:
    """Refuse a model, loss or metric that fails on the data, and tell `task` what it will log."""
    first, cost = _examples(dataset.train, _SIZES[0]), Cost()
    tried, share = first, 1.0
    if isinstance(task, TokenTask) and task.model_scores_targets and not users_model:
        tried = task.shortened(first, _TRIED_TOKENS)
        share = tried[INPUTS].numel() / first[INPUTS].numel()
    with _as_refusal(task.loss_key, tried), torch.no_grad():
        with _counting(model, cost, _SIZES[0] * share):
            outputs = _outputs(model, task, tried, training=False)
        score_batch(task, outputs, tried)
    if users_model or task.has_user_code:
        batches = first, _examples(dataset.train, _SIZES[1])
        with _as_refusal(task.loss_key), torch.enable_grad():
            losses = [_try_training(model, task, batch) for batch in batches]
        task.unreached_parameters = _unreached(model, losses)
    if task.has_user_code:
        with _as_refusal("task.metrics" if task.metric_names else task.loss_key), torch.no_grad():
            _try_metrics(model, task, dataset.valid or dataset.train)
    return cost


@torch.no_grad()
def matrices_of(model: nn.Module, task: Task, dataset: Dataset) -> Matrices:
    """Find the model's hidden matrices in a training pass."""
    batch = _examples(dataset.train, _SIZES[1])
    return find_matrices(model, lambda: _outputs(model, task, batch, training=True))


def _examples(source: Source, count: int) -> Batch:
    rows = np.resize(spread_rows(len(source), count), count)
    return to_device(source.take(rows), source.fields, None, "cpu")


def _outputs(model: nn.Module, task: Task, batch: Batch, training: bool) -> Outputs:
    """One forward pass that leaves the model as it was. Outputs with no values become zeros."""
    device = next(model.parameters()).device
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    args, kwargs = arguments_of(map_tensors(lambda t: t.to(device), task.feed(batch)))
    keys = torch.arange(batch_size(batch), device=device)
    try:
        with torch.random.fork_rng([]), PositionalNoise(keys) if training else nullcontext():
            outputs = functional_call(model.train(training), buffers, args, kwargs)
    except InputError:
        raise
    except Exception as error:
        shapes = [str(list(tensor.shape[1:])) for tensor in args]
        shapes += [f"{name} {list(tensor.shape[1:])}" for name, tensor in kwargs.items()]
        reason = f"It fails on examples of shape {', '.join(shapes)}: {error}"
        raise refuse("model", reason) from None
    finally:
        model.train()
    return map_tensors(_with_values, outputs)


def _with_values(output: Tensor) -> Tensor:
    if not output.is_meta:
        return output
    return torch.zeros_like(output, device="cpu", requires_grad=output.requires_grad)


def _try_training(model: nn.Module, task: Task, batch: Batch) -> Tensor:
    """Compute the losses as in training, and refuse them unless they can train the model."""
    outputs = _outputs(model, task, batch, training=True)
    if task.compares_examples:
        by_example(outputs, batch_size(batch))  # for its check of the shapes
    losses = example_losses(task, outputs, batch)
    task.logged_terms = list(losses.terms)
    if not losses.sums.requires_grad:
        reason = "The loss has no gradient: it does not depend smoothly on a trained parameter."
        raise refuse(task.loss_key, reason)
    for name, value in vars(task).items():
        held = value.parameters() if isinstance(value, nn.Module) else [value]
        if own := [each for each in held if isinstance(each, Tensor) and each.requires_grad]:
            found = torch.autograd.grad(
                losses.sums.sum(), own, retain_graph=True, allow_unused=True
            )
            if any(gradient is not None for gradient in found):
                reason = f"Its {name} would not be trained. Put it in the model, or freeze it."
                raise refuse("task", reason)
    return losses.sums


def _unreached(model: nn.Module, losses: list[Tensor]) -> list[str]:
    """Name the trained parameters that are not in the graphs of `losses`, with no backward pass."""
    seen: set[Any] = set()
    waiting = [loss.grad_fn for loss in losses]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    _check_sparse_tables(model, seen)
    reached = {id(node.variable) for node in seen if hasattr(node, "variable")}
    # Outputs on the meta device were replaced by zeros, which have no graph.
    trained = ((n, p) for n, p in model.named_parameters() if p.requires_grad and not p.is_meta)
    return [name for name, parameter in trained if id(parameter) not in reached]


def _check_sparse_tables(model: nn.Module, graph: set[Any]) -> None:
    """Refuse a sparse table whose weight has a gradient from more than its look-ups."""
    uses = Counter(
        id(earlier.variable)
        for node in graph
        for earlier, _ in node.next_functions
        if hasattr(earlier, "variable") and not getattr(node, "_saved_sparse", False)
    )
    for name, layer in sparse_tables(model).items():
        if uses[id(layer.weight)]:
            reason = f"It uses {name} without calling that layer, so cannot update it by rows."
            raise refuse("model", f"{reason} Leave out sparse=True.")


def _try_metrics(model: nn.Module, task: Task, source: Source) -> None:
    """Compute the metrics once, to see that they work and which of them are one number."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", MetricWarning)
        # A whole split's labels are best, as a few examples may lack a class that a metric needs.
        metrics = trivial_metrics(task, source.arrays)
    if not metrics:
        batch = load(source, spread_rows(len(source), chunk_size(task.data)), "cpu")
        with warnings.catch_warnings(action="ignore", category=MetricWarning):
            outputs = _outputs(model, task, batch, training=False)
            metrics = summarize(task, score_batch(task, outputs, batch))
    numbers = [name for name, value in metrics.items() if not isinstance(value, list)]
    task.metric_names = [name for name in numbers if name != LOSS]


@contextmanager
def _as_refusal(key: str, batch: Batch | None = None) -> Iterator[None]:
    """Turn an error of the task's into a refusal that names the key at fault."""
    try:
        yield
    except InputError:
        raise
    except OutputShapeError as error:
        raise refuse("model", str(error)) from None
    except (LossShapeError, MetricWarning) as error:
        raise refuse(key, str(error)) from None
    except Exception as error:
        reason = f"It raised {describe(error)}"
        if batch and key == "task" and isinstance(error, KeyError):
            reason += f"\nA batch's fields: {listing([*batch])}"
        raise refuse(key, reason) from None


@contextmanager
def _counting(model: nn.Module, cost: Cost, examples: float) -> Iterator[None]:
    # What an adapter gives is added to its layer's output.
    adapters = {layer for name, layer in model.named_modules() if ".lora_" in name}
    blocks = blocks_of(model)

    def count_block(_: nn.Module, inputs: tuple[Any, ...]) -> None:
        cost.recomputed_activations += sum(t.numel() for t in tensors_in(inputs[:1])) / examples

    def count(layer: nn.Module, _: Any, output: Any) -> None:
        kept = layer not in adapters
        if isinstance(layer, TokenHead) and isinstance(output, Mapping):
            scores, kept = output[LOG_PROBS], layer.out_features <= SMALL_VOCABULARY
            output = scores[..., None].expand(*scores.shape, layer.out_features)
        if not isinstance(output, Tensor) or not output.ndim:
            return
        cost.layers += 1
        cost.activations += kept * output.numel() / examples
        weight = getattr(layer, "weight", None)
        if isinstance(weight, Tensor) and weight.ndim > 1 and not isinstance(layer, nn.Embedding):
            width = output.shape[1 if isinstance(layer, _CONVOLUTIONS) else -1]
            cost.flops += 6 * weight.numel() * output.numel() / width / examples

    leaves = [layer for layer in model.modules() if not any(layer.children())]
    hooks = [layer.register_forward_hook(count) for layer in leaves]
    hooks += [block.register_forward_pre_hook(count_block) for block in blocks]
    try:
        yield
        cost.recomputed_activations += cost.activations / max(len(blocks), 1)
    finally:
        for hook in hooks:
            hook.remove()
