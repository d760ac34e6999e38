"""Copies between a whole tensor and one rank's region of it."""

from collections.abc import Iterator
from itertools import accumulate, product

from torch import Tensor

from trainer.layout.placement import Region


def paired(whole: Tensor, local: Tensor, region: Region) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield pairs of views of the same elements, in `whole` and in `local`, that cover `local`."""
    dimensions = [
        [
            (slice(run.start, run.stop), slice(end - len(run), end))
            for run, end in zip(runs, accumulate(map(len, runs)), strict=True)
        ]
        for runs in region
    ]
    for block in product(*dimensions):
        yield whole[tuple(at for at, _ in block)], local[tuple(at for _, at in block)]
