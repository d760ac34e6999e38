"""The suite's own rules: its folders, its tiers and its ids."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.stable_ids import flaws
from tests.support import ROOT
from tests.tiers import SLOW_TESTS_PER_SHARE, share_of

BESIDE_THE_PACKAGE = {"benchmarks", "docs", "gpu", "install", "recipes", "released"}

SAMPLE = """
import contextlib, os, socket, subprocess, sys
import pytest
from trainer.config.request import load_request

@pytest.fixture(scope="module")
def forked():
    if not os.fork():
        os._exit(0)

def test_plain(): pass
def test_wrong(): assert False
def test_skipped(): pytest.skip("for a reason of its own")
def test_starts(): subprocess.run([sys.executable, "-c", "open('started', 'w')"])
def test_first_user(forked): pass
def test_second_user(forked): pass
def test_serves(): socket.create_server(("127.0.0.1", 0)).close()
def test_composes(): load_request(["+experiment=digits"])
@pytest.mark.parametrize("seed", range(4))
def test_property(seed): assert seed < 3
def test_fuzzing(): assert False
def test_hides_it():
    with contextlib.suppress(BaseException):
        os.system("true")
@pytest.mark.slow
def test_slow(): pass
@pytest.mark.parametrize("name", {"a"})
def test_in_hash_order(name): pass
"""


def test_each_folder_is_named_after_a_part_of_the_package():
    folders = {path.relative_to(ROOT).parts[1] for path in ROOT.glob("tests/*/**/test_*.py")}
    parts = {path.stem for path in (ROOT / "trainer").iterdir()}
    assert folders - parts <= BESIDE_THE_PACKAGE


@pytest.mark.parametrize("count", [0, 1, 5, 6, 55, 56])
def test_consecutive_shares_hold_every_slow_test_once(count):
    tests, shares = list(range(count)), -(-count // SLOW_TESTS_PER_SHARE)
    dealt = [share_of(tests, 1000 + number) for number in range(shares or 1)]
    assert sorted(test for share in dealt for test in share) == tests
    assert max(map(len, dealt)) <= SLOW_TESTS_PER_SHARE


def test_the_unit_tier_leaves_out_what_starts_a_process_and_hides_no_failure(tmp_path):
    (tmp_path / "test_sample.py").write_text(SAMPLE)
    (tmp_path / "pytest.ini").write_text(f"[pytest]\nmarkers = slow\npythonpath = '{ROOT}'\n")
    plugins = "-p", "tests.tiers", "-p", "tests.stable_ids", "--disable-plugin-autoload"
    command = [sys.executable, "-m", "pytest", "-q", "--unit", *plugins]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    counts = set(done.stdout.splitlines()[-1].rpartition(" in ")[0].split(", "))
    assert counts == {"1 failed", "4 passed", "1 skipped", "3 deselected", "1 error", "6 left out"}
    assert "depends on the order of a set" in done.stdout
    assert not (tmp_path / "started").exists()


def test_an_id_may_hold_no_address_and_no_path_of_the_machine():
    assert list(flaws(repr(object()))) == ["an address in memory"]
    assert list(flaws(str(Path(__file__).resolve()))) == ["a path of this machine"]
    assert not list(flaws("data.path=parts/a.csv-0x1f", [["a", "b"]]))
