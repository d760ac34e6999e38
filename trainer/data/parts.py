"""Data that comes divided: `train/` and `val/`, `x_train` and `x_test`."""

from collections.abc import Mapping
from typing import TypeVar

from trainer.errors import refuse

TRAIN, VALID, TEST = "data.path", "data.valid", "data.test"
"""A part goes by the config key that could name it."""

PART_WORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), VALID),
    **dict.fromkeys(("test", "testing", "t10k"), TEST),
}
PART_NAMES = {TRAIN: "training", VALID: "validation", TEST: "test"}

Part = TypeVar("Part")


def held_out_part(parts: Mapping[str, Part], key: str, notices: list[str]) -> Part:
    """The part that is meant where `data.valid`, `data.test` or `input` names divided data."""
    if len(parts) == 1:
        return next(iter(parts.values()))
    for part in (key,) if key in PART_NAMES else (TEST, VALID):
        if part in parts:
            notices.append(f"{key} holds several parts; its {PART_NAMES[part]} part is used.")
            return parts[part]
    found = " and a ".join(PART_NAMES[part] for part in parts)
    raise refuse(key, f"It holds a {found} part, and no {PART_NAMES[key]} part. Name just one.")
