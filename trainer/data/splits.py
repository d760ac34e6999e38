"""The names of the splits, and the words by which files name them: `val/`, `x_test`."""

from collections.abc import Mapping
from typing import TypeVar

from trainer.errors import refuse

TRAIN, VALID, TEST = "data.path", "data.valid", "data.test"
"""A split goes by the config key that could name it."""

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), VALID),
    **dict.fromkeys(("test", "testing", "t10k"), TEST),
}
SPLIT_NAMES = {TRAIN: "training", VALID: "validation", TEST: "test"}

Item = TypeVar("Item")


def held_out_split(parts: Mapping[str, Item], key: str, notices: list[str]) -> Item:
    """Pick the split meant where `data.valid`, `data.test` or `input` names divided data."""
    if len(parts) == 1:
        return next(iter(parts.values()))
    for part in (key,) if key in SPLIT_NAMES else (TEST, VALID):
        if part in parts:
            notices.append(f"{key} holds several parts; its {SPLIT_NAMES[part]} part is used.")
            return parts[part]
    found = " and a ".join(SPLIT_NAMES[part] for part in parts)
    raise refuse(key, f"It holds a {found} part, and no {SPLIT_NAMES[key]} part. Name just one.")
