"""From a traced step to a shared library: Inductor writes the C++, and we build it."""

import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._inductor import config
from torch._inductor.codecache import AotCodeCompiler
from torch._inductor.codegen.cpp import CppKernelProxy, OuterLoopFusedKernel, ParallelDepth
from torch._inductor.cpp_builder import CppBuilder, CppTorchDeviceOptions
from torch._inductor.cpu_vec_isa import VecISA, pick_vec_isa
from torch._inductor.exc import CppCompileError
from torch._inductor.fx_passes import joint_graph

from trainer.engine.kernels import lowering  # noqa: F401 (it registers itself)
from trainer.engine.kernels.passes import rewritten
from trainer.engine.kernels.toolchain import compiler_failure

_OPTIONS: dict[str, Any] = {
    "compile_threads": 1,
    "size_asserts": False,
    # Its patterns are for inference and for GPUs, and take seconds to set up.
    "pattern_matcher": False,
    "aot_inductor.enable_frame_pointer": False,
    "aot_inductor.enable_line_tables": False,
}
_WRAPPED = "GOMP_parallel GOMP_barrier GOMP_single_start omp_get_thread_num omp_get_num_threads"
"""What team.cpp stands in for."""
_BODY = re.compile(r"::run_impl\(.*?\n\) \{\n(.*)\n\} // AOTInductorModel::run_impl", re.DOTALL)
_CONTAINERS_OWN = re.compile(r"^.*(__check_inputs_outputs|this->kernels_).*$", re.MULTILINE)
_LOOPS_HEADER = "#include <torch/csrc/inductor/cpp_prefix.h>"
_OWN_FUNCTIONS = re.compile(r"\b(tmp\d+)\.(exp|erf)\(\)")
_ATOMIC = re.compile(r"atomic_add|transpose_mxn<.*true>")
_CACHED_ENUMS = re.compile(r"^CACHE_TORCH_\w+\(\w+\);$", re.MULTILINE)
_NEEDS_NO_TENSOR = re.compile(
    r"""
    (auto\ inputs\ =\ steal_from_raw_handles_to_raii_handles\(input_handles,\ \d+\)
    | auto\ \w+\ =\ std::move\((inputs\[\d+\]|\w+)\)
    | auto\ \w+\ =\ wrap_with_raii_handle_if_needed\(reinterpret_tensor_wrapper\([\w,\ ]+\)\)
    | static\ (constexpr|const)\ int64_t\ (\*\ ?\w+\ ?=\ ?nullptr|\w+\[\]\ =\ \{[-\dL,\ ]*\})
    | AtenTensorHandle\ \w+ | RAIIAtenTensorHandle\ \w+\(\w+\)
    | AOTI_TORCH_ERROR_CODE_CHECK\(aoti_torch_empty_strided\([\w,\ &>-]+\)\)
    | (cpp_fused\w*|train_product)\(.*\)
    | \w+\.(reset|clear)\(\)
    )?""",
    re.VERBOSE,
)


def build_library(graph: fx.GraphModule, tensors: Sequence[Tensor], scratch: Path) -> bytes:
    """Compile a traced step to a library that exports `train_step`, which step.h describes."""
    with (
        config.patch(_OPTIONS),
        _vectors_of_the_processor(),
        mock.patch.object(joint_graph, "lazy_init", lambda _: None),  # it sets up patterns
    ):
        source = scratch / "step.cpp"
        source.write_text(_source(rewritten(graph, tensors), tensors))
        flags = CppTorchDeviceOptions(pick_vec_isa(), device_type="cpu", aot_mode=True)
        flags.get_ldflags().extend(f"Wl,--wrap={name}" for name in _WRAPPED.split())
        builder = CppBuilder("step", str(source), flags, str(scratch))
        try:
            builder.build()
        except CppCompileError as error:
            raise compiler_failure(error.output) from error
        return Path(builder.get_target_file_path()).read_bytes()


def _vectors_of_the_processor() -> AbstractContextManager[object]:
    """Make Inductor use the processor's widest vectors without trying the compiler on them.

    A killed trial would narrow the vectors, and change the bits. Only AMX for float16 is too new
    for some compilers, and no step uses it.
    """
    return mock.patch.object(VecISA, "check_build", lambda _, code: "dpfp16" not in code)


def _source(graph: fx.GraphModule, tensors: Sequence[Tensor]) -> str:
    """Return the C++ of a step: Inductor's loops and calls, with our own headers."""
    parts: list[str] = []
    lacking: set[str] = set()

    def take(lowered: Any, wrapper: str, loops: str, foreign: str | None, **_: Any) -> str:
        lacking.update(re.findall(r'"target": "([^"]+)"', foreign or ""))
        body = _CONTAINERS_OWN.sub("", *_BODY.findall(wrapper))
        parts.extend([_LOOPS_HEADER, _header("functions.h")])
        parts.extend([_OWN_FUNCTIONS.sub(r"train::\2(\1)", loops)])
        parts.extend([f"#define BUFFERS {_buffers_for(body)}", _header("step.h")])
        parts.extend(_CACHED_ENUMS.findall(wrapper))
        parts.extend(["Step::Step() {", *_constants(lowered.constants), "}"])
        parts.extend(["void Step::run(Inputs input_handles) {", body, "}"])
        return "step.so"

    with (
        mock.patch.object(AotCodeCompiler, "compile", take),
        _scattering_on_one_thread(CppKernelProxy),
        _scattering_on_one_thread(OuterLoopFusedKernel),
    ):
        torch._inductor.aot_compile(graph, tuple(tensors))
    if lacking:
        raise NotImplementedError(f"torch has no C interface to {', '.join(sorted(lacking))}")
    return "\n".join(parts)


def _buffers_for(body: str) -> str:
    """Name the kind of buffers in step.h that `body` needs. If in doubt, the general one."""
    statements = re.sub(r"//.*", "", body).split(";")
    plain = all(_NEEDS_NO_TENSOR.fullmatch(statement.strip()) for statement in statements)
    return "Pointers" if plain else "Tensors"


def _scattering_on_one_thread(kind: Any) -> AbstractContextManager[object]:
    """Keep loops that scatter on one thread.

    Threads would add to the same row, as in an embedding's gradient, in any order.
    """
    usual = kind.decide_parallel_depth

    def decide(loop: Any, most: ParallelDepth, threads: int) -> Any:
        return ParallelDepth(0, most.start_depth) if _scatters(loop) else usual(loop, most, threads)

    return mock.patch.object(kind, "decide_parallel_depth", decide)


def _scatters(loop: Any) -> bool:
    if isinstance(loop, OuterLoopFusedKernel):
        return any(_scatters(nest.get_kernel()) for nest in loop.inner)
    return any(_ATOMIC.search(kernel.stores.getvalue()) for kernel in loop.kernels)


def _header(name: str) -> str:
    return Path(__file__).with_name(name).read_text()


def _constants(constants: Mapping[str, Tensor]) -> list[str]:
    lines = []
    for number, tensor in enumerate(constants.values()):
        stored = bytes(tensor.untyped_storage())[tensor.storage_offset() * tensor.element_size() :]
        text = "".join(f"\\x{byte:02x}" for byte in stored)
        sizes, strides = (", ".join(map(str, each)) for each in (tensor.shape, tensor.stride()))
        dtype = f"aoti_torch_dtype_{str(tensor.dtype).removeprefix('torch.')}()"
        lines.append(f'alignas(64) static const char constant{number}[] = "{text}";')
        lines.append(f"add_constant(constant{number}, {{{sizes}}}, {{{strides}}}, {dtype});")
    return lines
