"""A step's Triton kernels compile for an H100. It needs a CUDA build of torch, and no GPU.

The step is traced on the meta device, and so in float32. Inductor then gets it with fake CUDA
tensors and the GPU's properties.
"""

import contextlib
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from tests.engine.precision.running import MLP, Run
from tests.support import DIGITS
from trainer.engine import compile as compiling
from trainer.runtime.determinism import deterministic
from trainer.torch_internals import tree_flatten, tree_unflatten

triton = pytest.importorskip("triton", reason="needs a CUDA build of torch")

TEXT = "data.path=text.txt", "data.context=32", "model.layers=1", "model.dropout=0.1"
CASES = {
    "mlp": (*MLP, "ema.decay=0.9", "optimizer.clip_norm=1"),
    "tabular": (*MLP[:2], "model=tabular", "data.valid=0.2"),
    "cnn": ("data.path=pictures.npz", "model=cnn"),
    "gpt": (*TEXT, "model=gpt"),
    "decoder": (*TEXT, "model=decoder", "optimizer=muon"),
}
H100 = SimpleNamespace(
    name="H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    shared_memory_per_block_optin=232448,
    L2_cache_size=50 * 2**20,
    total_memory=80 * 2**30,
    warp_size=32,
)
WITHOUT_THE_DEVICE = {
    "force_disable_caches": True,
    "joint_graph_constant_folding": False,
    "pattern_matcher": False,
}


class Generated(BaseException):
    """Ends Inductor's work, before it would load the code."""


def generated(lowering):
    lowering.codegen()
    raise Generated


def pretending():
    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor.graph import GraphLowering

    stack, properties = contextlib.ExitStack(), staticmethod(lambda *_: H100)
    for patch in (
        mock.patch("torch.cuda.get_device_properties", lambda *_: H100),
        mock.patch("torch.cuda.current_device", lambda: 0),
        mock.patch.object(CudaInterface, "get_device_properties", properties),
        mock.patch.object(CudaInterface.Worker, "get_device_properties", properties),
        mock.patch("torch._inductor.scheduler.has_triton", lambda: True),
        mock.patch("torch.utils._triton.triton_hash_with_backend", lambda: "none"),
        mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu"),
        deterministic(),
        torch.backends.cudnn.flags(enabled=False),
        mock.patch.object(GraphLowering, "compile_to_module", generated),
        torch._inductor.config.patch(compiling._INDUCTOR_OPTIONS | WITHOUT_THE_DEVICE),
    ):
        stack.enter_context(patch)
    return stack


def kernels_of_a_step(words):
    from torch._inductor.codegen.triton import TritonScheduling
    from torch._inductor.compile_fx import compile_fx
    from torch._subclasses import FakeTensorMode

    sink = Run(*words, "sink.compile=false").sink
    real, structure = tree_flatten(sink.operands)

    def step(*tensors):
        sink._step.whole(tree_unflatten(tensors, structure), sink._source.buckets[-1])
        return ()

    graph = compiling._trace(step, [torch.empty_like(t, device="meta") for t in real])
    for node in graph.graph.nodes:
        node.meta.clear()
        if str(node.kwargs.get("device")) == "meta":
            node.update_kwarg("device", torch.device("cuda", 0))
    graph.recompile()
    with FakeTensorMode(allow_non_fake_inputs=True):
        fake = [torch.empty(t.shape, dtype=t.dtype, device="cuda:0") for t in real]
    spy = mock.patch.object(
        TritonScheduling, "define_kernel", autospec=True, side_effect=TritonScheduling.define_kernel
    )
    with pytest.raises(Generated), pretending(), torch.no_grad(), spy as defined:
        compile_fx(graph, fake)
    sources = (call.args[1] for call in defined.call_args_list)
    return {source.replace("Placeholder.KERNEL_NAME", "kernel") for source in sources}


def compiled_for_sm_90(kernel):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    meta, blocks = kernel.triton_meta, kernel.configs[0].kwargs
    source = ASTSource(kernel.fn, meta["signature"], meta["constants"] | blocks)
    return triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"]


@pytest.mark.parametrize("case", CASES)
def test_each_kernel_compiles(case, tmp_path, monkeypatch):
    from torch._inductor.codecache import PyCodeCache

    monkeypatch.chdir(tmp_path)
    for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    (tmp_path / "text.txt").write_text(DIGITS.read_text()[:30000])
    pictures = np.random.default_rng(0).integers(256, size=(64, 1, 8, 8), dtype=np.uint8)
    np.savez(tmp_path / "pictures.npz", x=pictures, y=np.arange(64) % 3)

    kernels = kernels_of_a_step(CASES[case])
    assert kernels
    with pretending():
        for source in kernels:
            assert compiled_for_sm_90(PyCodeCache.load(source).kernel), source
