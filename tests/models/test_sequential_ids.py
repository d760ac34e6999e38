"""The layers `embedding` and `batch_norm` of `sequential`: what they take, and what they refuse."""

import numpy as np
import pytest
import torch

from trainer.builder.plan import build_plan
from trainer.config.request import load_request
from trainer.errors import InputError
from trainer.models.id_embedding import IdEmbedding

EMBEDDING = "{type:embedding,vocabulary:9,width:2}"


@pytest.fixture
def plan_for(tmp_path):
    def plan_for(*words, dtype="int64", odd_one=8, layers=f"{EMBEDDING},batch_norm,flatten,linear"):
        ids = np.random.default_rng(0).integers(9, size=(40, 3)).astype(dtype)
        ids[17, 1] = odd_one
        np.savez(tmp_path / "ids.npz", x=ids, y=np.arange(40) % 2)
        data = f"data.path={tmp_path}/ids.npz", "data.normalize=false", "steps=1"
        request = load_request([*data, "model=sequential", f"model.layers=[{layers}]", *words])
        return build_plan(request.spec)

    return plan_for


@pytest.mark.parametrize("dtype", ["int64", "uint8", "float32"])
def test_ids_of_any_type_get_their_own_vectors(plan_for, dtype):
    plan = plan_for(dtype=dtype)
    ids = torch.tensor(plan.dataset.train.take(np.arange(30))["inputs"])
    assert ids.unique().tolist() == list(range(9))
    assert torch.equal(plan.model[0](ids), plan.model[0].weight[ids.long()])


@pytest.mark.parametrize(
    ("words", "options", "reason"),
    [
        ([], {"odd_one": 9}, "index 17 has the value 9, .* from 0 to 8"),
        ([], {"odd_one": -1}, "index 17 has the value -1,"),
        ([], {"odd_one": 1.5, "dtype": "float32"}, "index 17 has the value 1.5,"),
        (["data.normalize=true"], {}, "Set data.normalize=false"),
        ([], {"layers": f"relu,{EMBEDDING},flatten,linear"}, "Put it first"),
        (["micro_batch_size=1"], {}, "2 or more examples"),
    ],
)
def test_what_is_refused_before_training(plan_for, words, options, reason):
    with pytest.raises(InputError, match=reason):
        plan_for(*words, **options)


def test_a_later_bad_id_is_refused_or_in_a_graph_gives_nan():
    layer, ids = IdEmbedding(3, 2), torch.tensor([[2, 3]])
    with pytest.raises(InputError, match="has the value 3,"):
        layer(ids)
    vectors = torch.export.export(layer, (torch.zeros_like(ids),)).module()(ids)
    assert vectors.isnan().tolist() == [[[False, False], [True, True]]]
