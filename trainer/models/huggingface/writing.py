"""What a pretrained language model's files say about writing text."""

import json
from pathlib import Path
from typing import Any

from trainer.hub import model_config, reading
from trainer.models.huggingface.architecture import KEY
from trainer.schema.data.text import MAX_CONTEXT


def generation_config(name: str) -> dict[str, Any]:
    """The model's `generation_config.json`. Empty if it has none."""
    with reading(KEY, name, "generation config") as path:
        from transformers.utils import cached_file

        file = cached_file(
            path, "generation_config.json", _raise_exceptions_for_missing_entries=False
        )
        return dict(json.loads(Path(file).read_bytes())) if file else {}


def writing_facts(name: str) -> dict[str, Any]:
    """The blueprint's `window`, the most tokens that it reads, and `ends`, which end its texts."""
    config = model_config(KEY, name).get_text_config()
    stated = generation_config(name).get("eos_token_id")
    ends = getattr(config, "eos_token_id", None) if stated is None else stated
    places = getattr(config, "max_position_embeddings", None) or 0
    return {
        "window": places if places > 0 else MAX_CONTEXT,
        "ends": [end for end in (ends if isinstance(ends, list) else [ends]) if type(end) is int],
    }
