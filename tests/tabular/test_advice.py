"""A model's own defaults beside the user's keys."""

import pytest

from tests.support import DIGITS
from trainer.errors import InputError
from trainer.launch.preparation import prepare_run
from trainer.launch.request import load_request
from trainer.rundir.paths import RunDir

TABLE = (f"data.path={DIGITS}", "data.label=label", "device=cpu")


def prepared(home, *words):
    return prepare_run(load_request(words, home)).request


def test_a_written_recipe_keeps_what_was_typed_at_the_schemas_default(tmp_path):
    typed = prepared(tmp_path, *TABLE, "optimizer.lr=1e-3", "batch_size=32", "schedule=constant")
    typed.write_recipe(tmp_path / "recipes/mine.yaml")
    assert prepared(tmp_path, "+experiment=mine").spec == typed.spec


def test_micro_batches_leave_the_batch_as_it_is(tmp_path):
    whole = prepared(tmp_path, *TABLE).spec.batch_size
    assert prepared(tmp_path, *TABLE, "micro_batch_size=8").spec.batch_size == whole == 64


def test_sizes_are_saved_resolved_and_may_be_named_again(tmp_path):
    (tmp_path / "run").mkdir()
    prepared(tmp_path, *TABLE, "run_dir=run").save(RunDir(tmp_path / "run"))
    for again in ("model.width=128", "model.width=auto"):
        assert load_request(["run_dir=run", again], tmp_path).spec.model.width == 128


def test_a_key_of_a_model_for_text_is_refused_by_name(tmp_path):
    with pytest.raises(InputError, match=r"model\.layers"):
        load_request([*TABLE, "model.layers=3"], tmp_path)
