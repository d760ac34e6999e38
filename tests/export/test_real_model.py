"""A short LoRA run of a real chat model, as transformers and peft load its exports."""

import json

import pytest
import torch

from tests.launcher import fit
from trainer.cli import main
from trainer.config.request import load_request
from trainer.data.formats.conversations import Conversation
from trainer.inference.opening import open_run

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is 12 plus 30?", "Name the capital of France, and say what it is known for."]
TOKENS = 16


@pytest.mark.slow
@torch.no_grad()
def test_both_exports_give_the_runs_logits_and_greedy_answers(tmp_path, real_models):
    import peft
    import transformers

    try:
        transformers.AutoModelForCausalLM.from_pretrained(REAL)
    except OSError:
        pytest.skip(f"{REAL} cannot be downloaded")
    rows = [{"prompt": f"What is {n} plus 7?", "completion": f"Aye, {n + 7}."} for n in range(8)]
    (tmp_path / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = "data.path=sums.jsonl", "data.valid=0", "data.context=64", "batch_size=2"
    rate = "steps=4", "optimizer.lr=2e-3", "schedule.warmup=0", "device=cpu"
    fit(run_dir := tmp_path / "run", *data, *rate, f"model.name={REAL}", "model.lora.rank=8")

    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    with open_run(load_request(["mode=predict", f"run_dir={run_dir}", "prompt=Hi"])) as run:
        prompts = [run.writer.prompter.encode(Conversation(chat)) for chat in chats]
        tokens = torch.tensor([prompts[1].tokens])
        logits, answers = run.forward(tokens.int()), run.writer.greedy(prompts, [TOKENS] * 2)
    assert answers[0].startswith("Aye")

    for kind in ("huggingface", "adapter"):
        folder = tmp_path / kind
        words = "mode=export", f"run_dir={run_dir}", f"output={folder}", f"export.format={kind}"
        assert main.run([*words]) == 0
        if kind == "huggingface":
            auto = transformers.AutoModelForCausalLM
            model, report = auto.from_pretrained(folder, output_loading_info=True)
            assert not any(report.values())
        else:
            model = peft.AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
            assert model.active_peft_config.base_model_name_or_path == REAL
        difference = float((model(input_ids=tokens).logits - logits).abs().max())
        print(f"{kind}: the logits differ by at most {difference:.2g}")
        # Rounding alone moves these logits, which reach 40, by over 1e-4 on some processors.
        assert difference < 1e-4 + 4e-6 * logits.abs().max()
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        batch = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        added = model.generate(**batch, max_new_tokens=TOKENS)[:, tokens.shape[1] :]
        assert tokenizer.batch_decode(added, skip_special_tokens=True) == answers
