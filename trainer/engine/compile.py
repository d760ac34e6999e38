"""Tracing a step to one graph, and compiling it. All use of torch's private compiler is here.

On the CPU the graph becomes a shared library that runs with no Python in it, cached between runs.
"""

import contextlib
import hashlib
import os
import platform
import shutil
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from filelock import FileLock
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from trainer.engine.step import Operands
from trainer.rundir.cache import cache_directory
from trainer.rundir.files import replacing

_OPTIONS: dict[str, Any] = {"compile_threads": 1, "size_asserts": False}
_CACHED_LIBRARIES = 200


class CompileError(Exception):
    """The step cannot be compiled here; it can still run eagerly."""


def preload_compiler() -> None:
    """Import the tracer, which takes over a second, so that forked workers need not."""
    import torch._dynamo
    import torch.fx.experimental.proxy_tensor  # noqa: F401


def pin_header_cache() -> None:
    """Keep the precompiled headers where they are, should the temporary directory change."""
    import torch._inductor.codecache  # noqa: F401 (it settles their place as it is imported)


def compile_step(function: Callable[[Operands], None], operands: Operands) -> Callable[[], object]:
    """`function`, bound to `operands`. It is not run here, and no operand changes."""
    from torch.fx.experimental.proxy_tensor import make_fx

    tensors, structure = tree_flatten(operands)

    def flat_function(*flat: Tensor) -> tuple[()]:
        function(tree_unflatten(flat, structure))
        return ()

    try:
        with warnings.catch_warnings(action="ignore"):
            graph = make_fx(flat_function, tracing_mode="fake", _allow_non_fake_inputs=True)(
                *tensors
            )
            _refuse_generator_use(graph)
            if operands.weights.is_cuda:
                return partial(torch._inductor.compile(graph, list(tensors), _OPTIONS), *tensors)
            library = _cached_library(graph, tensors)
            runner = torch._C._aoti.AOTIModelContainerRunnerCpu(str(library), 1)
            return partial(runner.run, tensors)
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        raise CompileError(f"{type(error).__name__}: {first_line}") from error


def _refuse_generator_use(graph: torch.fx.GraphModule) -> None:
    """Compiled, such an operation would draw other numbers after a resume."""
    for node in graph.graph.nodes:
        random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if random and not _is_attention_without_dropout(node):
            raise NotImplementedError(f"the model draws random numbers with {node.target}")


def _is_attention_without_dropout(node: torch.fx.Node) -> bool:
    """Attention is tagged as random whatever its dropout."""
    names = (argument.name for argument in cast(Any, node.target)._schema.arguments)
    given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    return "attention" in str(node.target) and not given.get("dropout_p")


def _cached_library(graph: torch.fx.GraphModule, tensors: list[Tensor]) -> Path:
    cache = _cache_directory()
    key = _cache_key(graph, tensors)
    # One process compiles; the other workers, and other runs, wait for its result.
    with FileLock(cache / f"{key}.lock"):
        for library in cache.glob(f"{key}-*.so"):
            # Loading a damaged library would crash, or compute something else.
            if library.stem == f"{key}-{_digest(library.read_bytes())}":
                library.touch()
                return library
            library.unlink()
        code = _build_library(graph, tensors)
        library = cache / f"{key}-{_digest(code)}.so"
        with replacing(library) as file:
            file.write(code)
    for old in sorted(cache.glob("*.so"), key=os.path.getmtime)[:-_CACHED_LIBRARIES]:
        old.unlink(missing_ok=True)
        (cache / f"{old.stem.partition('-')[0]}.lock").unlink(missing_ok=True)
    return library


def _build_library(graph: torch.fx.GraphModule, tensors: list[Tensor]) -> bytes:
    compiler = os.environ.get("CXX", "g++")
    if shutil.which(compiler) is None:
        raise FileNotFoundError(f"no C++ compiler ({compiler}) is installed")
    with tempfile.TemporaryDirectory(prefix="train-") as scratch:
        output = Path(scratch) / "step.so"
        options = _OPTIONS | {"aot_inductor.output_path": str(output)}
        torch._inductor.aot_compile(graph, tuple(tensors), options=options)
        return output.read_bytes()


def _cache_directory() -> Path:
    directory = cache_directory("compiled")
    with contextlib.suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    if not os.access(directory, os.W_OK):
        raise OSError(f"{directory} cannot be written to; set TRAIN_CACHE to a folder that can")
    return directory


def _cache_key(graph: torch.fx.GraphModule, tensors: list[Tensor]) -> str:
    constants = [getattr(graph, str(n.target)) for n in graph.graph.find_nodes(op="get_attr")]
    facts = [
        graph.code,
        [(t.shape, t.stride(), t.dtype) for t in tensors],
        [constant.tolist() for constant in constants],
        _OPTIONS,
        torch.__version__,
        torch.get_num_threads(),
        platform.libc_ver(),
        # The library is built for this very processor, and a home may be shared between hosts.
        sorted(torch.cpu.get_capabilities().items()),
    ]
    return _digest(repr(facts).encode())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
