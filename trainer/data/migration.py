"""Brings the `preprocessing.json` of an earlier release up to date, as it is loaded.

No other module knows of older formats. What a run did differently is written into its fields.
"""

import json
from contextlib import suppress
from typing import Any

from trainer.data.saved import FileRules

_FORMAT_1_RULES = FileRules(
    check_header=False,
    check_quotes=False,
    fill_merged_cells=False,
    partition_folders=False,
    infer_picture_layout=False,
    backslash_in_names=True,
)
_FORMAT_1_CHARACTERS = 10_000


def migrated(text: str | bytes) -> str | bytes:
    """JSON of format 1 as format 2. Any other text is left for the caller to read or refuse."""
    try:
        stored = json.loads(text)
    except (ValueError, RecursionError):
        return text
    if not isinstance(stored, dict) or stored.get("format") != 1:
        return text
    with suppress(LookupError, TypeError):  # damage, whose place the caller names
        _upgrade_features(stored["features"])
    upgrade = {"format": 2, "file_rules": _FORMAT_1_RULES.model_dump(), "copies_together": False}
    return json.dumps(stored | upgrade)


def _upgrade_features(features: dict[str, Any]) -> None:
    """Convert features of format 1. Fields not set here are steps of encoding that it lacked."""
    if features["type"] == "images":
        features["levels"] = None
    for encoder in features["encoders"] if features["type"] == "table" else []:
        if encoder["type"] == "words":
            encoder["characters"] = _FORMAT_1_CHARACTERS
        elif encoder["type"] == "date":
            encoder |= {"trend": True, "zones": None}
