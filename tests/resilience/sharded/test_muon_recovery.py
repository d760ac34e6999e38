"""Muon under a layout, through the command: faults change no bit, and other layouts load it."""

from tests.injection import assert_identical, fit, inject
from tests.resilience.sharded.layouts import ALONE, LAYOUTS, save_again
from tests.resilience.sharded.test_runs import SMALL

MUON = (*SMALL, "optimizer=muon", "optimizer.clip_norm=1", *LAYOUTS["shard"])


def test_faults_change_no_bit(folder, undisturbed):
    faults = [("corrupt", 3, 1), ("nonfinite", 7, 0), ("kill", 14, 1)]
    run = fit(folder, *MUON, inject(*faults))
    assert [kind for kind, _ in run.faults()] == [kind for kind, *_ in faults]
    assert_identical(folder, undisturbed(*MUON))


def test_one_worker_loads_every_tensor_exactly(tmp_path, undisturbed):
    save_again(undisturbed(*MUON), tmp_path / "alone", ALONE)
