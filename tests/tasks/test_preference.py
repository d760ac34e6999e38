"""Fine-tunes on conversations and then on pairs, checked against the arithmetic written out."""

import math
import shutil
from signal import SIGKILL

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

from tests.launcher import fit, interrupt
from tests.models.text import samples, tiny
from tests.support import logged, summary, weights
from trainer.builder.trained import open_trained
from trainer.config.request import load_request
from trainer.engine.evaluate import evaluate
from trainer.errors import InputError

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUICK = "device=cpu", "sink.compile=false", "optimizer.lr=0.01", "batch_size=3"
PAIRS = "data.path=pairs.jsonl", "data.valid=0", "steps=1"
ON_PAIRS = "data.path=pairs.jsonl", "model=huggingface", "steps=100", "eval_every=50", *QUICK


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny model, and its fine-tunes `lora` and `full`."""
    folder = tmp_path_factory.mktemp("preference")
    tiny.save_llama(folder / "llama", dtype=torch.float16, num_hidden_layers=1)
    tiny.write_lines(folder / "chats.jsonl", tiny.conversations())
    tiny.write_lines(folder / "pairs.jsonl", tiny.pairs(12))
    words = "data.path=chats.jsonl", "model=huggingface", f"model.name={folder / 'llama'}", *QUICK
    fit(folder / "lora", *words, "steps=6", "model.lora.rank=2", "data.system=Be kind.")
    fit(folder / "full", *words, "steps=6", "data.system=Be kind.")
    return folder


@pytest.fixture
def home(folder, monkeypatch):
    monkeypatch.chdir(folder)
    return folder


def scores(plan):
    return evaluate(plan.model.eval(), plan.task, plan.dataset.train, torch.device("cpu"))


def answer_log_prob(model, tokenizer, messages):
    """Of the last message, by `model` from tokens to logits."""
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
    tokens = torch.tensor(tokenizer.apply_chat_template(messages)["input_ids"])
    with torch.no_grad():
        logits = model(tokens[None, :-1])[0, len(prompt) - 1 :]
    return -functional.cross_entropy(logits, tokens[len(prompt) :], reduction="sum")


STARTS = {
    "its adapters train on": ("lora",),
    "new adapters": ("lora", "model.lora.rank=3", "data.pack=false"),
    "another scale": ("lora", "model.lora.alpha=5"),
    "no adapters": ("lora", "model.lora=null"),
    "a full fine-tune": ("full",),
    "adapters on a full fine-tune": ("full", "model.lora.rank=2"),
}


@pytest.mark.parametrize("name", STARTS)
def test_the_reference_is_the_run_that_it_starts_from(home, name):
    source, *words = STARTS[name]
    plan = samples.plan_of(*PAIRS, f"model.init_from={source}", "task.beta=0.3", *words)
    reference = open_trained(load_request(["mode=eval", f"run_dir={source}"]).spec).model
    assert scores(plan)["loss"] == pytest.approx(math.log(2))
    trained = [each for each in plan.model.parameters() if each.requires_grad]
    copies = plan.model.dpo_reference.values()
    assert sum(each.numel() for each in copies) == sum(each.numel() for each in trained)

    generator, tokenizer = torch.Generator().manual_seed(0), tiny.tokenizer()
    for parameter in trained:
        parameter.data += 0.02 * torch.randn(parameter.shape, generator=generator)

    def reward(row, side):
        messages = [
            {"role": "system", "content": "Be kind."},
            *tiny.turns(row["prompt"], row[side]),
        ]
        now, then = (answer_log_prob(m, tokenizer, messages) for m in (plan.model, reference))
        return 0.3 * (now - then)

    margins = torch.stack([reward(r, "chosen") - reward(r, "rejected") for r in tiny.pairs(12)])
    expected = {
        "loss": -functional.logsigmoid(margins).mean(),
        "reward_margin": margins.mean(),
        "preference_accuracy": (margins > 0).float().mean(),
    }
    found = scores(plan)
    assert margins.abs().mean() > 0.05
    assert {n: found[n] for n in expected} == pytest.approx(
        {n: float(v) for n, v in expected.items()}, abs=1e-4
    )


def test_a_killed_run_resumes_without_its_source_and_exports_no_reference(home, command):
    fit(home / "whole", *ON_PAIRS, "model.init_from=lora", "log_every=1")
    shutil.copytree(home / "lora", home / "gone")
    assert interrupt(home / "parts", *ON_PAIRS, "model.init_from=gone", at=22, by=SIGKILL) < 100
    shutil.rmtree(home / "gone")
    fit(home / "parts", "sink.size=7")
    assert weights(home / "parts") == weights(home / "whole")
    assert logged(home / "parts") == logged(home / "whole")
    assert summary(home / "whole")["metrics"]["valid/preference_accuracy"] == 1

    command("mode=export", "run_dir=whole", "output=whole.safetensors")
    exported, source = load_file("whole.safetensors"), load_file("lora/model.safetensors")
    assert {n: t.dtype for n, t in exported.items()} == {n: t.dtype for n, t in source.items()}
    again = samples.plan_of(*PAIRS, "model.init_from=whole")
    assert scores(again)["reward_margin"] == 0


def test_a_pretrained_models_dropout_is_off_and_its_adapters_merge(home, tmp_path):
    """GPT-2 has dropout, transposed layers and no template."""
    samples.save_pretrained(tmp_path)
    rows = [{"prompt": str(at), "chosen": "a", "rejected": "bb"} for at in range(6)]
    words = f"data.path={tiny.write_lines(tmp_path / 'short.jsonl', rows)}", "data.valid=0"
    first = *words, f"model.name={tmp_path / 'gpt2'}", "model.lora.rank=2", *QUICK
    _, ((total, count, *_),) = samples.trained(*first, steps=1)
    assert total / count == pytest.approx(math.log(2), abs=1e-5)
    fit(tmp_path / "run", *first, "steps=3")
    merged = samples.plan_of(
        *words, f"model.init_from={tmp_path / 'run'}", "model.lora=null", "steps=1"
    )
    source = open_trained(
        load_request(["mode=predict", "prompt=a", f"run_dir={tmp_path / 'run'}"]).spec
    )
    tokens = torch.arange(20)[None]
    torch.testing.assert_close(merged.model.eval()(tokens), source.model(tokens))
    assert not hasattr(source.model, "dpo_reference")


@pytest.mark.parametrize("model", ["gpt", "decoder"])
def test_a_model_that_was_pretrained_on_text_learns_to_chat(home, tmp_path, model):
    samples.write_files(tmp_path)
    sizes = f"model={model}", "model.layers=1", "model.width=16", "model.heads=2"
    fit(tmp_path / "run", "data.path=story.txt", "data.context=96", *sizes, "steps=2", *QUICK)
    source = open_trained(load_request(["mode=eval", f"run_dir={tmp_path / 'run'}"]).spec)
    plan = samples.plan_of("data.path=chats.jsonl", f"model.init_from={tmp_path / 'run'}")
    known = source.preprocessing.features.tokenizer.size
    tokens = torch.arange(2, known)[None]
    assert plan.dataset.preprocessing.features.tokenizer.size > known
    torch.testing.assert_close(plan.model.eval()(tokens)[..., :known], source.model(tokens))


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("task.loss=focal", "no use for preferences"),
        ("task.metrics=[preference_acuracy]", "Did you mean"),
        ("parallel.shard=2 parallel.workers=2", "cannot be divided"),
        ("task=regression", "needs a label"),
    ],
)
def test_what_does_not_suit_pairs_is_refused(home, words, reason):
    with pytest.raises(InputError, match=reason):
        samples.plan_of(*PAIRS, *words.split())


def test_a_table_with_such_columns_and_a_label_is_still_a_table(home):
    assert load_request(["data.path=pairs.jsonl", "data.label=rejected"]).spec.data.type == "table"


@pytest.mark.slow
def test_a_real_models_packed_loss_is_that_of_transformers(tmp_path, real_models):
    import transformers

    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(REAL, dtype=torch.float32)
    except OSError:
        pytest.skip(f"{REAL} cannot be downloaded")
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL)
    chats = [tiny.turns("Name a fruit.", "A fig.", "Why?", "It is sweet."), tiny.turns("2+2?", "4")]
    path = tiny.write_lines(tmp_path / "chats.jsonl", [{"messages": each} for each in chats])
    words = f"data.path={path}", "data.valid=0", "data.context=128", "steps=1"
    plan = samples.plan_of(*words, f"model.name={REAL}", "model.lora.rank=4")
    answers = [each[:end] for each in chats for end in range(2, len(each) + 1, 2)]
    total = sum(answer_log_prob(lambda t: model(t).logits, tokenizer, each) for each in answers)
    count = sum(len(tokenizer(f"{each[-1]['content']}<|im_end|>\n").input_ids) for each in answers)
    assert len(plan.dataset.train) == 1
    assert scores(plan)["loss"] == pytest.approx(-float(total) / count, abs=1e-4)
