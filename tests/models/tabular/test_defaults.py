"""A model's own defaults beside the user's keys."""

import pytest

from tests.support import DIGITS
from trainer.builder.deciders import planned_schedule
from trainer.config.request import load_request
from trainer.errors import InputError
from trainer.launch.preparation import prepare_run
from trainer.models.tabular import sizes
from trainer.rundir.paths import RunDir

TABLE = (f"data.path={DIGITS}", "data.label=label", "device=cpu")


@pytest.fixture(autouse=True)
def _few_trees(monkeypatch):
    monkeypatch.setattr(sizes, "_TREES", 1)


def prepared(home, *words):
    return prepare_run(load_request(words, home)).request


def test_a_written_recipe_keeps_what_was_typed_at_the_schemas_default(tmp_path):
    typed = prepared(tmp_path, *TABLE, "optimizer.lr=1e-3", "batch_size=32", "schedule=constant")
    typed.write_recipe(tmp_path / "recipes/mine.yaml")
    assert prepared(tmp_path, "+experiment=mine").spec == typed.spec


def rates(home, *words):
    """Halfway through the run and at its end, as shares of the peak."""
    preparation = prepare_run(load_request([*words, "run_dir=run"], home))
    plan, run = preparation.plan, RunDir(home / "run")
    run.path.mkdir(exist_ok=True)
    plan.dataset.preprocessing.save(run.preprocessing)
    preparation.request.save(run)
    schedule, last = planned_schedule(plan, plan.timeline), plan.timeline.last_step
    return schedule(last // 2), schedule(last)


@pytest.mark.parametrize(
    "commands",
    [
        ["epochs=300"],
        ["steps=20000"],
        ["steps=800 batch_size=2000"],
        ["epochs=300", "optimizer.lr=0.01"],
        ["epochs=2", "epochs=300"],
        ["", "steps=20000"],
    ],
    ids=" then ".join,
)
def test_a_long_run_keeps_a_rate_that_learns(tmp_path, commands):
    for command in commands:
        found = rates(tmp_path, *TABLE, *command.split())
    assert found == pytest.approx((1 / 4, 1 / 16), rel=0.1)


@pytest.mark.parametrize(
    "words", ["epochs=2", "epochs=30", "epochs=300 callbacks.early_stopping={}"]
)
def test_a_short_or_early_stopped_run_decays_as_one_with_no_length(tmp_path, words):
    schedule = prepared(tmp_path, *TABLE, *words.split()).spec.schedule
    assert schedule == prepared(tmp_path, *TABLE).spec.schedule


def test_a_chosen_decay_outlasts_a_new_length(tmp_path):
    rates(tmp_path, *TABLE, "steps=50", "schedule={type:exponential,every:100}")
    assert rates(tmp_path, "steps=1020")[1] == pytest.approx(2**-10, rel=0.01)


def test_micro_batches_leave_the_batch_as_it_is(tmp_path):
    whole = prepared(tmp_path, *TABLE).spec.batch_size
    assert prepared(tmp_path, *TABLE, "micro_batch_size=8").spec.batch_size == whole == 128


def test_sizes_are_saved_resolved_and_may_be_named_again(tmp_path):
    (tmp_path / "run").mkdir()
    prepared(tmp_path, *TABLE, "run_dir=run").save(RunDir(tmp_path / "run"))
    for again in ("model.width=64", "model.width=auto"):
        assert load_request(["run_dir=run", again], tmp_path).spec.model.width == 64


@pytest.mark.parametrize(
    ("words", "optimizer", "folds", "trees"),
    [
        ("", "muon", 5, True),
        ("optimizer=adamw data.valid=0.3", "adamw", None, False),
        ("model.freeze=['ensemble.layers.*'] task.label_smoothing=0.1", "adamw", 5, False),
    ],
)
def test_the_users_keys_decide_what_else_applies(tmp_path, words, optimizer, folds, trees):
    spec = prepared(tmp_path, *TABLE, *words.split()).spec
    assert (spec.optimizer.type, spec.data.folds) == (optimizer, folds)
    assert bool(spec.model.trees) == trees
    assert spec.optimizer.lr > 1e-3  # the model's rate, and not the schema's
    assert (spec.threads, spec.sink.compile) == (1, False)


def test_a_key_of_a_model_for_text_is_refused_by_name(tmp_path):
    with pytest.raises(InputError, match=r"model\.layers"):
        load_request([*TABLE, "model.layers=3"], tmp_path)


def test_a_declared_category_keeps_all_of_its_many_values(tmp_path):
    rows = "".join(f"{at % 150},{at % 7 + 0.5}\n" for at in range(450))
    (tmp_path / "t.csv").write_text(f"kind,y\n{rows}")
    words = "data.path=t.csv", "data.label=y", "data.columns.kind=category"
    dataset = prepare_run(load_request(words, tmp_path)).plan.dataset
    assert [block.rows for block in dataset.preprocessing.signature.inputs.blocks] == [151]
