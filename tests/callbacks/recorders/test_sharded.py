"""The observing callbacks on a model that is sharded over workers."""

import numpy as np
import pytest

from tests import support
from tests.callbacks.recorders.readers import board, written_steps
from tests.injection import assert_identical, fit, inject

pytestmark = pytest.mark.slow

RUN = ("steps=12", "model.hidden=[16,12]", "fault_tolerance.spares=0")
SUMMARY = tuple(
    f"callbacks.summary.{option}"
    for option in ("every=4", "tensors_every=4", "gradients=true", "export=npy", "histograms=[*]")
)
MONITORS = ("flops", "cluster_monitor", "profiler", "prometheus")
MLP_FLOPS = 32 * (4 * 64 * 16 + 6 * 16 * 12 + 6 * 12 * 10)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("whole") / "run", *RUN, *SUMMARY).dir


@pytest.mark.parametrize("degree", ["shard", "tensor", "pipeline"])
def test_they_see_the_whole_model_and_change_no_bit(tmp_path, whole, degree):
    words = *RUN, f"parallel.{degree}=2", "parallel.workers=2"
    monitors = [f"callbacks.{name}={{}}" for name in MONITORS]
    run = fit(tmp_path / "run", *words, *SUMMARY, *monitors, inject(("kill", 10, 1))).dir
    assert_identical(run, fit(tmp_path / "plain", *words).dir)
    assert not support.events(run, "callback_failed")
    assert written_steps(run) == written_steps(whole)
    assert board(run).Graph() == board(whole).Graph()
    exports = list(whole.glob("tensors/*/*/*.npy"))
    assert len(exports) == 6 + 4 * (6 + 6 + 2)
    for path in exports:
        assert np.load(run / path.relative_to(whole)) == pytest.approx(np.load(path), abs=1e-5)
    summary = support.summary(run)
    assert summary["flops"]["model_flops"] == MLP_FLOPS
    assert all(rank["model_flops"] for rank in summary["flops"]["ranks"])
    assert [rank["wait_seconds"] > 0 for rank in summary["cluster"]["ranks"]] == [True, True]


def test_the_landscape_is_refused_by_key(tmp_path):
    words = "parallel.shard=2", "callbacks.landscape={}"
    printed = fit(tmp_path / "run", *RUN, *words, status=2).output
    assert "callbacks.landscape" in printed and "parallel.shard" in printed
