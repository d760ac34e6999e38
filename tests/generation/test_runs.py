"""Real fine-tunes: their score before training, their answers, and their export."""

import csv
import io
import json
import shutil
from pathlib import Path

import pytest
import sacrebleu

from tests.generation import models
from tests.launcher import fit
from tests.support import summary, weights
from trainer.rundir.logs import read_rows

TUNE = (
    *models.CHATS,
    *("data.pack=false", "batch_size=10", "optimizer.lr=0.02", "schedule.warmup=0", "device=cpu"),
    *("model.name=llama", "eval_every=40", "log_every=40", "sink.compile=false"),
)
MATCH = ("task.metrics=[exact_match]", "objective.metric=valid/exact_match")
STEPS = "steps=80"


@pytest.fixture(scope="module")
def finished(tmp_path_factory, chat_models):
    folder = tmp_path_factory.mktemp("finished")
    models.write_chats(folder)
    shutil.copytree(chat_models / "llama", folder / "llama")
    printed = fit(folder / "run", *TUNE, *MATCH, STEPS, "callbacks.history={}")
    shutil.rmtree(folder / "llama")
    return folder / "run", printed


def test_a_fine_tune_is_scored_before_its_first_step(finished):
    run, printed = finished
    first, *later = read_rows(run / "metrics.jsonl")
    assert (first["step"], first["valid/exact_match"]) == (0, 0)
    assert [row["step"] for row in later] == [40, 80]
    before = summary(run)["before_training"]
    assert before["valid/loss"] == first["valid/loss"] > 2 * later[-1]["valid/loss"]
    assert f"before training  valid/loss {first['valid/loss']:.4g}" in printed
    assert f"before training {first['valid/loss']:.4g}" in printed
    assert "exact_match compares the whole text of 10 answers" in printed
    assert 0 not in json.loads((run / "history.json").read_text())["step"]

    samples = json.loads((run / "sample_answers.json").read_text())["samples"]
    assert len(samples) == 3 and all(each["before"] != each["reference"] for each in samples)
    assert any(each["after"] == each["reference"] for each in samples)
    assert all(f">{each['prompt']}</pre>" in (run / "report.html").read_text() for each in samples)


def test_answering_changes_no_bit_and_a_resume_keeps_the_first_score(finished, home):
    run = finished[0]
    fit(home / "run", *TUNE, "steps=7", "fault_tolerance.inject=[{kind:kill,step:1}]")
    assert (home / "run/sample_answers.json").exists()
    fit(home / "run", STEPS, "~callbacks.sample_answers")
    assert weights(home / "run") == weights(run)
    assert [row["step"] for row in read_rows(home / "run/metrics.jsonl")].count(0) == 1
    assert (
        summary(home / "run")["before_training"]["valid/loss"]
        == (summary(run)["before_training"]["valid/loss"])
    )
    assert not (home / "run/sample_answers.json").exists()


def test_predict_and_eval_agree_with_the_runs_exact_match(finished, command):
    run = finished[0]
    command("mode=eval", f"run_dir={run}", "output=scores.json")
    assert json.loads(Path("scores.json").read_text()) == summary(run)["metrics"]

    greedy = ("mode=predict", f"run_dir={run}", "generate.temperature=0")
    command(*greedy, "input=chats.jsonl", "output=answers.jsonl")
    rows = list(read_rows(Path("answers.jsonl")))
    wanted = [row["completion"] for row in read_rows(Path("chats.jsonl"))]
    right = sum(row["prediction"] == each for row, each in zip(rows, wanted, strict=True)) / 40
    assert right > 0.7 and rows[0]["finish_reason"] == "stop"
    command("mode=eval", f"run_dir={run}", "input=chats.jsonl", "output=scores.json")
    assert json.loads(Path("scores.json").read_text())["input/exact_match"] == right
    overlaps = "task.metrics=[bleu,chrf]"
    command("mode=eval", f"run_dir={run}", "input=chats.jsonl", "output=chrf.json", overlaps)
    expected = sacrebleu.corpus_chrf([row["prediction"] for row in rows], [wanted]).score
    assert json.loads(Path("chrf.json").read_text())["input/chrf"] == expected

    assert command(*greedy, f"prompt='{rows[5]['prompt']}'") == rows[5]["prediction"] + "\n"
    Path("new.csv").write_text(f"id,prompt\n7,{rows[5]['prompt']}\n")
    (row,) = csv.DictReader(io.StringIO(command(*greedy, "input=new.csv")))
    assert (row["id"], row["prediction"]) == ("7", rows[5]["prediction"])


def test_a_sharded_and_encrypted_run_scores_alike_leaks_nothing_and_exports(
    finished, home, command
):
    import transformers

    Path("key").write_text("ab" * 32)
    layout = ("parallel.shard=2", "parallel.workers=2", "checkpoint.key_file=key")
    start = f"model.init_from={finished[0]}"
    fit(home / "run", *TUNE, *MATCH, *layout, start, "steps=1", "optimizer.lr=1e-4")
    before, earlier = summary(home / "run")["before_training"], summary(finished[0])["metrics"]
    assert before["valid/exact_match"] == earlier["valid/exact_match"] > 0
    assert not Path("run/sample_answers.json").exists()
    assert "a?" not in Path("run/report.html").read_text()

    Path("llama").unlink()
    export = ("mode=export", "run_dir=run", "export.format=huggingface")
    assert "is not" in command(*export, "output=out", "weights=last")
    chat = [{"role": "user", "content": "1 b?"}]
    batch = transformers.AutoTokenizer.from_pretrained("out").apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained("out")
    written = model.generate(**batch, max_new_tokens=20)
    answer = command("mode=predict", "run_dir=run", "prompt=1 b?", "generate.temperature=0")
    tokens = written[0, batch["input_ids"].shape[1] :]
    assert transformers.AutoTokenizer.from_pretrained("out").decode(tokens) == (
        answer.replace("\n", "<|im_end|>")
    )


def test_a_run_on_text_continues_each_prompt_of_a_table(home, command):
    fit(home / "run", *models.STORY, "model.name=gpt2", "steps=1", "device=cpu")
    Path("prompts.jsonl").write_text('{"prompt": " we ", "id": 1}\n{"prompt": "NA", "id": 2}\n')
    words = "mode=predict", "run_dir=run", "generate.tokens=5"
    command(*words, "input=prompts.jsonl", "output=more.jsonl")
    rows = list(read_rows(Path("more.jsonl")))
    assert [(row["prompt"], row["id"]) for row in rows] == [(" we ", "1"), ("NA", "2")]
    assert command(*words, "prompt=NA") == f"NA{rows[1]['prediction']}\n"
    assert "no column prompt or text" in command(*words, "input=reviews.csv", status=2)
    assert "no chat template" in command(*words, "prompt=a", "generate.template=true", status=2)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (("mode=export", "output=out"), "set export.format=huggingface"),
        (("mode=export", "output=out", "export.format=adapter"), "has no model.lora"),
        (("mode=export", "output=a.onnx", "export.format=huggingface"), "It writes a folder"),
        (("mode=export", "output=a.pt2", "export.dtype=float16"), "It is for a folder"),
        (("mode=export", "output={run}", "export.format=huggingface"), "which no export wrote"),
        (("mode=export", "output={run}/checkpoints/a", "export.format=huggingface"), "keeps"),
        (("mode=eval", "export.format=adapter"), "It is for: export"),
        (("mode=eval", "task.metrics=[accuracy]", "task.final_answer=A"), "for exact_match"),
        (("mode=predict", "input=chats.jsonl", "output=a.xlsx"), "not as .xlsx"),
    ],
)
def test_what_makes_no_sense_is_refused(finished, command, words, expected):
    words = [word.format(run=finished[0]) for word in words]
    assert expected in command(f"run_dir={finished[0]}", *words, status=2)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (("model.name=gpt2", "task.metrics=[exact_match]"), "use data=chat"),
        (("callbacks.sample_answers.count=5",), "that is pretrained"),
    ],
)
def test_answers_that_a_run_cannot_give_are_refused(command, words, expected):
    assert expected in command("mode=check", *models.STORY, *words, status=2)
