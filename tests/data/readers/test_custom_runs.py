"""Runs on a dataset of mappings with random augmentation."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.launcher import train
from tests.support import events, summary, weights

WORDS = (
    *("data._target_=own.Visits", "data.label=outcome", "data.weight=trust"),
    *("model._target_=own.Net", "batch_size=12", "steps=10", "schedule=constant"),
    *("device=cpu", "sink.compile=false"),
)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    shutil.copy(Path(__file__).with_name("datasets.py"), folder / "own.py")
    fit(folder, "whole")
    return folder


def fit(home, name, *words, status=0):
    (home / "struck").unlink(missing_ok=True)
    return train(*WORDS, f"run_dir={name}", *words, cwd=home, status=status)


def test_no_bit_depends_on_readers_sinks_stops_or_observers(home):
    observers = "callbacks=[summary,flops,landscape]"
    fit(home, "other", "steps=4", "data.readers=0", "sink.size=3")
    fit(home, "other", "data.readers=3", "sink.prefetch=0")
    fit(home, "observed", observers)
    assert weights(home / "other") == weights(home / "observed") == weights(home / "whole")
    assert summary(home / "other")["metrics"] == summary(home / "whole")["metrics"]
    assert not events(home / "observed", "callback_failed")


def test_a_kill_among_two_workers_changes_no_bit_and_leaves_no_process(home):
    fit(home, "pair", "parallel.workers=2")
    kill = "fault_tolerance.inject=[{kind:kill,step:6,rank:1}]"
    fit(home, "killed", "parallel.workers=2", kill, "data.log=log")
    assert events(home / "killed", "fault") and weights(home / "killed") == weights(home / "pair")
    readers = {line.split()[0] for line in (home / "log").read_text().splitlines()}
    assert len(readers) > 4 and not [pid for pid in readers if Path("/proc", pid).exists()]


@pytest.mark.parametrize(
    ("trouble", "words"), [("dies", "while it read example"), ("hangs", "hang")]
)
def test_a_reader_that_dies_or_is_stuck_is_replaced(home, trouble, words):
    fit(home, trouble, f"data.trouble={trouble}", "fault_tolerance.hang_timeout=2s")
    assert words in json.dumps(events(home / trouble, "fault"))
    assert weights(home / trouble) == weights(home / "whole")


@pytest.mark.parametrize("readers", [0, 1])
def test_a_slow_dataset_is_no_hang(home, readers):
    slow = "data.seconds=0.1", "batch_size=32", "steps=1", f"data.readers={readers}"
    fit(home, f"slow{readers}", *slow, "fault_tolerance.hang_timeout=2s")
    assert not events(home / f"slow{readers}", "fault")


def test_an_example_that_always_raises_is_named(home):
    done = fit(home, "raises", "data.trouble=always", status=2)
    assert re.search(r"Example \d+ raised OSError: the disk is gone", done.stderr)
    done = fit(home, "raises", "data.trouble=later", status=1)
    assert re.search(r"Example \d+ raised OSError: the disk is gone \(own.py, line", done.stderr)


def test_it_is_scored_predicted_and_exported(home):
    def use(*words, status=0):
        return train(*words, "run_dir=whole", "model._target_=own.Net", cwd=home, status=status)

    use("mode=eval", "trust_code=true", "data.readers=1", "output=scores.json")
    scores = json.loads((home / "scores.json").read_text())
    assert scores["valid/loss"] == summary(home / "whole")["metrics"]["valid/loss"]
    assert "own.Visits" in use("mode=predict", status=2).stderr
    held_out = list(csv.DictReader(use("mode=predict", "trust_code=true").stdout.splitlines()))
    assert [row["split"] for row in held_out] == ["valid"] * 8

    np.savez(home / "new.npz", signal=np.eye(3), code=[1, 2, 2**40 + 3])
    np.savez(home / "less.npz", signal=np.eye(3))
    assert "code" in use("mode=predict", "input=less.npz", status=2).stderr
    use("mode=export", "output=net.onnx")
    own = use("mode=predict", "input=new.npz").stdout
    graph = train("mode=predict", "weights=net.onnx", "input=new.npz", cwd=home).stdout
    own, graph = (np.genfromtxt(t.splitlines()[1:], delimiter=",") for t in (own, graph))
    assert len(own) == 3 and graph == pytest.approx(own, abs=1e-5, nan_ok=True)


def test_a_sweep_of_warm_starts_under_a_key_stores_no_text(home):
    (home / "key").write_bytes(bytes(range(32)))
    fit(home, "sweep", "-m", "seed=1,2", "model.init_from=whole", "checkpoint.key_file=key")
    assert len(list((home / "sweep").glob("*/model.safetensors.enc"))) == 2
    files = [path for path in (home / "sweep").rglob("*") if path.is_file()]
    assert not [path for path in files if b"unwell" in path.read_bytes()]
