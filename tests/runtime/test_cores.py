"""How many cores a run may use, and how its threads wait when others want them too."""

import math
import os
import threading

import pytest

from tests.engine.precision.running import plan_of
from tests.launcher import train
from tests.support import SMALL, summary, weights
from trainer.builder import autos
from trainer.runtime import contention, cores

V1 = "cpu,cpuacct"


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "300000 100000"}, 3),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "100000 50000"}, 2),
        ("0::/a/b", {"a/b/cpu.max": "400000 100000", "c/cpu.max": "100000 100000"}, 4),
        (f"3:{V1}:/", {f"{V1}/cpu.cfs_quota_us": "-1", f"{V1}/cpu.cfs_period_us": "1000"}, 8),
        (
            f"4:cpuset:/x\n3:{V1}:/docker/unseen\n0::/",
            {f"{V1}/cpu.cfs_quota_us": "5000", f"{V1}/cpu.cfs_period_us": "1000"},
            5,
        ),
    ],
)
def test_a_cgroups_quota_counts(tmp_path, monkeypatch, membership, files, expected):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cores, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    assert cores.allowed_cores() == expected


def test_small_eager_layers_get_one_thread(monkeypatch):
    monkeypatch.setattr(autos, "allowed_cores", lambda: 2)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 2)

    def threads(batch_size, compiles):
        words = "model.hidden=[512,512]", f"batch_size={batch_size}", f"sink.compile={compiles}"
        return plan_of(*SMALL, *words).spec.threads

    assert [threads(64, False), threads(64, True), threads(512, False)] == [1, 2, 2]


def test_cores_are_crowded_when_threads_wait_for_them(monkeypatch):
    main, other = os.getpid(), -1
    times = [
        {main: (0, 0)},
        {main: (1, 0.1), other: (5, 5)},  # what a thread met before it was seen does not count
        {main: (1, 0.1), other: (5, 5)},  # a pause
        {main: (2, 0.1), other: (5.5, 5.6)},
        {main: (2.2, 0.9)},
        {main: (3.2, 0.9)},
    ]
    monkeypatch.setattr(contention, "_times", iter(times).__next__)
    samples = contention._samples()
    assert [next(samples) for _ in range(4)] == [False, True, True, False]


def test_a_busy_spell_lasts_until_it_has_been_calm_for_a_while():
    seen = []

    def samples():
        for crowded in [True, False, False, True, *[False] * 99]:
            seen.append(contention.busy)
            yield crowded

    adapter = threading.Thread(target=contention._adapt_while_busy, args=[samples()])
    adapter.start()
    adapter.join()
    assert seen == [True] * (4 + contention._CALM_SAMPLES)
    assert not contention.busy


def always_crowded():
    contention._MOST_DELAY, contention._SAMPLE_SECONDS = -1, 0.002


def never_crowded():
    contention._MOST_DELAY = math.inf


def test_the_load_changes_no_bit_of_an_eager_run(tmp_path):
    words = *SMALL, "model.hidden=[512,512]", "batch_size=128", "threads=2", "steps=30"
    for prepare in (always_crowded, never_crowded):
        run_dir = tmp_path / prepare.__name__
        train(*words, f"run_dir={run_dir}", cwd=tmp_path, prepare=prepare)
        assert summary(run_dir)["exact"]
    assert weights(tmp_path / "always_crowded") == weights(tmp_path / "never_crowded")
