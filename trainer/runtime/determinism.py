"""Has torch's kernels repeat their bits, and finds the operators that cannot."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.utils.deterministic

_REFUSAL = re.compile(r"(\S[^\n]*?) does not have a deterministic implementation")


def prefer_determinism() -> None:
    """Use deterministic kernels where torch has them, and warn of the others.

    That leaves out the backward pass of attention, which only training needs.
    """
    # cuBLAS repeats its results only with a fixed workspace.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    # It is for finding reads of unwritten memory, and costs a kernel for each allocation.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def require_determinism() -> None:
    """Use only deterministic kernels, attention's too. An operator that has none raises."""
    prefer_determinism()
    torch.use_deterministic_algorithms(True)


@contextmanager
def deterministic() -> Iterator[None]:
    """Use deterministic kernels for a block, at least where torch has them."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(before or "warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


def nondeterministic_operator(error: BaseException) -> str | None:
    """Name the operator that `require_determinism` refused, if that is the error."""
    match = _REFUSAL.search(str(error))
    return match[1] if match else None
