"""A resumed run is exact only if `ARITHMETIC` rises whenever a compiled step's bits change.

test_library.py compares the bits themselves, on the processors that it knows. This test holds on
any other, and for the cases that no test runs.
"""

import hashlib
import re
from pathlib import Path

from trainer.engine import kernels
from trainer.engine.compile import ARITHMETIC

REVIEWED = (2, "cdd0c3cd0d4cf67b")
"""The version, and the source that is known to give its bits."""

_COMPUTE_NOTHING = {"__init__.py", "cache.py", "operator_log.py", "toolchain.py"}
_NO_CODE = {
    ".py": re.compile(r'^\s*""".*?"""|^(from|import) [^\n]*|(^| )# [^\n]*', re.S | re.M),
    ".cpp": re.compile(r"//.*"),
    ".h": re.compile(r"//.*"),
}


def source_digest():
    code = [
        "".join(_NO_CODE[path.suffix].sub("", path.read_text()).split())
        for path in sorted(Path(kernels.__file__).parent.iterdir())
        if path.suffix in _NO_CODE and path.name not in _COMPUTE_NOTHING
    ]
    return hashlib.sha256("\n".join(code).encode()).hexdigest()[:16]


def test_a_change_to_the_kernels_comes_with_a_decision_on_their_version():
    assert (ARITHMETIC, source_digest()) == REVIEWED, (
        "The kernels' source has changed. Unless every compiled step keeps its bits, raise "
        "ARITHMETIC in trainer/engine/compile.py. Then update REVIEWED."
    )
