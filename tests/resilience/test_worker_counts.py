"""What the number of workers changes: only rounding, and with `parallel.reproducible` nothing."""

import signal

import pytest

from tests import injection, support
from tests.injection import Run, assert_close, assert_identical, fit, inject

# 719 rows to validate are two chunks for three ranks; an epoch ends in a batch of 2.
UNEVEN = (
    *("data.valid=0.4", "batch_size=43", "optimizer=sgd", "optimizer.lr=0.05", "steps=150"),
    "model.activation=tanh",  # a ReLU that rounding flips would part two runs for good
)
REPRODUCIBLE = ("parallel.reproducible=true", "steps=60")
NO_SPARES = "fault_tolerance.spares=0"


def test_uneven_batches_and_validation_sets_weigh_as_on_one_worker(folder, undisturbed):
    fit(folder, *UNEVEN, "parallel.workers=3", "micro_batch_size=8")

    assert_close(folder, undisturbed(*UNEVEN))


def test_a_run_resumes_on_another_number_of_workers(folder, undisturbed):
    with Run(folder, *UNEVEN, "parallel.workers=3", leash=0) as run:
        run.reach(30)
        run.send_signal(signal.SIGTERM)
        run.until(lambda: run.events("stopped"))
        run.finish(128 + signal.SIGTERM)
    fit(folder, *UNEVEN, "parallel.workers=2")

    assert not support.summary(folder)["exact"]
    assert_close(folder, undisturbed(*UNEVEN))


def test_batch_statistics_are_equal_on_all_ranks(folder, undisturbed):
    command = ("model.norm=batch", "parallel.workers=3", "steps=50")
    # Checksums cover buffers, so a difference would be a fault; and rank 0 is replaced.
    run = fit(folder, *command, "fault_tolerance.verify_every=1", inject(("kill", 20, 0)))

    assert run.faults() == [("kill", 0)]
    result = injection.weight_arrays(folder)
    assert result["norm1.num_batches_tracked"] == 50
    assert result["norm1.running_mean"].any()
    assert_identical(folder, undisturbed(*command))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
class TestReproducible:
    @pytest.fixture
    def command(self, compiled):
        # Each number of passes on a rank is a graph of its own: 3, 2, 1 and 1 of them.
        micro = f"micro_batch_size={11 if compiled else 6}"
        return (*REPRODUCIBLE, NO_SPARES, micro, f"sink.compile={compiled}")

    @pytest.mark.parametrize("workers", [2, 3, 4])
    def test_the_bits_are_those_of_one_worker(self, folder, undisturbed, command, workers):
        run = fit(folder, *command, f"parallel.workers={workers}")

        assert not run.events("compile_failed")
        assert_identical(folder, undisturbed(*command))

    def test_the_number_may_change_midway(self, folder, undisturbed, command):
        losses = inject(("kill", 10, 0), ("kill", 20, 2), ("kill", 30, 1), ("exception", 40, 0))
        shrinking = ("parallel.workers=4", "fault_tolerance.replace_workers=false", losses)
        run = fit(folder, *command, *shrinking, status=1)
        assert [row["workers"] for row in run.events("resized")] == [3, 2, 1]

        run = fit(folder, *command, "parallel.workers=3")
        assert [row["step"] for row in run.events("resumed")] == [39]
        assert_identical(folder, undisturbed(*command))
