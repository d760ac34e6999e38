"""Losses, answers and exports, beside those of transformers alone."""

from pathlib import Path

import pytest
import torch

from tests.generation.models import tuned
from tests.models.text.samples import plan_of
from tests.tasks.seq2seq import tiny
from trainer.engine.batch import load
from trainer.errors import InputError
from trainer.export.huggingface import write_folder
from trainer.generation.seq2seq import prompter_for
from trainer.generation.writer import Writer
from trainer.models import dense
from trainer.models.huggingface.seq2seq import PLAIN_HEADS
from trainer.runtime.calling import call
from trainer.schema.generate import GenerateSpec

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("home")
DATA = "data.path=fr.jsonl", "data.label=fr", tiny.PROMPT
PROMPTS = [f"to French: {row['en']}" for row in tiny.sentences(6, seed=1)]


def answers_of(plan, prompts=PROMPTS, **settings):
    prompter = prompter_for(plan.dataset.preprocessing)
    writer = Writer(prompter, "huggingface", plan.model, plan.task, torch.device("cpu"))
    spec = GenerateSpec(**{"tokens": 8} | settings)
    return [each.text for each in writer.answers(list(map(prompter.encode, prompts)), spec)]


@pytest.mark.parametrize("kind", [*PLAIN_HEADS, "marian", "flan"])
@torch.no_grad()
def test_the_loss_is_that_of_transformers(kind, monkeypatch):
    monkeypatch.setattr("trainer.models.token_head.SMALL_VOCABULARY", 0)
    if not Path(kind).exists():
        tiny.save(Path(kind), kind)
    plan = plan_of(*DATA, f"model.name=./{kind}")
    batch = load(plan.dataset.train, slice(0, None, 7), "cpu")
    sums, _ = plan.task.losses(call(plan.model.eval(), plan.task.feed(batch)), batch)
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(kind)
    starts = {"bart": [1, 3], "mbart": [1, 3], "pegasus": [1], "marian": [1]}.get(kind, [0])
    for found, prompt, answer in zip(sums, batch["inputs"], batch["target"], strict=True):
        prompt, answer = prompt[prompt >= 0].long(), answer[answer >= 0].long()
        read = torch.tensor([[*starts, *answer[:-1]]])
        logits = theirs(prompt[None], decoder_input_ids=read).logits[0, -len(answer) :, :-5]
        expected = torch.nn.functional.cross_entropy(logits, answer, reduction="sum")
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "form"), [("flan", "huggingface"), ("t5", "adapter"), ("bart", "adapter")]
)
def test_an_export_writes_the_runs_answers_in_any_batch(name, form):
    import peft

    lora = ["model.lora.rank=2"] * (name != "flan")
    plan = tuned(*DATA, f"model.name=./{name}", *lora)
    assert not any("lm_head.lora" in each for each in plan.model.state_dict())
    expected = answers_of(plan)
    assert len(set(expected)) > 1 and expected == answers_of(plan, batch_size=1)
    drawn = answers_of(plan, temperature=2)
    assert expected != drawn == answers_of(plan, PROMPTS[::-1], temperature=2, batch_size=2)[::-1]

    spec = plan.spec.updated({"export.format": form})
    notes = write_folder(Path("out"), spec, plan.dataset.preprocessing, plan.model.state_dict())
    assert "'to French: {en}'" in notes[0]
    loader = (
        peft.AutoPeftModelForSeq2SeqLM if form == "adapter" else transformers.AutoModelForSeq2SeqLM
    )
    model, tokenizer = (
        loader.from_pretrained("out"),
        transformers.AutoTokenizer.from_pretrained("out"),
    )
    settings = transformers.GenerationConfig.from_pretrained("out")
    settings.max_new_tokens = 8 + (name == "bart")
    given = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    written = model.generate(**given, generation_config=settings, forced_eos_token_id=None)
    assert tokenizer.batch_decode(written, skip_special_tokens=True) == expected


def test_a_long_prompt_loses_its_end_and_an_answer_ends_with_the_decoders_places():
    plan = tuned(*DATA, "model.name=./bart")
    assert answers_of(plan, ["ab" * 31 + "c" * 40]) == answers_of(plan, ["ab" * 31])
    assert max(map(len, answers_of(plan, PROMPTS[:2], tokens=99))) <= 63


def test_a_model_that_would_be_misread_is_refused():
    tiny.save(Path("m2m"), "m2m_100")
    with pytest.raises(InputError, match="both languages"):
        plan_of(*DATA, "model.name=./m2m")
    tiny.save(Path("untied"), separate_head=True, scale_decoder_outputs=True)
    with pytest.raises(InputError, match="its weights differ there"):
        plan_of(*DATA, "model.name=./untied")


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
def test_onednn_gives_the_values_and_gradients_of_a_dense_layer(monkeypatch):
    monkeypatch.setattr(dense, "is_amd_with_avx512", lambda: True)
    generator = torch.Generator().manual_seed(0)
    shapes = (3, 7, 256), (300, 256), (300,)
    given = [torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes]
    assert "Product" in type(dense.linear(*given[:2]).grad_fn).__name__
    found = []
    for linear in (dense.linear, torch.nn.functional.linear):
        outputs = linear(given[0][:, 1:], *given[1:])
        found.append((outputs, torch.autograd.grad(outputs.tanh().sum(), given)))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)
