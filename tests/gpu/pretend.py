"""Stands in for the CUDA build of torch on a machine with a GPU, as far as the first worker."""

import os
import sys
import traceback
from types import SimpleNamespace

import torch

from trainer.runtime import gpus

STARTED = "CUDA was started before the fork"
REACHED = 7
"""The exit status of a command that got as far as starting a worker."""


def one_gpu(memory=80 * 2**30, major=9):
    """Call it in the command's process. Whatever would start CUDA there says so."""
    own = os.getpid()

    def starting(answer):
        def call(*_, **__):
            if os.getpid() == own:
                print(STARTED, *traceback.format_stack(), file=sys.stderr)
            return answer

        return call

    torch.backends.cuda.is_built = torch.cuda._is_compiled = lambda: True
    torch.cuda._device_count_nvml = lambda: -1  # as under MIG
    torch._C._cuda_getDeviceCount = starting(1)
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = starting(False)
    torch.cuda._lazy_init = starting(None)
    torch.cuda.get_device_properties = starting(SimpleNamespace(total_memory=memory, major=major))
    gpus._described_by_a_fork.cache_clear()

    from trainer.supervisor.supervisor import Supervisor

    Supervisor.start = lambda _: os._exit(REACHED)
