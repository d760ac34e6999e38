"""A pytest plugin that fails a test whose id would differ from one collection to the next.

Ids choose the share of slow tests, and name a test in a report. xdist compares those of its
workers, which shows random values and hash order. This finds what two workers would agree on.
"""

import re
import tempfile
from pathlib import Path

import pytest

_ROOT = Path(__file__).resolve().parent.parent


def flaws(case, tables=()):
    """Say what is unstable in `case`, the bracketed part of an id, and in its parameters' lists."""
    if any(isinstance(table, set | frozenset) for table in tables):
        yield "the order of a set"
    if re.search(r" at 0x[0-9a-f]+", case):
        yield "an address in memory"
    if f"{_ROOT}/" in case or f"{Path(tempfile.gettempdir())}/pytest-" in case:
        yield "a path of this machine"


def pytest_runtest_setup(item):
    tables = [mark.args[1] for mark in item.iter_markers("parametrize") if len(mark.args) > 1]
    if found := list(flaws(item.name.partition("[")[2], tables)):
        pytest.fail(f"The test's id depends on {' and '.join(found)}.", pytrace=False)
