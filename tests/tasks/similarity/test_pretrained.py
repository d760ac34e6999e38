"""Pretrained encoders give the vectors of sentence-transformers, before and after an export."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import trainer
from tests.launcher import train
from tests.models.text.samples import plan_of, trained
from tests.serving.conftest import serving
from tests.support import logged, shared, summary
from tests.tasks.making import QUICK, numbers, read_csv
from tests.tasks.similarity.pairs import positive_pairs, scored_pairs, texts, write_rows
from trainer.data import open_rows
from trainer.engine.batch import load
from trainer.engine.evaluate import evaluate
from trainer.errors import InputError
from trainer.export.huggingface import write_folder

__all__ = ["serving"]

# The last ones are longer than any training text, and than the models allow.
TEXTS = [*texts(4, seed=7), "GOOD Tea", "tea " * 17, "we drink " * 40]


def library(folder, **options):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu", **options)


def save_with_modules(base, folder, pooling, dense=(), **options):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    first = modules.Transformer(str(base), max_seq_length=24)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = [*(modules.Dense(*each) for each in dense), modules.Normalize()]
    steps = [first, modules.Pooling(16, pooling), *layers]
    model = SentenceTransformer(modules=steps, device="cpu", **options)
    model.save(str(folder), create_model_card=False)
    return folder


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def home(pretrained, tmp_path_factory):
    import tokenizers

    home = tmp_path_factory.mktemp("similarity")
    write_rows(home / "scored.csv", scored_pairs())
    write_rows(home / "positive.csv", positive_pairs())
    bert, modes = pretrained / "bert", ("weightedmean", "cls", "max", "mean_sqrt_len_tokens")
    shutil.copytree(bert, home / "plain")
    dense = (64, 12), (12, 8, False, None)
    prompts = {"query": "good ", "document": "bad bad "}
    save_with_modules(bert, home / "layered", modes, dense, prompts=prompts, truncate_dim=6)
    save_with_modules(bert, home / "default", "mean", prompts={"a": "we "}, default_prompt_name="a")
    # This one ends each text with its padding token, and has cased tokens.
    gpt = shutil.copytree(pretrained / "gpt2", home / "gpt2")
    backend = tokenizers.Tokenizer.from_file(str(gpt / "tokenizer.json"))
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "$A <|endoftext|>", special_tokens=[("<|endoftext|>", 0)]
    )
    backend.save(str(gpt / "tokenizer.json"))
    settings = {"pad_token": "<|endoftext|>", "tokenizer_class": "PreTrainedTokenizerFast"}
    edit(gpt / "tokenizer_config.json", **settings)
    save_with_modules(gpt, home / "last", "lasttoken")
    edit(home / "last" / "sentence_bert_config.json", do_lower_case=True)
    return home


@pytest.fixture(autouse=True)
def at_home(home, monkeypatch):
    monkeypatch.chdir(home)


def vectors_of(plan, column, tmp_path):
    path = write_rows(tmp_path / "texts.csv", [[column], *([text] for text in TEXTS)])
    source = open_rows(plan.spec.data, path, "input", plan.dataset.preprocessing, [])
    with torch.no_grad():
        return plan.task.answer(plan.model.eval(), load(source, slice(None), "cpu"))["vector"]


@pytest.mark.parametrize("name", ["plain", "layered", "default", "last"])
def test_a_model_keeps_its_own_steps_and_so_does_its_export(name, tmp_path):
    words = "data.path=positive.csv", "model=huggingface", f"model.name={name}"
    plan = plan_of(*words)
    spec = plan.spec.updated({"export.format": "huggingface"})
    write_folder(tmp_path / "out", spec, plan.dataset.preprocessing, plan.model.state_dict())
    ways = "encode_query", "encode_document"
    for model in (library(name), library(tmp_path / "out")):
        for column, way in zip(("anchor", "positive"), ways, strict=True):
            theirs = getattr(model, way if name == "layered" else "encode")(TEXTS)
            np.testing.assert_allclose(vectors_of(plan, column, tmp_path), theirs, atol=2e-6)


@pytest.mark.parametrize(
    ("file", "changes", "said"),
    [
        ("1_Pooling/config.json", {"include_prompt": False}, "leaves prompts out"),
        ("2_Dense/config.json", {"use_residual": True}, "residual"),
        ("2_Dense/config.json", {"activation_function": "own.Swish"}, "the activation own.Swish"),
        ("sentence_bert_config.json", {"query_length": 8}, "query_length=8"),
        ("config.json", {"num_hidden_layers": 2}, "do not fit its config"),
    ],
)
def test_steps_that_are_not_supported_are_refused(file, changes, said, tmp_path):
    edit(shutil.copytree("layered", tmp_path / "model") / file, **changes)
    with pytest.raises(InputError, match=said):
        plan_of("data.path=positive.csv", f"model.name={tmp_path / 'model'}")


@pytest.mark.parametrize("more", ["", "task.loss=mse", "recompute=true model.lora.rank=2"])
def test_micro_batches_change_only_the_rounding(more):
    words = "data.path=scored.csv", "model.name=layered", "optimizer=sgd", *more.split()
    (whole, losses), (cut, own) = (
        trained(*words, "optimizer.lr=0.05", f"micro_batch_size={size}", steps=3)
        for size in (32, 5)
    )
    torch.testing.assert_close(cut.weights, whole.weights)
    np.testing.assert_allclose(own, losses, rtol=1e-5)


def test_the_progress_of_an_evaluation_counts_pairs():
    plan, done = plan_of("data.path=scored.csv", "model.width=8"), []
    evaluate(
        plan.model.eval(), plan.task, plan.dataset.train, torch.device("cpu"), progress=done.append
    )
    assert sum(done) == len(plan.dataset.train)


def test_squared_error_can_be_compiled(graphs):
    words = "data.path=scored.csv", "task.loss=mse", "model.width=8", "data.context=8"
    (eager, _), (traced, _) = (trained(*words, steps=2, compiled=each) for each in (False, True))
    torch.testing.assert_close(traced.weights, eager.weights)
    assert len(graphs) == 1


@pytest.fixture(scope="module")
def run(home):
    words = "data.path=scored.csv", "model.name=default", "model.lora.rank=2", "optimizer.lr=0.01"
    train(*words, *QUICK, "epochs=2", "run_dir=run", cwd=home)
    return home / "run"


def test_a_run_scores_its_start_and_its_export_gives_its_vectors(run, command):
    assert [step for step, _ in logged(run, "valid/spearman")] == [0, 3, 6]
    assert summary(run)["objective"]["metric"] == "valid/spearman"
    command("mode=export", "run_dir=run", "output=exported", "export.format=huggingface")
    write_rows(Path("single.csv"), [["text"], *([text] for text in TEXTS)])
    pairs = zip(TEXTS, TEXTS[::-1], strict=True)
    write_rows(Path("pairs.csv"), [["sentence1", "sentence2"], *pairs])
    command("mode=predict", "run_dir=run", "input=single.csv", "output=single.npz")
    command("mode=predict", "run_dir=run", "input=pairs.csv", "output=scores.csv")
    theirs = library("exported").encode(TEXTS)
    assert not np.allclose(theirs, library("default").encode(TEXTS), atol=1e-4)
    np.testing.assert_allclose(np.load("single.npz")["vector"], theirs, atol=2e-6)
    scores = read_csv("scores.csv")
    np.testing.assert_allclose(numbers(scores["similarity"]), (theirs * theirs[::-1]).sum(1), 1e-5)
    np.testing.assert_allclose(numbers(scores["second_vector_3"]), theirs[::-1, 3], atol=2e-6)


def test_a_frames_row_is_one_pair(run):
    model, row = trainer.load(run), {"sentence1": TEXTS[0], "sentence2": TEXTS[1]}
    series = pytest.importorskip("pandas").Series(row)
    assert model.predict(series)["similarity"] == model.predict(row)["similarity"]


def test_python_and_the_server_give_the_same_vectors(run, serving):
    import jsonschema
    import openai

    rows = trainer.load(run).predict(TEXTS)
    vectors = np.array([[row[f"vector_{at}"] for at in range(16)] for row in rows])
    with serving(run) as server:
        described = server.ask("/openapi.json")[1]["paths"]["/predict"]["post"]
        for row in ({"text": TEXTS[0]}, {"sentence1": TEXTS[0], "sentence2": TEXTS[1]}):
            (answer,) = server.predict([row])
            parts = (described["requestBody"], row), (described["responses"]["200"], answer)
            for part, given in parts:
                jsonschema.validate(
                    {"rows": [given]}, part["content"]["application/json"]["schema"]
                )
        assert answer["similarity"] == pytest.approx(vectors[0] @ vectors[1], abs=1e-5)
        direct = openai.DefaultHttpxClient(trust_env=False)
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", http_client=direct) as client:
            found = client.embeddings.create(input=TEXTS, model="any")
        np.testing.assert_allclose([each.embedding for each in found.data], vectors, atol=2e-6)
        status, body = server.ask("/v1/embeddings", {"input": "tea"})
        assert (status, body["usage"]["prompt_tokens"]) == (
            200,
            len(["[CLS]", "we", "tea", "[SEP]"]),
        )
        assert server.ask("/v1/embeddings", {"input": "tea", "dimensions": 4})[0] == 400


@pytest.mark.slow
def test_minilm_improves_on_its_start(real_models, tmp_path):
    name = "model.name=sentence-transformers/all-MiniLM-L6-v2"
    path = f"data.path={shared('data/sts-images/train.csv')}"
    train(path, "model=huggingface", name, "epochs=1", "run_dir=run", cwd=tmp_path)
    first, *_, last = (value for _, value in logged(tmp_path / "run", "valid/spearman"))
    assert last > first > 0.8
