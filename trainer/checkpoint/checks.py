"""Checks the checkpoint settings before training, without using the network."""

import math

from trainer.checkpoint.format.encryption import optional_key
from trainer.checkpoint.format.manifest import MAX_BYTES
from trainer.checkpoint.mirror.remote import SUBJECT, check_driver, is_url, local_path
from trainer.errors import Problems, refuse
from trainer.layout.placement import Layout
from trainer.rundir.files import why_unwritable
from trainer.schema.checkpoint import CheckpointSpec

_PIECE_BYTES = 85
"""In a manifest, beside its tensor's name."""


def check(spec: CheckpointSpec) -> None:
    """Refuse an unusable key file or mirror."""
    problems = Problems()
    with problems.collect():
        optional_key(spec.key_file)
    if spec.mirror:
        with problems.collect():
            (check_driver if is_url(spec.mirror) else _check_directory)(spec.mirror)
    problems.raise_if_any()


def check_layout(layout: Layout) -> None:
    """Refuse a layout that could never be saved, as its manifest would be too large."""
    size = 0
    for name, placement in layout.placements.items():
        parts = [1] * len(placement.shape)
        for cut in placement.cuts:
            parts[cut.dim] *= layout.mesh.degree(cut.axis)
        size += math.prod(map(min, parts, placement.shape)) * (_PIECE_BYTES + len(name))
    if size > MAX_BYTES:
        raise refuse(
            "parallel.shard",
            f"The state would be cut into so many slices that a checkpoint's manifest takes "
            f"{size >> 20:,} MiB, and the limit is {MAX_BYTES >> 20}. "
            "Lower shard or tensor, and use more replicas or pipeline stages.",
        )


def _check_directory(location: str) -> None:
    if reason := why_unwritable(local_path(location).absolute()):
        raise refuse(SUBJECT, reason)
