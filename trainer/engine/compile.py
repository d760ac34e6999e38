"""Traces a step to one graph, and compiles it.

On the CPU, the native back end makes the graph a shared library that runs with no Python in it, and
is cached between runs. It is in `kernels`, uses torch's private compiler, and is imported only on a
cache miss. On a GPU, and under any other version of torch, `torch.compile` takes the graph.
"""

import gc
import logging
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from trainer.engine.cuda_graph import CudaGraphStep
from trainer.engine.kernels.cache import cached_library
from trainer.engine.kernels.native import Program, kernels
from trainer.engine.kernels.operator_log import record_operators
from trainer.engine.kernels.toolchain import temporary_files_in
from trainer.engine.step import Operands
from trainer.engine.update import Verdict
from trainer.runtime.determinism import deterministic
from trainer.runtime.device import release_freed_memory
from trainer.torch_internals import tree_flatten, tree_leaves, tree_map, tree_unflatten
from trainer.wording import headline

ARITHMETIC = 2
"""Raise it with any change to the bits that a compiled step gives on the CPU.

`tests/engine/kernels/test_arithmetic.py` asks for that decision when their source changes.
"""

NATIVE_TORCH = ("2.13",)
"""The versions that the native back end was checked on. On another it could go wrong unseen."""

_INDUCTOR_OPTIONS: dict[str, Any] = {
    "compile_threads": 1,
    "size_asserts": False,
    # Each trial of the processor's vectors takes seconds, and a killed one would change the bits.
    "cpp.vec_isa_ok": True,
}

Function = Callable[..., object]


class CompileError(Exception):
    """The step cannot be compiled here; it can still run eagerly."""

    def __init__(self, cause: Exception) -> None:
        self.inherent = isinstance(cause, NotImplementedError)
        """The model is the cause and not the machine, so every run of this config is eager."""
        super().__init__(headline(cause))


def compile_step(function: Callable[[Operands], None], operands: Operands) -> Callable[[], object]:
    """Compile `function`, and return it bound to `operands`. No operand changes here."""
    tensors, structure = tree_flatten(operands)

    def flat_function(*flat: Tensor) -> tuple[()]:
        function(tree_unflatten(flat, structure))
        return ()

    try:
        with warnings.catch_warnings(action="ignore"), _without_collecting():
            if operands.weights.is_cuda:
                return CudaGraphStep(_by_torch_compile(_trace(flat_function, tensors), operands))
            if not has_native_back_end():
                return _by_torch_compile(_trace(flat_function, tensors), operands)
            operator_log = record_operators(flat_function, tree_leaves(_stand_ins(operands)))
            release_freed_memory()
            return compile_for_cpu(
                flat_function, tensors, operands.step_tables.verdict, operator_log
            )
    except Exception as error:
        raise CompileError(error) from error


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Pause the garbage collector, which would walk the compiler's many objects over and over."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def has_native_back_end() -> bool:
    return ".".join(torch.__version__.split(".")[:2]) in NATIVE_TORCH


def _by_torch_compile(graph: torch.fx.GraphModule, operands: Operands) -> Callable[[], object]:
    """Compile a traced step through torch's public interface."""
    # A build for CUDA would say in each worker that it finds no GPU.
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    compiled = torch.compile(graph, fullgraph=True, dynamic=False, options=_INDUCTOR_OPTIONS)

    @torch.no_grad()
    def call(tensors: list[Tensor]) -> None:
        # Or else threads would add to one row of an embedding's gradient in any order.
        with deterministic():
            compiled(*tensors)

    # It compiles at its first call. After a bad step, a step changes nothing but its tables.
    tables = tree_map(torch.zeros_like, operands.step_tables)
    tables.verdict.fill_(Verdict.NONFINITE)
    idle = operands._replace(step_tables=tables, pass_cursor=torch.zeros_like(operands.pass_cursor))
    call(tree_leaves(idle))
    return partial(call, tree_leaves(operands))


def compile_for_cpu(
    function: Function, tensors: list[Tensor], halt: Tensor, operator_log: str | None
) -> Program:
    """Load the library of `function` from the cache, or build it.

    The cache's key is the `operator_log` of an eager call, or else the function's trace.
    """
    graph = cache(partial(_trace, function, tensors))

    def build(scratch: Path) -> bytes:
        with temporary_files_in(scratch):
            traced = graph()
            from trainer.engine.kernels.library import build_library

            return build_library(traced, tensors, scratch)

    facts = [operator_log or _describe(graph(), tensors), torch.get_num_threads()]
    with ThreadPoolExecutor(1) as pool:  # the compiler builds our kernels while Python traces
        loading = pool.submit(kernels)
        code = cached_library("step", facts, build)
        loading.result()
    return Program(code, tensors, halt)


def _stand_ins(operands: Operands) -> Operands:
    """The operands, with copies of all that a step writes."""
    return operands._replace(
        state=tree_map(torch.clone, operands.state),
        step_tables=tree_map(torch.zeros_like, operands.step_tables),
        pass_cursor=torch.zeros_like(operands.pass_cursor),
        bucket=operands.bucket.clone(),
    )


def _trace(function: Function, tensors: list[Tensor]) -> torch.fx.GraphModule:
    from torch.fx.experimental.proxy_tensor import make_fx

    tracer = make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)
    try:
        graph: torch.fx.GraphModule = tracer(*tensors)
    except (OSError, MemoryError):
        raise
    except Exception as error:
        raise NotImplementedError(f"it cannot be traced: {headline(error)}") from error
    _refuse_generator_use(graph)
    return graph


def _refuse_generator_use(graph: torch.fx.GraphModule) -> None:
    """Raise if the graph uses torch's generator, whose draws a resume would not repeat."""
    for node in graph.graph.nodes:
        random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if random and not _is_attention_without_dropout(node):
            raise NotImplementedError(f"the model draws random numbers with {node.target}")


def _is_attention_without_dropout(node: torch.fx.Node) -> bool:
    """Whether it is attention that draws nothing. torch tags all attention as random."""
    names = (argument.name for argument in cast(Any, node.target)._schema.arguments)
    given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    return "attention" in str(node.target) and not given.get("dropout_p")


def _describe(graph: torch.fx.GraphModule, tensors: list[Tensor]) -> list[object]:
    constants = [getattr(graph, str(n.target)) for n in graph.graph.find_nodes(op="get_attr")]
    return [
        graph.code,
        [(t.shape, t.stride(), t.dtype) for t in tensors],
        [(constant.tolist(), constant.dtype) for constant in constants],
    ]
