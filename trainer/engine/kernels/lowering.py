"""Teaches Inductor to call `train_product` straight from the C++ that it writes."""

import math
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.lowering import register_lowering
from torch._inductor.utils import convert_shape_to_inductor

from trainer.engine.kernels.product import PRODUCT, ProductLayout, plan


class _Product(ir.ExternKernelOut):
    plan: list[int]

    def codegen(self, wrapper: Any) -> None:
        name = self.get_name()
        a, b = map(_address, self.inputs)
        numbers = ", ".join(map(str, self.plan))
        wrapper.writeline(f"static const int64_t {name}_plan[] = {{{numbers}}};")
        wrapper.writeline(f"train_product({name}_plan, {a}, {b}, {name}.data_ptr());")


def _address(tensor: Any) -> str:
    is_view = isinstance(tensor, ir.ReinterpretView)
    offset = int(tensor.get_layout().offset) * tensor.get_dtype().itemsize if is_view else 0
    return f"(const char*){tensor.get_name()}.data_ptr() + {offset}"


def _stored(tensor: Any) -> Any:
    """Put a tensor of Inductor's in memory, and fix its strides."""
    stored = ir.ExternKernel.realize_input(tensor)
    if not isinstance(stored, ir.ReinterpretView):
        stored.freeze_layout()
    return stored


def _layout(stored: Any) -> ProductLayout:
    return ProductLayout([*map(int, stored.get_size())], [*map(int, stored.get_stride())])


def _lower(equation: str, a: Any, b: Any, shape: list[int]) -> Any:
    a, b = _stored(a), _stored(b)
    layout = ir.FlexibleLayout(
        a.get_device(), torch.float32, convert_shape_to_inductor([math.prod(shape)])
    )
    node = _Product(layout, [a, b], python_kernel_name="train_product")
    threads = torch.get_num_threads()
    node.plan = plan(equation, _layout(a), _layout(b), shape, a.get_dtype(), threads)
    return ir.TensorBox.create(node)


register_lowering(PRODUCT, type_promotion_kind=None)(_lower)
