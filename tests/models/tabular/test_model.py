import random
from dataclasses import replace

import pytest
import torch

from trainer.config.request import load_request
from trainer.errors import InputError
from trainer.models import advise, build_model, design_model
from trainer.runtime.noise import PositionalNoise
from trainer.schema.model.tabular import TabularSpec
from trainer.signature import (
    MEMBERS,
    ArrayInputs,
    Block,
    ImageInputs,
    Signature,
    TableInputs,
    TokenInputs,
)

NUMBER, FLAG = Block("number", 1), Block("flag", 1)
MIXED = TableInputs((NUMBER, FLAG, Block("category", 3), Block("words", 6), NUMBER))


def tabular(inputs=MIXED, task="classification", outputs=3, examples=500, folds=0, **options):
    spec = TabularSpec(**options)
    signature = Signature(inputs, task, outputs, examples, folds=folds)
    model = build_model(spec, signature, design_model(spec, signature), seed=0)
    with torch.no_grad():  # as after training: some start at zero
        for parameter in trained(model):
            parameter += 0.1 * noise(*parameter.shape)
    return model


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("task", "link"),
    [
        ("classification", lambda logits: logits.softmax(-1)),
        ("multilabel", torch.sigmoid),
        ("regression", lambda values: values),
    ],
)
def test_a_prediction_is_the_mean_of_members_that_differ(task, link):
    model, inputs = tabular(task=task, members=5, dropout=0, word_dropout=0), noise(7, 12)
    members = link(model(inputs)[MEMBERS])
    assert members.shape == (7, 5, 3)
    assert members.std(dim=1).median() > 0.01
    torch.testing.assert_close(link(model.eval()(inputs)), members.mean(dim=1))


@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_members_that_are_sure_give_finite_logits(task):
    model = tabular(task=task).eval()
    model.ensemble.biases.data += torch.tensor([1e4, -1e4, 0])
    assert model(noise(4, 12)).isfinite().all()


@pytest.mark.parametrize("seed", range(20))
def test_every_input_and_every_parameter_of_any_table_counts(seed):
    rng = random.Random(seed)
    kinds = rng.choices(["number", "flag", "category", "words"], k=rng.randint(1, 6))
    table = TableInputs(tuple(Block(kind, rng.randint(1, 4)) for kind in kinds))
    model = tabular(table, examples=10 ** rng.randint(0, 7), frequencies=rng.choice(["auto", 0]))
    inputs = noise(16, *table.shape).requires_grad_()
    with PositionalNoise(torch.arange(16)):
        model(inputs)[MEMBERS].square().sum().backward()
    assert inputs.grad.abs().sum(dim=0).all()
    assert all(parameter.grad.any() for parameter in trained(model))


def test_a_row_gets_the_same_dropout_in_any_batch():
    model, inputs, keys = tabular(dropout=0.5), noise(8, 12), torch.arange(8)
    with PositionalNoise(keys):
        whole = model(inputs)[MEMBERS]
    with PositionalNoise(keys[5:]):
        torch.testing.assert_close(model(inputs[5:])[MEMBERS], whole[5:])
    with PositionalNoise(keys + 8):
        assert not torch.allclose(model(inputs)[MEMBERS], whole)


def test_a_wild_number_acts_as_a_large_one():
    model, inputs = tabular().eval(), noise(1, 12).repeat(3, 1)
    inputs[:, 0] = torch.tensor([1e3, 1e12, 3e38])
    outputs = model(inputs)
    torch.testing.assert_close(outputs, outputs[:1].expand(3, -1), atol=1e-3, rtol=0)


def test_stated_sizes_win():
    model = tabular(members=3, width=10, depth=4, frequencies=2, dropout=0.0)
    assert model.ensemble.heads.shape == (1, 3, 10, 3)
    assert len(model.ensemble.layers) == 4
    assert model.columns.numbers.mixtures.shape[-1] == 4
    assert model.ensemble.dropout.p == 0


def test_a_long_table_is_evaluated_within_its_epochs():
    advice = advise(TabularSpec(), Signature(MIXED, "regression", 1, 5_000_000))
    assert advice.open_ended["eval_every"] * advice.config["batch_size"] < 5_000_000 / 2


def test_a_fold_alone_is_that_fold_of_the_bag():
    table = TableInputs((*MIXED.blocks, Block("embedding", 1, rows=9)))
    model, inputs = tabular(table, folds=3).eval(), noise(7, 13)
    inputs[:, -1] = torch.arange(7)
    together = model(inputs)
    assert together.std(dim=1).median() > 0.01
    for fold in range(3):
        torch.testing.assert_close(model(inputs, fold_member=fold), together[:, fold])


@pytest.mark.parametrize(("then", "now"), [(3, 0), (0, 3)])
def test_a_warm_start_may_have_other_folds(then, now):
    table = TableInputs((*MIXED.blocks, Block("embedding", 1, rows=9)))
    sizes = {"members": 1, "width": 8, "dropout": 0, "word_dropout": 0}
    source, model = (tabular(table, folds=folds, **sizes).eval() for folds in (then, now))
    missing, unexpected = model.load_state_dict(model.taken_over(source.state_dict()), strict=False)
    assert not unexpected and all(name.startswith("fitted.") for name in missing)
    inputs = noise(7, 13).abs()
    first, last = (
        each.ensemble(each.columns(inputs, fold), fold)
        for each, fold in ((source, slice(0, 1)), (model, slice(-1, None)))
    )
    torch.testing.assert_close(last, first)


@pytest.mark.parametrize("changes", [{"folds": 0}, {"usual_loss": False}, {"task": "multi"}])
def test_trees_are_refused_where_nothing_could_weigh_them(changes):
    signature = Signature(MIXED, "regression", 1, 500, folds=5)
    assert design_model(TabularSpec(), signature)["trees"]
    spec, signature = TabularSpec(trees=10), replace(signature, **changes)
    assert not design_model(TabularSpec(), signature)["trees"]
    with pytest.raises(InputError, match=r"model\.trees"):
        build_model(spec, signature, design_model(spec, signature), seed=0)


def test_rows_of_an_array_are_numbers():
    assert tabular(ArrayInputs((5,))).eval()(noise(2, 5)).shape == (2, 3)


@pytest.mark.parametrize(
    "inputs", [ArrayInputs((4, 4)), ImageInputs((1, 8, 8), (0.5,), (0.2,)), TokenInputs(8, 50, 0)]
)
def test_what_is_no_table_is_refused(inputs):
    with pytest.raises(InputError, match="tabular needs a table"):
        tabular(inputs)


@pytest.mark.parametrize(
    ("words", "expected"),
    [([], "tabular"), (["model.dropout=0.1"], "tabular"), (["model.hidden=[8]"], "mlp")],
)
def test_it_is_the_default_for_tables(tmp_path, words, expected):
    request = load_request(["data.path=a.csv", "data.label=y", *words], tmp_path)
    assert request.spec.model.type == expected


@pytest.mark.parametrize("recipe", ["adult", "regression"])
def test_a_recipe_needs_only_its_path(tmp_path, recipe):
    with pytest.raises(InputError, match=r"data\.path"):
        load_request([f"+experiment={recipe}"], tmp_path)
    request = load_request([f"+experiment={recipe}", "data.path=a.csv"], tmp_path)
    assert request.spec.model.type == "tabular"
