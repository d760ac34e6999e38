"""Where work is kept between runs."""

import os
from pathlib import Path


def cache_directory(kind: str) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("TRAIN_CACHE") or Path(home) / "train") / kind
