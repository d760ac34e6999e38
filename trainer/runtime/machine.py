"""What a machine contributes to the bits of a step."""

import hashlib
import os

import torch

_LIBRARY_SETTINGS = ("MKL_CBWR", "MKL_ENABLE_INSTRUCTIONS", "ONEDNN_MAX_CPU_ISA")
"""They make torch's libraries compute as on another processor."""


def describe_machine(device: torch.device) -> dict[str, str]:
    """Equal on two machines that round alike. The keys are words for a message."""
    found = {"the version of torch": str(torch.__version__)}
    if device.type == "cuda":
        return found | {"the kind of GPU": torch.cuda.get_device_name(device)}
    return found | {"the kind of processor": _processor()}


def _processor() -> str:
    """Kernels are chosen by the maker and the instruction sets, not by the clock or the cores."""
    capabilities = torch.cpu.get_capabilities()
    maker = str(capabilities.get("cpu_name", "")).partition(" ")[0]
    traits = sorted(name for name, present in capabilities.items() if present is True)
    traits += [f"{name}={os.environ[name]}" for name in _LIBRARY_SETTINGS if name in os.environ]
    features = hashlib.sha256(" ".join(traits).encode()).hexdigest()[:8]
    return f"{maker} {torch.backends.cpu.get_cpu_capability()}, features {features}".strip()
