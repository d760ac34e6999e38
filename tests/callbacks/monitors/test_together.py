"""All four monitors on one run, which loses a worker in mid-trace, ends, and trains further."""

import errno
import json
import os
import re
from itertools import pairwise

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests import support
from tests.injection import fit, inject
from tests.launcher import precede

RUN = ("parallel.workers=2", "steps=40", "fault_tolerance.spares=0")
MONITORS = (
    *("callbacks.flops.rank_files=true", "callbacks.flops.peak=1e9"),
    *("callbacks.cluster_monitor.step_times=true", "callbacks.cluster_monitor.groups=true"),
    *("callbacks.profiler.start=18", "callbacks.profiler.steps=6", "callbacks.profiler.ranks=all"),
    "callbacks.prometheus={}",
)
# 64 inputs, 16 hidden units, 10 classes. No gradient is taken for the inputs.
MLP_FLOPS = 32 * (4 * 64 * 16 + 6 * 16 * 10)


def samples(path):
    return [
        s for family in text_string_to_metric_families(path.read_text()) for s in family.samples
    ]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched") / "run"
    fit(folder, *RUN, *MONITORS, "steps=21", inject(("kill", 19, 1)))
    return fit(folder, "steps=40")


def test_an_mlp_agrees_with_the_formula_whole_and_by_rank(run):
    flops = support.summary(run.dir)["flops"]
    assert flops["model_flops"] == flops["hardware_flops"] == MLP_FLOPS
    assert flops["mfu"] == pytest.approx(MLP_FLOPS / (flops["step_seconds"] * 2 * 1e9))
    assert [rank["model_flops"] for rank in flops["ranks"]] == [MLP_FLOPS / 2] * 2


@pytest.mark.parametrize("rank", "01")
def test_prometheus_reads_the_rank_files(run, rank):
    counts = samples(run.dir / "flops" / f"flops_rank_{rank}.txt")
    assert [(s.name, s.labels, s.value) for s in counts] == [
        ("flops", {"type": kind, "rank_id": rank}, MLP_FLOPS / 2)
        for kind in ("model_flops", "hardware_flops")
    ]
    [timing] = samples(run.dir / "flops" / f"time_step_rank_{rank}.txt")
    assert (timing.name, timing.labels["type"]) == ("time_monitor", "per_step_time")
    began, ended = run.events("resumed")[0]["time"], run.events("finished")[0]["time"]
    assert timing.value > 0 and began - 1 < timing.timestamp < ended + 1


def test_prometheus_reads_the_runs_last_state(run):
    found = {}
    for sample in samples(run.dir / "metrics.prom"):
        assert sample.labels.pop("run") == str(run.dir)
        found[sample.name, *sample.labels.values()] = sample.value
    summary = support.summary(run.dir)
    assert found["train_step",] == found["train_checkpoint_step",] == 40
    assert (found["train_status", "finished"], found["train_status", "running"]) == (1, 0)
    assert found["train_faults_total",] == 1
    assert found["train_metric", "valid/accuracy"] == summary["metrics"]["valid/accuracy"]
    assert found["train_flops_utilization_ratio", "model"] == summary["flops"]["mfu"]
    waited = summary["cluster"]["ranks"][1]["wait_seconds"]
    assert found["train_rank_seconds_total", "wait", "1"] == waited > 0


def test_each_device_has_one_log_in_mindspores_form(run):
    names = [f"perf_ms_{pid}_{rank}.log" for rank, pid in sorted(run.ranks().items())]
    assert {path.name for path in (run.dir / "cluster").iterdir()} == set(names)
    job, *lines = (run.dir / "cluster" / names[1]).read_text().splitlines()
    assert re.fullmatch(r"UUID:.+_\d+", job)
    groups = ["PP:[0, 1]", "dp:[0, 1]", "tp:[0]", "tp:[1]"]
    assert lines[:6] == ["FRAMEWORK:MindSpore", "GLOBAL RANKID:1", *groups]
    edges = [int(ms) for line in lines[6:] for ms in line.removeprefix("STEPTIME:").split(",")]
    assert len(edges) == 2 * (40 - 21) and all(a <= b for a, b in pairwise(edges))


def test_traces_mark_each_step_once(run):
    marked = {}
    for path in (run.dir / "profile").iterdir():
        events = json.loads(path.read_text())["traceEvents"]
        marks = [event for event in events if event["name"].startswith("ProfilerStep#")]
        products = [event["ts"] for event in events if event["name"] == "aten::addmm"]
        for mark in marks:
            assert sum(mark["ts"] <= at <= mark["ts"] + mark["dur"] for at in products) == 2
        marked[path.name] = sorted(int(mark["name"].partition("#")[2]) for mark in marks)
    # Step 18 was being traced when the group broke.
    assert marked == {
        f"rank-{rank}-steps-{steps[0]}-{steps[-1]}.json": steps
        for rank in (0, 1)
        for steps in ([19, 20, 21], [22, 23])
    }


def fill_the_disk():
    def refuse(path, *arguments, **options):
        if path.parent.name in ("flops", "cluster", "profile") or ".prom" in path.name:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    precede("pathlib:Path.open", refuse)
    precede("trainer.rundir.files:_PartialFile.__init__", lambda _, path, mode: refuse(path))


def test_a_full_disk_is_told_once_by_each_and_fails_nothing(tmp_path):
    run = fit(tmp_path / "run", *RUN, *MONITORS, prepare=fill_the_disk)
    assert not run.faults()
    told = sorted(event["callback"] for event in run.events("callback_failed"))
    assert told == ["cluster_monitor", "flops", "profiler", "prometheus"]
    assert run.output.count("No space left on device") == 4


def test_what_cannot_work_is_refused_by_key(tmp_path):
    (tmp_path / "file").touch()
    words = "callbacks.profiler.start=41", "callbacks.profiler.ranks=[2]"
    run = fit(
        tmp_path / "run", *RUN, *words, f"callbacks.prometheus.dir={tmp_path}/file/a", status=2
    )
    for key in ("profiler.start", "profiler.ranks", "prometheus.dir"):
        assert f"callbacks.{key}" in run.output
    assert not run.dir.exists()
