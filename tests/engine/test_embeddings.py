"""Updates by row, against torch's SparseAdam and against a dense step that is masked."""

import copy
import math

import pytest
import torch
from torch import nn

from tests.engine.precision.running import Run, plan_of
from tests.ratings import ratings_run
from trainer.builder.autos import sink_size
from trainer.engine.lookups import RowGradient, add_up, add_up_in_fixed_shapes
from trainer.engine.order import batch_of
from trainer.engine.sink import BadStepError
from trainer.errors import InputError

TABLE = "embeddings.table.weight"
STEPS = 60
GROUPS = "optimizer.groups=[{match: '*.bias', lr: 0.003},{match: '*.table.*', lr: 0.05}]"


class Factors(nn.Module):
    """Looks one table up twice, and has no other parameter."""

    def __init__(self, direct: bool = False):
        super().__init__()
        self.vectors, self._direct = nn.Embedding(700, 3, padding_idx=1, sparse=True), direct
        self.vectors.weight.data[1] = 1  # or the other factor's gradient would be zero

    def forward(self, inputs):
        items, users = self.vectors(inputs[:, 0].long()), self.vectors(inputs[:, 1].int() + 160)
        penalty = self.vectors.weight.mean() if self._direct else 0
        return items.mul_(users).sum(1, keepdim=True) + penalty


def own_model(path):
    words = [word for word in ratings_run(path) if not word.startswith("model")]
    declared = "data.columns={user:embedding,item_id:embedding}"
    return *words, declared, f"model._target_={__name__}.Factors"


def backward(model, plan, step):
    rows = batch_of(plan.spec.seed, plan.timeline, step)
    batch = {name: torch.tensor(array) for name, array in plan.dataset.train.take(rows).items()}
    model.zero_grad()
    nn.functional.mse_loss(model(batch["inputs"])[:, 0], batch["target"].float()).backward()


def assert_close(found, expected, tolerance=2e-5):
    for name, tensor in expected.items():
        torch.testing.assert_close(found[name], tensor, atol=tolerance, rtol=1e-3, msg=name)


@pytest.mark.parametrize("own", [False, True])
def test_adam_is_torchs_sparse_adam(ratings, own):
    words = own_model(ratings) if own else (*ratings_run(ratings), "model.id_dropout=0")
    words += () if own else ("model.activation=tanh",)
    run = Run(*words, "optimizer=adam", "optimizer.lr=0.01", "optimizer.eps=1e-12")
    model = copy.deepcopy(run.plan.model)
    *dense, table = sorted(model.parameters(), key=len)
    optimizers = [torch.optim.SparseAdam([table], 0.01, eps=1e-12)]
    optimizers += [torch.optim.Adam(dense, 0.01, eps=1e-12)] if dense else []
    before = table.detach().clone()
    for step in range(1, STEPS + 1):
        backward(model, run.plan, step)
        for optimizer in optimizers:
            optimizer.step()
    assert 100 < (table != before).any(dim=1).sum() < len(table) - 100
    assert_close(run.to(STEPS).learner.current, model.state_dict())


@pytest.mark.parametrize(
    ("words", "kind", "options"),
    [
        ("optimizer=adamw micro_batch_size=4 ema.decay=0.9", torch.optim.AdamW, {}),
        ("optimizer=adam ema.decay=0.3 ema.warmup=false recompute=true", torch.optim.Adam, {}),
        ("optimizer=sgd optimizer.momentum=0.9 precision=fp32", torch.optim.SGD, {"momentum": 0.9}),
        (
            "optimizer=rmsprop parallel.reproducible=true micro_batch_size=2",
            torch.optim.RMSprop,
            {},
        ),
        ("optimizer=adagrad ema.decay=0.99", torch.optim.Adagrad, {}),
    ],
)
def test_a_step_is_a_dense_one_in_the_values_with_a_gradient(ratings, words, kind, options):
    settings = "optimizer.lr=0.01 optimizer.weight_decay=0.1 optimizer.clip_norm=0.5"
    run = Run(*ratings_run(ratings), "model.id_dropout=0", GROUPS, *f"{words} {settings}".split())
    model, ema = copy.deepcopy(run.plan.model), run.plan.spec.ema
    table = model.get_parameter(TABLE)
    model.embeddings.table.sparse = False
    rates = {n: 0.003 if "bias" in n else 0.05 if n == TABLE else 0.01 for n in model.state_dict()}
    groups = [{"params": [p], "lr": rates[name]} for name, p in model.named_parameters()]
    optimizer, average = kind(groups, weight_decay=0.1, **options), table.detach().clone()
    for step in range(1, STEPS + 1):
        backward(model, run.plan, step)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        untouched, before = (
            table.grad == 0,
            copy.deepcopy({0: table.data, **optimizer.state[table]}),
        )
        optimizer.step()
        for name, tensor in {0: table.data, **optimizer.state[table]}.items():
            if tensor.shape == table.shape:
                tensor.copy_(torch.where(untouched, before.get(name, 0), tensor))
        if ema.decay:
            average.lerp_(table.data, max(1 - ema.decay, 9 / (10 + step) * ema.warmup))
    learner = run.to(STEPS).learner
    assert_close(learner.current, model.state_dict(), 2e-4)
    assert_close(learner.delivered, {TABLE: average if ema.decay else table.data}, 2e-4)


def test_under_muon_a_table_gets_adamw(ratings):
    # Where the matrices stay as they are, nothing else differs.
    still = "optimizer.groups=[{match: fc1.weight, lr: 1e-30}]"
    common = still, "optimizer.lr=0.01", "optimizer.weight_decay=0.1", "optimizer.betas=[0.9,0.99]"
    muon, adamw = (
        Run(*ratings_run(ratings), f"optimizer={name}", *common).to(20).learner.current
        for name in ("muon", "adamw")
    )
    assert muon[TABLE].any()
    assert_close(muon, adamw)


def test_evaluating_changes_no_bit_of_the_average_or_the_best_weights(ratings):
    watched, alone = (Run(*ratings_run(ratings, 512), "ema.decay=0.6") for _ in range(2))
    for step in range(1, 130, 3):
        watched.to(step, sink_size=2).learner.keep_as_best()
    for run in (watched, alone):
        run.to(130).learner.keep_as_best()
        assert torch.equal(run.learner.best[TABLE], run.learner.delivered[TABLE])
    assert watched.bits() == alone.bits()


def test_an_overflow_or_a_bad_step_changes_no_row(ratings):
    run = Run(
        *ratings_run(ratings), "precision=fp16", "precision.init_loss_scale=1e7", "ema.decay=0.9"
    )
    start = run.bits("model/", "optimizer/", "guard/average")
    assert run.to(2).norms == [None, None]
    assert run.bits("model/", "optimizer/", "guard/average") == start
    assert run.to(30).learner.current[TABLE].any()
    before = run.bits()
    run.sink.operands.injected_factor.fill_(math.nan)
    with pytest.raises(BadStepError):
        run.to(31)
    assert run.bits() == before


def test_the_loss_scale_cancels(ratings):
    common = *ratings_run(ratings), "optimizer=sgd", "optimizer.lr=0.1"
    plain, scaled = Run(*common), Run(*common, "precision=fp16", "precision.loss_scale=64")
    torch.testing.assert_close(
        *(r.sink.gradients(1)[TABLE] for r in (plain, scaled)), atol=1e-3, rtol=0.05
    )
    assert plain.to(5).learner.current[TABLE].abs().max() > 0.005
    assert_close(scaled.to(5).learner.current, plain.learner.current, 5e-4)


def test_a_compiled_pass_differs_only_in_rounding(ratings):
    words = *ratings_run(ratings), "micro_batch_size=4", "optimizer=sgd", "optimizer.lr=0.1"
    compiled, eager = (Run(*words, compiled=each).to(20) for each in (True, False))
    assert_close(compiled.learner.current, eager.learner.current)


def test_a_third_party_optimizer_gets_the_table_whole(ratings):
    words = *ratings_run(ratings), "optimizer._target_=torch.optim.SGD", "optimizer.lr=0.1"
    builtin = Run(
        *ratings_run(ratings), "optimizer=sgd", "optimizer.lr=0.1", "optimizer.momentum=0"
    )
    assert_close(Run(*words).to(9).learner.current, builtin.to(9).learner.current)


def test_a_sparse_table_that_is_also_read_directly_is_refused(ratings):
    with pytest.raises(InputError, match=r"uses vectors\.weight without calling that layer"):
        plan_of(*own_model(ratings), "model.direct=true")


def test_the_size_of_a_table_does_not_shorten_the_sinks(ratings):
    assert sink_size(plan_of(*ratings_run(ratings, 4096), "sink.compile=false")) == 256


@pytest.mark.parametrize("seed", range(3))
def test_sums_of_fixed_shapes_are_the_same(seed):
    draw = torch.Generator().manual_seed(seed)
    gradient = RowGradient(
        torch.randint(9, (20,), generator=draw), torch.randn(20, 3, generator=draw)
    )
    for rows, values, squares in (add_up(gradient), add_up_in_fixed_shapes(gradient)):
        dense = gradient.dense(torch.empty(9, 3))
        assert torch.equal(torch.zeros(9, 3).index_copy_(0, rows, values), dense)
        torch.testing.assert_close(squares, dense.square().sum())
