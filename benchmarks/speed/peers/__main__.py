"""python -m benchmarks.speed.peers PEER WORKLOAD DEVICE FOLDER"""

import importlib
import os
import sys
from pathlib import Path

import torch

from benchmarks.speed.peers.job import Job
from benchmarks.workloads import DECODER, WORKLOADS

_PEERS = {
    "plain": "loops.plain",
    "tuned": "loops.tuned",
    "compiled": "loops.compiled",
    "compiled-bf16": "loops.compiled_in_bf16",
    "lightning": "with_lightning.fit",
    "keras": "with_keras.fit",
    "ddp": "ddp.tuned",
    "ddp-compiled": "ddp.compiled",
    "fsdp": "fsdp.tuned",
    "fsdp-compiled": "fsdp.compiled",
    "fsdp-wide": "fsdp.wide",
    "fsdp-wide-compiled": "fsdp.wide_compiled",
    "blas": "products.blas",
    "onednn": "products.onednn",
}


def main() -> None:
    peer, workload, device, folder = sys.argv[1:]
    os.environ |= {
        "KERAS_BACKEND": "jax",
        "KERAS_HOME": folder,
        "JAX_PLATFORMS": device,
        # On a GPU, JAX would take most of the memory, and multiply in fewer bits than torch.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "JAX_DEFAULT_MATMUL_PRECISION": "float32" if device == "cuda" else "default",
    }
    torch.set_num_threads(min(torch.get_num_threads(), len(os.sched_getaffinity(0))))
    module, function = _PEERS[peer].split(".")
    train = getattr(importlib.import_module(f"benchmarks.speed.peers.{module}"), function)
    train(Job((WORKLOADS | {DECODER.name: DECODER})[workload], device, Path(folder)))


if __name__ == "__main__":
    main()
