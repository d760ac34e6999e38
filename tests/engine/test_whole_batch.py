"""A task that compares examples gets the loss and gradient of its whole batch."""

import math

import pytest
import torch

from tests.distributed.threads import together
from tests.engine.precision.running import Run, plan_of
from tests.ratings import ratings_run
from tests.tasks.making import table_words, write_table
from trainer.builder.assembly import ReplicatedAssembly
from trainer.engine.batch import MicroBatch
from trainer.engine.order import PADDING, Division
from trainer.engine.piecewise import PIECE
from trainer.engine.sink import BadStepError
from trainer.engine.whole_batch import WholeBatch, by_example
from trainer.errors import InputError
from trainer.process.heartbeat import Heartbeat
from trainer.runtime.noise import PositionalNoise
from trainer.tasks.losses import LossShapeError

PARTS = "tests.engine.parts"
TASK = f"task._target_={PARTS}.Neighbours"
# Of 120 rows, the third batch has 20 and so is mostly padding.
WORDS = (*table_words("visits"), TASK, f"model._target_={PARTS}.Jittery", "batch_size=50")
SGD = "optimizer=sgd", "optimizer.lr=0.1"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    write_table(tmp_path / "train.csv")
    write_table(tmp_path / "valid.csv", rows=45, seed=1)
    monkeypatch.chdir(tmp_path)


def plain_gradient(run, step):
    """By one backward pass through all the forward passes."""
    division, model = Division(50, run.sink.division.micro), run.learner.model
    outputs, targets = [], []
    for fields, keys in run.sink._load_passes(step, division, 0):
        with torch.random.fork_rng(), PositionalNoise(keys):
            torch.manual_seed(int(keys[0]))
            outputs.append(model(fields["inputs"])[keys != PADDING])
        targets.append(fields["target"][keys != PADDING])
    loss = run.plan.task.losses(torch.cat(outputs), {"target": torch.cat(targets)})["loss"].mean()
    names, parameters = zip(*model.named_parameters(), strict=True)
    return loss.item(), dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))


@pytest.mark.parametrize("piece", [PIECE, 16], ids=["small", "large"])
@pytest.mark.parametrize(("micro", "calls"), [(50, 1), (7, 16)])
def test_the_gradient_is_that_of_one_backward_pass(micro, calls, piece, monkeypatch):
    monkeypatch.setattr("trainer.engine.piecewise.PIECE", piece)
    run = Run(*WORDS, *SGD, "model.jitter=0.5", f"micro_batch_size={micro}").to(2)
    loss, expected = plain_gradient(run, 3)
    torch.testing.assert_close(run.sink.gradients(3), expected)

    model, called = run.learner.model, []
    before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    with model.register_forward_hook(lambda *_: called.append(1)):
        total, count, _ = run.to(3).losses[-1]
    moved = {name: (before[name] - now.detach()) / 0.1 for name, now in model.named_parameters()}
    torch.testing.assert_close(moved, expected)
    assert (total / count, count, len(called)) == (pytest.approx(loss), 20, calls)


def test_a_fixed_order_gives_the_same_bits_on_any_number_of_ranks():
    words = *WORDS, "micro_batch_size=20", "parallel.reproducible=true"

    def train(ranks):
        plans = [plan_of(*words) for _ in range(ranks)]

        def act(group):
            plan = plans[group.rank]
            assembly = ReplicatedAssembly(plan, torch.device("cpu"), Heartbeat())
            sink = assembly.sink(ranks)
            sink.follow(group, plan.timeline, lambda step: 1.0)
            result = sink.run(range(1, 5), 0, lambda: False)
            assert result.error is None
            return assembly.learner.weights.tolist(), result.losses

        return together(ranks, act)

    assert train(3) == train(1) * 3


def test_embedding_tables_and_mixed_precision(ratings):
    words = *ratings_run(ratings), TASK, *SGD
    whole, cut = (Run(*words, *more).to(3) for more in ([], ["micro_batch_size=4"]))
    torch.testing.assert_close(dict(cut.learner.state.tensors), dict(whole.learner.state.tensors))
    half = Run(*words, "micro_batch_size=4", "precision=fp16", "precision.init_loss_scale=64").to(3)
    assert half.norms == pytest.approx(whole.norms, rel=0.02)


def test_a_bad_step_changes_nothing():
    run = Run(*WORDS, "micro_batch_size=20").to(1)
    run.sink.operands.injected_factor.fill_(math.inf)
    before = run.bits()
    with pytest.raises(BadStepError):
        run.to(2)
    assert run.bits() == before


def test_only_the_rank_with_a_bad_output_has_a_bad_loss():
    task = plan_of(*WORDS).task

    def act(group):
        outputs = torch.arange(4.0).view(2, 2) * (math.nan if group.rank == 1 else 1)
        whole_batch = WholeBatch(task)
        whole_batch.begin(group, [])
        batch = MicroBatch({"target": torch.ones(2)}, torch.arange(2))
        return math.isfinite(whole_batch.sum_losses(outputs, batch).loss)

    assert together(3, act) == [True, False, True]


def test_what_cannot_have_the_whole_batch_is_refused():
    words = "sink.compile=true", "parallel.shard=2", "parallel.workers=2"
    with pytest.raises(InputError) as caught:
        plan_of(*WORDS, *words)
    assert {problem.subject for problem in caught.value.problems} == {"sink.compile", "parallel"}
    with pytest.raises(LossShapeError, match=r"one has shape \[\]"):
        by_example({"vectors": torch.ones(6, 4), "temperature": torch.ones(())}, 3)
