"""A pytest plugin that chooses which tests run: `--unit` for fewer, `--slow` for more.

A unit test calls parts of the package directly. It starts no process (so it compiles nothing) and
no server, composes no command line, and reads no reference data. No list says which tests those
are: under `--unit` every test begins, and is left out at the moment at which it would do one of
these things. So a new test finds its tier by itself, and one that was left out never counts as
passed. Of a parametrized test only the first few cases run, and a test with "fuzz" in its name
does not.
"""

import math
import os
import socket
import sys
import threading
from collections import Counter
from pathlib import PurePath

import pytest

UNIT_CASES = 3
SLOW_TESTS_PER_SHARE = 3

_STARTS_A_PROCESS = {"os.fork", "os.forkpty", "os.posix_spawn", "os.system", "subprocess.Popen"}
# Libraries ask these once, so whichever test came first would be left out.
_SYSTEM_QUERIES = {"ldconfig", "uname", "lscpu"}
_LEFT_OUT = "not a unit test: it "

_unit_tier = None


def pytest_addoption(parser):
    parser.addoption(
        "--unit",
        action="store_true",
        help="leave out each test that needs a process, a server, a command or reference data",
    )
    parser.addoption(
        "--slow",
        metavar="SHARE",
        type=_share,
        default="none",
        help="add slow tests: none, all, or a share's number, which wraps around",
    )


def _share(word):
    return word if word in ("none", "all") else int(word)


def pytest_configure(config):
    global _unit_tier
    if config.option.unit:
        _unit_tier = _UnitTier()
        config.pluginmanager.register(_unit_tier)


def share_of(tests, number):
    """Return one of the shares into which `tests` are dealt, like cards.

    Neighbours, such as the cases of one costly test, fall into different shares. More tests make
    more shares, and no longer ones.
    """
    shares = math.ceil(len(tests) / SLOW_TESTS_PER_SHARE) or 1
    return tests[number % shares :: shares]


@pytest.hookimpl(trylast=True)  # after `-m` and `-k`
def pytest_collection_modifyitems(config, items):
    share = config.option.slow
    if share == "all" or (share == "none" and config.option.markexpr == "slow"):
        return
    slow = [item for item in items if item.get_closest_marker("slow")]
    _deselect(config, items, set(slow) - set(() if share == "none" else share_of(slow, share)))


def _deselect(config, items, dropped):
    config.hook.pytest_deselected(items=[item for item in items if item in dropped])
    items[:] = [item for item in items if item not in dropped]


def leave_unit_tier(deed):
    """Under `--unit`, end the running test here. `deed` is such as "starts a process"."""
    if _unit_tier and _unit_tier.watching:
        _unit_tier.deed = deed
        # In another thread, the skip would end only that one, and the test might wait for it.
        if threading.current_thread() is threading.main_thread():
            pytest.skip(_LEFT_OUT + deed)


class _UnitTier:
    def __init__(self):
        self.watching = False
        self.deed = None
        sys.addaudithook(self._audit)
        self._watch_commands()

    def _watch_commands(self):
        """Wrap the function before any test has imported it by name."""
        from trainer.config import request

        load_request = request.load_request

        def watched(*arguments, **options):
            leave_unit_tier("composes a command line")
            return load_request(*arguments, **options)

        request.load_request = watched

    def _audit(self, event, arguments):
        if event in _STARTS_A_PROCESS:
            program = PurePath(os.fsdecode(arguments[0])).name if arguments else None
            if program not in _SYSTEM_QUERIES:
                leave_unit_tier("starts a process")
        # Not IPv6: urllib3 binds such a socket when it is imported, to learn whether it can.
        elif event == "socket.bind" and arguments[0].family == socket.AF_INET:
            leave_unit_tier("starts a server")

    def pytest_collection_modifyitems(self, config, items):
        cases, dropped = Counter(), set()
        for item in items:
            cases[test := item.nodeid.partition("[")[0]] += 1
            if cases[test] > UNIT_CASES or "fuzz" in item.originalname:
                dropped.add(item)
        _deselect(config, items, dropped)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self):
        self.watching, self.deed = True, None
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self):
        self.watching, self.deed = False, None
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item):
        report = yield
        # The code under test may have caught the skip, and gone on to pass or fail.
        if self.deed:
            report.outcome = "skipped"
            report.longrepr = (str(item.path), 0, f"Skipped: {_LEFT_OUT}{self.deed}")
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report):
        """Count them apart, so that they do not bury the skips that have another reason."""
        if report.skipped and isinstance(report.longrepr, tuple):
            return ("left out", "", "LEFT OUT") if _LEFT_OUT in report.longrepr[2] else None
        return None
