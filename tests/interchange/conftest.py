import os

import pytest


@pytest.fixture
def mindspore_python():
    interpreter = os.environ.get("MINDSPORE_PYTHON")
    if not interpreter:
        pytest.skip("needs MINDSPORE_PYTHON to name a Python that has mindspore installed")
    return interpreter
