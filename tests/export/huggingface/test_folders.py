"""`export.format`: what transformers and peft make of a folder, against the run's own model."""

import json
import random
import warnings
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

from tests.docs.pages import blocks
from tests.generation.models import CHATS, STORY, tuned, writer_of
from tests.models.text.samples import REVIEWS, reviews
from tests.support import ROOT
from trainer.data import open_rows
from trainer.data.formats.conversations import Conversation
from trainer.errors import InputError
from trainer.export.huggingface import write_folder
from trainer.signature import INPUTS

LORA = ("model.lora.rank=2", "model.lora.alpha=3")
PAIRS = ("data.path=pairs.jsonl", "data.valid=0.25")
DECODER = ("model=decoder", "model.layers=1", "model.width=16", "model.heads=2")
TEXTS = ["good tea", "we drink [PAD] bad tea", "the tea is open " * 20]


def exported(plan, kind, **settings):
    keys = {f"export.{name}": value for name, value in (settings | {"format": kind}).items()}
    fitted, tensors = plan.dataset.preprocessing, plan.model.state_dict()
    return write_folder(Path("out"), plan.spec.updated(keys), fitted, tensors)


def loaded(kind, auto):
    """Load `out` as the manual says, and require every key to have its place."""
    if kind == "huggingface":
        model, report = auto.from_pretrained("out", output_loading_info=True)
        assert not any(report.values()), report
        return model
    page = ROOT / "docs" / "interchange.md"
    (source,) = (block for block in blocks(page, "python") if "def open_adapter" in block)
    exec(source, manual := {})
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        model = manual["open_adapter"]("out", auto)
    own = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    assert own.keys() == load_file("out/adapter_model.safetensors").keys()
    return model


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-5, check_dtype=False)


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("huggingface", (*CHATS, "model.name=llama", *LORA)),
        ("adapter", (*CHATS, "model.name=llama", *LORA)),
        ("huggingface", (*STORY, "model.name=gpt2", *LORA)),
        ("adapter", (*STORY, "model.name=gpt2", *LORA, "model.lora.targets=[attn.c_proj]")),
        ("huggingface", (*STORY, "model.name=gemma2")),
        ("huggingface", (*PAIRS, "model.name=llama", *LORA)),
        ("adapter", (*PAIRS, "model.name=llama", *LORA)),
        ("huggingface", (*CHATS, "model.name=mixtral")),
        ("huggingface", (*CHATS, *DECODER, "data.context=64")),
        ("huggingface", ("data.path=story.txt", *DECODER, "data.context=32")),
        ("huggingface", (*CHATS, *DECODER, "data.tokenizer=gpt2", "data.context=64")),
    ],
)
@torch.no_grad()
def test_a_language_model_gives_the_runs_logits_and_greedy_answers(kind, words):
    pairs = ({"prompt": f"{at}?", "chosen": "one", "rejected": "two"} for at in range(8))
    Path("pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    plan = tuned(*words)
    assert exported(plan, kind) == []
    model = loaded(kind, transformers.AutoModelForCausalLM)
    tokenizer, writer = transformers.AutoTokenizer.from_pretrained("out"), writer_of(plan)
    if is_chat := writer.prompter.applies_template("", "auto"):
        chats = [[{"role": "user", "content": text}] for text in ("so 1 a?", "b?")]
        prompts = [writer.prompter.encode(Conversation(chat)) for chat in chats]
        batch = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
    else:
        texts = ["the café is", "we"]
        prompts = list(map(writer.prompter.encode, texts))
        batch = tokenizer(texts, padding=True, return_tensors="pt")
    assert is_chat == (plan.spec.data.type == "chat" or "model.name=gemma2" in words)
    assert batch["input_ids"][0].tolist() == prompts[0].tokens

    expected = plan.model(batch["input_ids"][:1].int())
    found = model(input_ids=batch["input_ids"][:1]).logits
    assert_same(found if kind == "huggingface" else found[..., : expected.shape[-1]], expected)
    settings = transformers.GenerationConfig.from_pretrained("out")
    settings.max_new_tokens = 12
    added = model.generate(**batch, generation_config=settings)[:, batch["input_ids"].shape[1] :]
    answers = tokenizer.batch_decode(added, skip_special_tokens=True)
    assert answers == writer.greedy(prompts, [12, 12])
    assert all(answers)


def write_labels():
    draw = random.Random(0)
    rows = (
        f"{text},{mood},{1900 + 50 * draw.random():.2f},{mood};{draw.choice('xy')}\n"
        for text, mood in reviews()
    )
    Path("labels.csv").write_text("review,mood,year,tags\n" + "".join(rows))
    Path("new.csv").write_text("review\n" + "\n".join(TEXTS))
    return "data=text", "data.path=labels.csv", "data.text=review", "data.context=16"


def run_outputs(plan, path):
    rows = open_rows(plan.spec.data, Path(path), "input", plan.dataset.preprocessing, [])
    return plan.model(torch.tensor(rows.take(slice(None))[INPUTS]))


@pytest.mark.parametrize(
    ("kind", "words", "problem", "names"),
    [
        ("huggingface", ("model.name=bert", "data.label=mood"), "single_label", ["bad", "good"]),
        ("adapter", ("model.name=bert", "data.label=year", *LORA), "regression", ["year"]),
        ("adapter", ("model.name=gpt2", "data.label=year", *LORA), "regression", ["year"]),
        (
            "huggingface",
            ("model.name=llama", "data.label=tags", "task=multilabel", *LORA),
            "multi_label",
            ["bad", "good", "x", "y"],
        ),
    ],
)
@torch.no_grad()
def test_a_text_classifier_gives_the_runs_outputs_in_the_labels_terms(kind, words, problem, names):
    plan = tuned(*write_labels(), *words)
    assert exported(plan, kind) == []
    model = loaded(kind, transformers.AutoModelForSequenceClassification)
    assert model.config.problem_type.startswith(problem)
    assert list(model.config.id2label.values()) == names
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    batch = tokenizer(TEXTS, padding=True, truncation=True, return_tensors="pt")
    target = plan.task.data.target
    assert_same(model(**batch).logits, run_outputs(plan, "new.csv") * target.scale + target.mean)


@torch.no_grad()
def test_a_head_with_no_place_for_the_labels_mean_is_exported_only_standardized():
    plan = tuned(*write_labels(), "model.name=llama", "data.label=year")
    with pytest.raises(InputError, match=r"export\.standardized=true"):
        exported(plan, "huggingface")
    assert not Path("out").exists()
    exported(plan, "huggingface", standardized=True)
    model = loaded("huggingface", transformers.AutoModelForSequenceClassification)
    batch = transformers.AutoTokenizer.from_pretrained("out")(TEXTS[0], return_tensors="pt")
    assert_same(model(**batch).logits, run_outputs(plan, "new.csv")[:1])
    assert 1900 < model.config.label_mean < 1950


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("huggingface", ("model.name=vit", *LORA)),
        ("adapter", ("model.name=vit", *LORA)),
        ("adapter", ("model.name=resnet", *LORA, "model.lora.targets=[convolution]")),
        ("huggingface", ("model.name=resnet", *LORA, "model.lora.targets=[convolution]")),
    ],
)
@torch.no_grad()
def test_a_picture_classifier_resizes_and_scales_as_the_run_does(kind, words):
    draw, files = np.random.default_rng(0), [f"pictures/{at}.png" for at in range(20)]
    Path("pictures").mkdir()
    for at, file in enumerate(files):
        Image.fromarray(draw.integers(200, size=(20 + at % 3, 24, 3), dtype=np.uint8)).save(file)
    rows = (f"{file},{'abc'[at % 3]}\n" for at, file in enumerate(files))
    Path("pictures.csv").write_text("file,kind\n" + "".join(rows))
    plan = tuned("data=images", "data.path=pictures.csv", "data.label=kind", *words)
    assert exported(plan, kind) == []
    model = loaded(kind, transformers.AutoModelForImageClassification)
    processor = transformers.AutoImageProcessor.from_pretrained("out")
    batch = processor(list(map(Image.open, files)), return_tensors="pt")
    assert_same(model(**batch).logits, run_outputs(plan, "pictures.csv"))
    assert model.config.id2label == {0: "a", 1: "b", 2: "c"}


@pytest.mark.parametrize("change", ["gone", "trained"])
@torch.no_grad()
def test_an_adapter_brings_its_base_if_the_pretrained_model_is_not_that(change):
    plan = tuned(*STORY, "model.name=gpt2", *LORA)
    if change == "gone":
        Path("gpt2").unlink()
    else:
        plan.model.transformer.ln_f.bias += 1
    assert "out/base" in exported(plan, "adapter")[0]
    tokens = torch.tensor([[5, 9, 200]])
    found = peft.AutoPeftModelForCausalLM.from_pretrained("out")(input_ids=tokens).logits
    assert_same(found[..., :258], plan.model(tokens))


def test_16_bits_are_written_on_request():
    exported(tuned(*REVIEWS, "model.name=bert", "data.context=16"), "huggingface", dtype="bfloat16")
    assert {t.dtype for t in load_file("out/model.safetensors").values()} == {torch.bfloat16}
    assert transformers.AutoConfig.from_pretrained("out").dtype is torch.bfloat16
    assert transformers.AutoTokenizer.from_pretrained("out").cls_token == "[CLS]"
