import shutil
from pathlib import Path

import pytest


@pytest.fixture
def run_dir(tmp_path):
    """Beside a user's `functions.py`."""
    shutil.copy(Path(__file__).with_name("functions.py"), tmp_path)
    return tmp_path / "run"
