"""Every observing callback on one run of two workers.

It loses its leader, is rolled back, is stopped by a signal, and is resumed at another sink size.
"""

import json
import signal

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests import support
from tests.callbacks.recorders.readers import board, mlflow_run, texts, written_steps
from tests.injection import Run, assert_identical, fit, inject, weight_arrays

STEPS = 120
RUN = ("parallel.workers=2", f"steps={STEPS}", "fault_tolerance.spares=0")
NAMES = ["fc1.weight", "fc1.bias", "fc2.weight", "fc2.bias"]
TENTHS = list(range(10, STEPS + 1, 10))


def observers(store):
    simple = "loss_monitor", "time_monitor", "history", "flops", "cluster_monitor", "prometheus"
    return (
        *(f"callbacks.{name}={{}}" for name in (*simple, "profiler")),
        *("callbacks.summary.every=10", "callbacks.summary.tensors_every=10"),
        *("callbacks.summary.export=npy", "callbacks.summary.fields.ticket=A_1"),
        "callbacks.summary.fields.api_key=swordfish",
        *(f"callbacks.mlflow.tracking_uri={store}", "callbacks.mlflow.artifacts=true"),
        *("callbacks.landscape.size=5", "callbacks.landscape.samples=64"),
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("observed") / "run"
    faults = inject(("kill", 11, 0), ("corrupt", 32, 1))
    with Run(folder, *RUN, *observers(folder.parent / "store"), faults, leash=0) as first:
        first.reach(45)
        first.send_signal(signal.SIGTERM)
        first.until(lambda: first.events("stopped"))
        first.finish(128 + signal.SIGTERM)
    assert [kind for kind, _ in first.faults()] == ["kill", "corrupt"]
    assert first.events("recovered")[1]["steps_lost"] and support.summary(folder)["steps"] < STEPS
    return fit(folder, "sink.size=7").dir


def test_no_bit_changes(run, tmp_path):
    assert_identical(run, fit(tmp_path / "plain", *RUN, "callbacks.progress=null").dir)
    assert not support.events(run, "callback_failed")


def test_tensorboard_reads_the_scalars_of_the_log(run):
    shown, rows = board(run), support.rows(run / "metrics.jsonl")
    for name in ("train/loss", "valid/accuracy", "lr"):
        logged = [(row["step"], np.float32(row[name])) for row in rows if name in row]
        assert [(point.step, point.value) for point in shown.Scalars(name)] == logged != []
    [result] = shown.Scalars("result/valid/loss")
    assert result.value == np.float32(support.summary(run)["metrics"]["valid/loss"])


def test_no_step_shows_twice_and_none_is_missing(run):
    steps = written_steps(run)
    assert all(found == sorted(set(found)) for found in steps.values())
    assert steps["train/loss"] == list(range(1, STEPS + 1))
    assert steps["weights/fc1.weight"] == [0, 1, *TENTHS]
    for tag in ("gradients/fc2.bias", "gradient_norm/total", "inputs/examples"):
        assert steps[tag] == [1, *TENTHS]


def test_histograms_and_exports_are_of_the_real_tensors(run):
    shown, last = board(run), run / "tensors" / f"step-{STEPS}"
    for name, tensor in weight_arrays(run).items():
        assert np.array_equal(np.load(last / "weights" / f"{name}.npy"), tensor)
        histogram = shown.Histograms(f"weights/{name}")[-1].histogram_value
        assert (histogram.min, histogram.max) == (tensor.min(), tensor.max())
        assert sum(histogram.bucket) == tensor.size
        norm = np.linalg.norm(np.load(last / "gradients" / f"{name}.npy"))
        assert shown.Scalars(f"gradient_norm/{name}")[-1].value == pytest.approx(norm, rel=1e-5)


def test_the_graph_the_pipeline_and_the_lineage_are_there(run):
    nodes = {node.name: node for node in board(run).Graph().node}
    assert list(nodes["fc1/linear"].input[1:]) == ["fc1/weight", "fc1/bias"]
    assert all(source in nodes for node in nodes.values() for source in node.input)
    cells = texts(run, "lineage/run")
    facts = dict(zip(cells[::2], cells[1::2], strict=True))
    assert facts["ticket"] == r"A\_1" and facts["version.torch"] == torch.__version__
    digests = json.loads((run / "preprocessing.json").read_text())["digests"]
    assert digests and all(facts[f"hash.{key}"] == digest for key, digest in digests.items())
    assert "size: 7" in texts(run, "lineage/config")[0]
    assert "each worker takes 1 × 16" in texts(run, "lineage/pipeline")[0]
    assert not any(b"swordfish" in path.read_bytes() for path in (run / "tensorboard").iterdir())


def test_mlflow_has_one_run_with_each_step_once(run):
    client, found = mlflow_run(run.parent / "store")
    history = client.get_metric_history(found.info.run_id, "train/loss")
    logged = [(row["step"], row["train/loss"]) for row in support.rows(run / "metrics.jsonl")]
    assert [(point.step, point.value) for point in history] == logged
    assert (found.info.status, found.info.run_name) == ("FINISHED", "run")
    assert (found.data.params["sink.size"], found.data.tags["changed.sink.size"]) == ("16", "7")
    assert found.data.params["callbacks.summary.fields.api_key"] == "(hidden)"
    uploaded = {artifact.path for artifact in client.list_artifacts(found.info.run_id)}
    assert uploaded >= {"model.safetensors", "summary.json", "landscape.json"}


def test_the_landscape_goes_through_the_result_and_is_in_the_report(run):
    pca, random = json.loads((run / "landscape.json").read_text())["surfaces"]
    assert [stop["step"] for stop in pca["path"]] == list(range(0, STEPS + 1, 8))
    assert pca["path"][0]["loss"] > 2 * pca["path"][-1]["loss"]
    for surface in (pca, random):
        end = surface["path"][-1]
        assert (end["x"], end["y"]) == (0, 0)
        assert surface["loss"][surface["y"].index(0)][surface["x"].index(0)] == end["loss"]
        assert all(loss > 0 for row in surface["loss"] for loss in row)
    page = (run / "report.html").read_text()
    assert "Loss landscape" in page and pca["title"] in page and random["title"] in page


def test_the_gradient_is_that_of_the_steps_batch(tmp_path):
    words = "steps=1", "model.dropout=0", "micro_batch_size=5", "callbacks.summary.export=npy"
    tensors = fit(tmp_path / "run", *words).dir / "tensors"

    def load(step, what, name):
        return torch.tensor(np.load(tensors / f"step-{step}" / what / f"{name}.npy"))

    first = [load(0, "weights", name).requires_grad_() for name in NAMES]
    hidden = functional.linear(load(1, "batch", "inputs"), *first[:2]).relu()
    outputs = functional.linear(hidden, *first[2:])
    functional.cross_entropy(outputs, load(1, "batch", "targets")).backward()
    for name, weight in zip(NAMES, first, strict=True):
        torch.testing.assert_close(load(1, "gradients", name), weight.grad)


@pytest.mark.slow
def test_no_bit_changes_in_a_compiled_run(tmp_path):
    words = "steps=40", "sink.compile=true"
    observed = fit(tmp_path / "observed", *words, *observers(tmp_path / "store"))
    assert_identical(observed.dir, fit(tmp_path / "plain", *words).dir)
    assert not observed.events("callback_failed") and not observed.events("compile_failed")
    assert written_steps(observed.dir)["gradient_norm/total"] == [1, 10, 20, 30, 40]
    assert "ProfilerStep#7" in (observed.dir / "profile/rank-0-steps-5-7.json").read_text()
