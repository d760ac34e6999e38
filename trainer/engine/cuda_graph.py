"""Replays a compiled step as a CUDA graph: one launch in place of one for each kernel."""

import warnings
from collections.abc import Callable

import torch

_CALLS_BEFORE_CAPTURE = 3


class CudaGraphStep:
    """Calls a step a few times, then captures it and replays the graph.

    Every call is exactly one step, with the same kernels, so capturing changes no bit. The step's
    tensors never move, and its cursors are among them, so one graph serves all steps.
    """

    def __init__(self, step: Callable[[], object]) -> None:
        self._step = step
        self._calls = 0
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        # The first calls load kernels and set libraries up, which a capture does not allow.
        if self._calls == _CALLS_BEFORE_CAPTURE:
            self.graph = self._captured()
        self._calls += 1
        if self.graph is None:
            self._step()
        else:
            self.graph.replay()

    def _captured(self) -> "torch.cuda.CUDAGraph | None":
        """Capture the step, or warn and return None. A capture runs nothing, so no state moves."""
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        try:
            # Other threads may go on pinning batches and saving checkpoints.
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                self._step()
        except RuntimeError as error:
            torch.cuda.set_stream(stream)  # torch does not, if ending the capture fails too
            warnings.warn(f"The step runs without a CUDA graph: {error}", stacklevel=1)
            return None
        return graph
