"""Rewrites a traced step to use our kernels."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map

from trainer.engine.kernels.product import PRODUCT
from trainer.engine.kernels.rewrites import REWRITES

aten = torch.ops.aten


def rewritten(graph: fx.GraphModule, tensors: Sequence[Tensor]) -> fx.GraphModule:
    """Trace `graph` again, with each operator in `REWRITES` replaced."""
    _mask_before_unpooling(graph.graph)
    run = _Rewriter(graph).run
    new: fx.GraphModule = make_fx(run, tracing_mode="fake", _allow_non_fake_inputs=True)(*tensors)
    new.graph.eliminate_dead_code()
    for node in new.graph.find_nodes(op="call_function", target=aten.cat.default):
        node.update_arg(0, [_flat_product(piece) or piece for piece in node.args[0]])
    new.recompile()
    return new


def _mask_before_unpooling(graph: fx.Graph) -> None:
    """Apply a ReLU's mask before the gradient is unpooled, where it has far fewer values."""
    mask: Any
    for mask in graph.find_nodes(op="call_function", target=aten.threshold_backward.default):
        unpooling, activations, threshold = mask.args
        while activations.target == aten.detach.default:
            activations = activations.args[0]
        if unpooling.target != aten.max_pool2d_with_indices_backward.default:
            continue
        gradient, pooled, *_, indices = unpooling.args
        if pooled is not activations or len(unpooling.users) > 1:
            continue
        with graph.inserting_before(unpooling):
            largest = graph.call_function(operator.getitem, (indices.args[0], 0))
            unpooling.update_arg(
                0, graph.call_function(mask.target, (gradient, largest, threshold))
            )
        mask.replace_all_uses_with(unpooling)
        graph.erase_node(mask)


class _Rewriter(fx.Interpreter):
    def run_node(self, node: fx.Node) -> Any:
        if node.target in REWRITES and not _follows_the_data(node):
            args, kwargs = self.fetch_args_kwargs_from_env(node)
            if (result := REWRITES[node.target](*args, **kwargs)) is not None:
                return tree_map(_laid_out, result, _tupled(node.meta["val"]))
        return super().run_node(node)


def _follows_the_data(node: fx.Node) -> bool:
    values = tree_leaves([source.meta.get("val") for source in node.all_input_nodes])
    sizes = (size for value in values if isinstance(value, Tensor) for size in value.shape)
    return any(isinstance(size, torch.SymInt) for size in sizes)


def _tupled(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _laid_out(new: Tensor | None, old: Tensor | None) -> Tensor | None:
    """Give `new` the type and strides of `old`, as later views expect. Inductor copies nothing."""
    if new is None or old is None:
        return None
    new = new.to(old.dtype)
    order = sorted(range(old.ndim), key=old.stride, reverse=True)
    if new.permute(order).is_contiguous():
        return new
    return new.permute(order).contiguous().permute([order.index(at) for at in range(old.ndim)])


def _flat_product(piece: fx.Node) -> fx.Node | None:
    """The product that `piece` only views or casts, which can then be written in its place."""
    value = piece.meta["val"]
    if value.ndim != 1 or value.dtype != torch.float32 or value.stride() != (1,):
        return None
    node: Any = piece
    while node.target != PRODUCT:
        if node.op != "call_function" or len(node.users) > 1:
            return None
        if not _keeps_memory_order(node):
            return None
        node = node.args[0]
    return node if node.meta["val"].shape == value.shape and len(node.users) == 1 else None


def _keeps_memory_order(node: Any) -> bool:
    if node.target == aten._to_copy.default:
        after, before = node.meta["val"], node.args[0].meta["val"]
        return bool(after.is_floating_point() and after.stride() == before.stride())
    return node.target in (aten.view.default, aten._unsafe_view.default, aten.t.default)
