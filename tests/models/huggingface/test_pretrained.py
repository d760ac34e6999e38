"""`model=huggingface`, on tiny models in folders."""

import json
import shutil
import threading
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.models.text.samples import REVIEWS, plan_of, trained
from trainer.export.program import trace
from trainer.models import build_model, design_model, load_pretrained
from trainer.schema.model import HuggingFaceSpec
from trainer.signature import INPUTS, ImageInputs, Signature

STORY = ("data.path=story.txt", "data.context=16")


@pytest.fixture(autouse=True)
def models(home, pretrained):
    shutil.copytree(pretrained, home, dirs_exist_ok=True)


def edit_config(folder, **entries):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def test_a_language_model_starts_as_transformers_own_and_stays_tied():
    plan = plan_of(*STORY, "model.name=gpt2")
    original = transformers.AutoModelForCausalLM.from_pretrained("gpt2")
    tokens = torch.tensor(plan.dataset.train.arrays[INPUTS][:2])
    assert (
        transformers.AutoTokenizer.from_pretrained("gpt2").decode(tokens[0]).startswith("the café")
    )
    torch.testing.assert_close(plan.model.eval()(tokens), original(tokens).logits[..., :258])

    weights = trained(*STORY, "model.name=gpt2", steps=2)[0].current
    assert weights.keys() == original.state_dict().keys()
    assert weights["lm_head.weight"].data_ptr() == weights["transformer.wte.weight"].data_ptr()
    assert not torch.equal(weights["lm_head.weight"], original.lm_head.weight)


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_a_classifier_gives_for_padded_texts_what_transformers_gives_for_each(name):
    plan = plan_of(*REVIEWS, f"model.name={name}", "data.context=32")
    original = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    new = ("classifier.", "score.", "bert.pooler.")
    heads = {n: t for n, t in plan.model.state_dict().items() if n.startswith(new)}
    original.load_state_dict(heads, strict=False)
    tokenizer, texts = (
        transformers.AutoTokenizer.from_pretrained(name),
        ["good tea", "we drink bad"],
    )
    expected = torch.cat(
        [original(**tokenizer(text, return_tensors="pt")).logits for text in texts]
    )
    inputs, _ = plan.dataset.preprocessing.features.encode_padded([*texts, ""])
    found = plan.model.eval()(torch.tensor(inputs))
    torch.testing.assert_close(found[:2], expected)
    assert found.isfinite().all()


@pytest.mark.parametrize("channels", [1, 3])
def test_images_reach_the_model_scaled_as_in_its_pretraining(channels):
    inputs = ImageInputs((channels, 16, 16), (0.2,) * channels, (0.7,) * channels)
    spec, signature = HuggingFaceSpec(name="resnet"), Signature(inputs, "classification", 5, 10)
    model = build_model(spec, signature, design_model(spec, signature), seed=0)
    load_pretrained(model, spec)
    pixels = torch.randint(256, (2, *inputs.shape), generator=torch.Generator().manual_seed(0))
    mean, deviation = torch.tensor([[0.4, 0.5, 0.6], [0.1, 0.2, 0.3]])[:, :, None, None]
    original = transformers.ResNetForImageClassification.from_pretrained("resnet")
    expected = original((pixels / 255 - mean) / deviation).logits
    torch.testing.assert_close(model.eval()(pixels.byte()), expected, atol=1e-4, rtol=1e-4)
    assert model.state_dict().keys() == original.state_dict().keys()


@pytest.mark.parametrize(
    ("words", "also_trained"),
    [
        ((*STORY, "model.name=gpt2"), set()),
        ((*REVIEWS, "model.name=bert"), {"classifier.weight", "classifier.bias"}),
    ],
)
def test_lora_starts_as_the_plain_model_and_trains_only_its_additions(words, also_trained):
    plain, adapted = plan_of(*words), plan_of(*words, "model.lora.rank=2")
    tokens = torch.tensor(plain.dataset.train.arrays[INPUTS][:2])
    torch.testing.assert_close(adapted.model.eval()(tokens), plain.model.eval()(tokens))
    before, after = (
        adapted.model.state_dict(),
        trained(*words, "model.lora.rank=2", steps=3)[0].current,
    )
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    assert {name for name in moved if ".lora_" not in name} == also_trained
    assert any(".lora_B." in name for name in moved)


@pytest.mark.parametrize(
    "words",
    [
        (*STORY, "model.name=gpt2", "model.lora.dropout=0.1"),
        (*REVIEWS, "model.name=bert", "data.context=8"),
    ],
)
def test_a_model_is_traced_for_training_and_for_export(words, graphs):
    words = (*words, "optimizer=sgd")
    traced, eager = (trained(*words, steps=3, compiled=flag)[0] for flag in (True, False))
    assert len(graphs) == 1
    torch.testing.assert_close(traced.weights, eager.weights)

    dataset = plan_of(*words).dataset
    tokens = torch.tensor(dataset.train.arrays[INPUTS][:3])
    exported = trace(eager.model, plan_of(*words).task).module()
    torch.testing.assert_close(exported(tokens), eager.model(tokens))


def test_weights_in_parts_and_in_half_precision_load_as_float32():
    original = transformers.AutoModelForCausalLM.from_pretrained("gpt2", dtype=torch.bfloat16)
    Path("gpt2/model.safetensors").unlink()
    original.save_pretrained("gpt2", max_shard_size="5KB")
    weight = plan_of(*STORY, "model.name=gpt2").model.lm_head.weight
    torch.testing.assert_close(weight, original.lm_head.weight.float(), atol=0, rtol=0)


def test_preparing_leaves_no_thread_for_a_fork_to_lose():
    before = set(threading.enumerate())
    plan_of(*REVIEWS, "model.name=bert", "model.lora.rank=2")
    assert set(threading.enumerate()) <= before


def test_a_pickle_is_not_read(command):
    torch.save(load_file("gpt2/model.safetensors"), "gpt2/pytorch_model.bin")
    Path("gpt2/model.safetensors").unlink()
    assert "has no model.safetensors" in command("mode=check", *STORY, "model.name=gpt2", status=2)


def test_a_model_with_code_of_its_own_is_refused(command):
    edit_config("gpt2", model_type="novel", auto_map={"AutoConfig": "novel.Config"})
    assert "code of its own" in command("mode=check", *STORY, "model.name=gpt2", status=2)


def test_the_blueprint_names_no_code_and_no_folder():
    edit_config("gpt2", auto_map={"AutoModel": "novel.Model"})
    config = plan_of(*STORY, "model.name=gpt2").dataset.preprocessing.blueprint["config"]
    assert config["n_embd"] == 16
    assert not {"auto_map", "_name_or_path"} & config.keys()


def test_weights_that_lack_part_of_the_body_are_refused(command):
    weights = load_file("gpt2/model.safetensors")
    del weights["transformer.ln_f.bias"]
    save_file(weights, "gpt2/model.safetensors")
    assert "transformer.ln_f.bias" in command("mode=check", *STORY, "model.name=gpt2", status=2)


def test_a_missing_extra_is_named(command, monkeypatch):
    monkeypatch.setattr("trainer.extras.find_spec", lambda package: None)
    assert "extra `huggingface`" in command("mode=check", *STORY, "model.name=gpt2", status=2)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ((*STORY, "model=huggingface"), "Name a folder"),
        ((*STORY, "model.name=./absent"), "model.name=./absent (command line) There is no folder"),
        ((*STORY, "model.name=bert"), "a bert model, which cannot continue a text"),
        ((*STORY, "model.name=gpt2", "data.context=33"), "at most 32 tokens"),
        ((*STORY, "model.name=gpt2", "data.tokenizer=characters"), "only its own tokens"),
        (
            (*STORY, "model.name=gpt2", "model.lora.targets=[c_atn]"),
            'Did you mean "c_attn"?',
        ),
        ((*REVIEWS, "model.name=bert", "data.tokenizer=gpt2"), "the model knows 13"),
        ((*REVIEWS, "model.name=bert", "data.context=2"), "would fill it"),
        ((*REVIEWS, "model.name=resnet", "data.tokenizer=bert"), "cannot classify texts"),
        (("data.path=reviews.csv", "data.label=mood", "model.name=bert"), "takes text or images"),
    ],
)
def test_a_model_that_does_not_suit_is_refused(command, words, expected):
    assert expected in command("mode=check", *words, status=2)
