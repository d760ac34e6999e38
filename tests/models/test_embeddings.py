"""Models with embedding columns: unknown ids, warm starts, predictions and exports."""

import csv

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from tests.engine.precision.running import Run, plan_of
from tests.launcher import fit, train
from tests.ratings import ratings_run, write_ratings
from tests.support import summary
from trainer.builder.first_weights import load_first_weights
from trainer.data import open_rows
from trainer.errors import InputError
from trainer.models.embeddings import Embeddings
from trainer.signature import Block, TableInputs


def test_each_column_has_its_own_rows_and_any_other_number_is_unknown():
    blocks = Block("embedding", 1, rows=3), Block("number", 2), Block("embedding", 1, rows=2)
    layer = Embeddings(TableInputs(blocks), width=1, dropout=0.5).eval()
    layer.table.weight.data = torch.arange(1.0, 6.0)[:, None]
    layer.unknown.data = torch.tensor([[10.0], [20.0]])
    inputs = torch.tensor([[2.0, 9, 9, 1], [0, 9, 9, 0], [3, 9, 9, -1]])
    assert layer(inputs)[..., 0].tolist() == [[13, 25], [10, 20], [10, 20]]
    assert set(layer.train()(inputs[:1].expand(99, 4))[:, 0, 0].tolist()) == {10, 13}


def test_a_member_of_a_bag_knows_no_id_of_its_own_fold_alone(ratings):
    run = Run(*ratings_run(ratings), "data.fold=all", "data.folds=2", "batch_size=64").to(48)
    arrays = run.plan.dataset.train.take(slice(None))
    for member, model in enumerate(run.learner.model.fold_members):
        users = torch.tensor(arrays["inputs"][:, 1]).long() + model.embeddings.offsets[1]
        seen = users[arrays["fold"] != member].unique()
        trained = model.embeddings.table.weight.any(dim=1)
        assert len(seen) < len(users.unique())
        assert not trained[users[~torch.isin(users, seen)]].any()
        assert trained[seen].float().mean() > 0.9


def test_only_models_that_embed_get_embedding_columns(ratings):
    words = f"data.path={ratings}", "data.label=rating"
    own = plan_of(*words, "model._target_=torch.nn.Linear").dataset.preprocessing.features
    assert [each.type for each in own.encoders] == ["number", "category", "number"]
    with pytest.raises(InputError, match="sequential takes no embedding column"):
        layers = "model=sequential", "model.layers=[{type:linear}]"
        plan_of(*words, *layers, "data.columns.user=embedding")


@pytest.fixture(scope="module")
def trained(ratings, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("trained") / "run"
    watched = "callbacks.flops={}", "callbacks.summary={}", "callbacks.landscape={}"
    fit(run_dir, *ratings_run(ratings), "epochs=6", "batch_size=32", "sink.compile=false", *watched)
    return run_dir


def predictions(folder, rows, *words):
    train("mode=predict", f"input={rows}", "output=answers.csv", *words, cwd=folder)
    with (path := folder / "answers.csv").open() as file:
        found = [float(row["prediction"]) for row in csv.DictReader(file)]
    path.unlink()
    return found


def test_ids_are_learnt_and_an_export_answers_as_the_run_does(trained, tmp_path):
    assert summary(trained)["metrics"]["valid/r2"] > 0.6
    rows = write_ratings(tmp_path / "new.csv", rows=50, users=900, seed=5)
    expected = predictions(tmp_path, rows, f"run_dir={trained}")
    train("mode=export", f"run_dir={trained}", "output=model.pt2", cwd=tmp_path)
    pytest.importorskip("onnxruntime")
    train("mode=export", f"run_dir={trained}", "output=model.onnx", cwd=tmp_path)
    np.testing.assert_allclose(
        predictions(tmp_path, rows, "weights=model.onnx"), expected, atol=1e-5
    )


def test_a_warm_start_refuses_weights_that_do_not_name_their_ids(trained, ratings, tmp_path):
    save_file(load_file(trained / "model.safetensors"), bare := tmp_path / "bare.safetensors")
    with pytest.raises(InputError, match="which id each row"):
        plan_of(*ratings_run(ratings), f"model.init_from={bare}")
    plan_of(*ratings_run(ratings), f"model.init_from={{path:'{bare}',align:false}}")


def test_a_warm_start_matches_rows_by_id(trained, tmp_path):
    later = write_ratings(tmp_path / "later.csv", users=800, items=200, seed=3)
    plan = plan_of(*ratings_run(later), f"model.init_from={trained}")
    assert "embeddings.table.weight" in load_first_weights(plan).aligned
    fitted, rows = plan.dataset.preprocessing, write_ratings(tmp_path / "new.csv", 80, 900, 220, 5)
    inputs = open_rows(plan.spec.data, rows, "input", fitted, []).take(slice(None))["inputs"]
    found = (
        plan.model.eval()(torch.tensor(inputs)).detach()[:, 0] * fitted.label.scale
        + fitted.label.mean
    )
    np.testing.assert_allclose(found, predictions(tmp_path, rows, f"run_dir={trained}"), atol=1e-5)
