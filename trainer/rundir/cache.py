"""Where work is kept between runs."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_directory(kind: str) -> Path:
    return Path(os.environ.get("TRAIN_CACHE") or user_cache_path("train")) / kind
