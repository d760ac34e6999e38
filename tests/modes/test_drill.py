import re
import signal
from typing import get_args

import psutil
import pytest

from tests.injection import meet_before_injections
from tests.launcher import TRAIN, Command, train
from tests.support import DIGITS
from trainer.config.request import load_request
from trainer.launch.preparation import prepare_run
from trainer.modes.drill import shortened
from trainer.resilience.inject import Injector
from trainer.schema.fault_tolerance import FaultKind

KINDS = get_args(FaultKind)
DATA = [f"data.path={DIGITS}", "data.label=label"]
RECIPE = [*DATA, "model.hidden=[16]", "model.dropout=0.2", "sink.compile=false"]


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (path := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(path))
    return path


def table(output):
    """By fault: the rank, two times, the steps lost, the source and the verdict."""
    lines = [re.split(r"\s{2,}", line) for line in output.splitlines()]
    return {cells[0]: cells[1:] for cells in lines if cells[0] in KINDS}


def verdicts(output):
    return {kind: cells[-1] for kind, cells in table(output).items()}


def files(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def disarm_injections():
    Injector._strike = lambda *_: None


def test_two_workers_survive_every_fault_and_nothing_is_left(tmp_path, scratch):
    words = "mode=drill", *RECIPE, "parallel.workers=2"
    output = train(*words, cwd=tmp_path, prepare=meet_before_injections).stdout
    assert verdicts(output) == dict.fromkeys(KINDS, "identical")
    assert table(output)["kill"][3:5] == ["0", "replica"]
    assert table(output)["corrupt"][3:5] == ["4", "snapshot"]
    assert "three to name the rank" in output
    assert list(tmp_path.rglob("*")) == [scratch]


def test_a_run_and_its_mirror_are_left_alone(tmp_path):
    (key := tmp_path / "key").write_text("5a" * 32)
    saving = ["checkpoint.mirror=mirror", f"checkpoint.key_file={key}"]
    train(*RECIPE, "steps=8", "run_dir=run", *saving, cwd=tmp_path)
    before = files(tmp_path)
    output = train("mode=drill", "run_dir=run", cwd=tmp_path).stdout
    assert verdicts(output) == dict.fromkeys(KINDS, "identical") | {"corrupt": "not tried"}
    assert "One worker cannot detect it" in output
    assert files(tmp_path) == before


def test_a_recovery_that_changes_bits_fails_the_drill(tmp_path):
    off = [f"fault_tolerance.{name}=false" for name in ("replace_workers", "repair", "rollback")]
    keys = ["parallel.workers=2", "fault_tolerance.shrink=true", *off]
    output = train("mode=drill", *RECIPE, *keys, cwd=tmp_path, status=1).stdout
    assert verdicts(output) == dict.fromkeys(KINDS, "DIFFERENT") | {
        "nonfinite": "not tried",
        "corrupt": "not tried",
        "disk_full": "identical",
    }
    assert "the number of workers went from 2 to 1" in output
    assert "fault_tolerance.repair is off" in output


def test_a_fault_that_does_not_strike_is_no_pass(tmp_path):
    words = "mode=drill", *RECIPE, "steps=6"
    done = train(*words, cwd=tmp_path, prepare=disarm_injections, status=1)
    assert verdicts(done.stdout) == dict.fromkeys(KINDS, "UNPROVEN") | {"corrupt": "not tried"}


def test_the_drill_takes_the_path_of_the_full_run(tmp_path):
    full, short = (
        prepare_run(load_request([*DATA, length], tmp_path)).plan
        for length in ("steps=1000000", "steps=30")
    )
    drilled = shortened(full).spec
    assert (drilled.steps, drilled.threads) == (30, full.spec.threads)
    assert drilled.sink.compile is True
    assert short.spec.sink.compile is False


def test_ctrl_c_leaves_nothing_behind(tmp_path, scratch):
    with Command("mode=drill", *RECIPE, "parallel.workers=2", cwd=tmp_path, program=TRAIN) as drill:
        drill.until(lambda: "\nkill" in drill.output)
        workers = drill.until(psutil.Process(drill.pid).children)
        drill.signal_group(signal.SIGINT)
        assert drill.wait(timeout=60) == 128 + signal.SIGINT
    assert not any(worker.is_running() for worker in workers)
    assert list(tmp_path.rglob("*")) == [scratch]
