"""A mixed, packed run through the real command."""

import random
import signal

import pytest

from tests.data.corpus.samples import texts, write_shards
from tests.injection import Run, assert_identical, fit
from tests.launcher import train
from tests.support import events, logged, summary

STEPS = 160
MODEL = "model=decoder model.layers=1 model.width=16 model.heads=2 optimizer=muon"
RUN = f"steps={STEPS} batch_size=6 log_every=1 sink.size=8 sink.compile=false threads=1 device=cpu"


@pytest.fixture
def recipe(home):
    write_shards("web", texts(120))
    write_shards("code", texts(12, seed=1, letters="xyz()"), 1)
    mix = f"data.mix.web.path={home}/web/*.jsonl", f"data.mix.code.path={home}/code"
    words = f"data=text data.context=8 data.mix.web.weight=2 {MODEL} {RUN}"
    return *mix, *words.split(), "checkpoint.every=20"


def test_kills_change_no_bit_and_more_workers_no_example(home, recipe, token_folder):
    draw = random.Random(0)
    fit(whole := home / "whole", recipe=recipe)
    assert (
        summary(whole)["metrics"]["valid/loss"]
        < summary(whole)["baseline"]["metrics"]["valid/loss"]
    )

    with Run(killed := home / "killed", leash=1, recipe=recipe) as run:
        run.reach(draw.randrange(25, 45))
        run.strike(run.ranks()[0])
        run.reach(draw.randrange(85, 100))
        run.signal_group(signal.SIGKILL)
        run.finish(-signal.SIGKILL)
    for file in sorted(token_folder.rglob("*.bin"))[::2]:
        file.unlink()
    fit(killed, recipe=())
    assert 0 < events(killed, "resumed")[-1]["step"] < STEPS
    assert_identical(killed, whole)

    # The same losses but for rounding, which no other examples would give.
    fit(
        wider := home / "wider",
        "parallel.workers=2",
        "steps=12",
        "schedule=constant",
        recipe=recipe,
    )
    fit(alone := home / "alone", "steps=12", "schedule=constant", recipe=recipe)
    assert dict(logged(wider)) == pytest.approx(dict(logged(alone)), rel=1e-4)

    refusal = train(f"run_dir={whole}", "data.mix.web.weight=1", cwd=home, status=2).stderr
    assert "data.mix.web.weight" in refusal


def test_a_bad_batch_is_named_by_file_and_line(home, recipe):
    run = fit(home / "run", "optimizer=sgd", "optimizer.lr=1e30", recipe=recipe, status=1)
    assert f" of {home}/web/part-" in " ".join(run.output.split())


@pytest.mark.parametrize("words", ["data.path=web model=decoder", "data.path=web/*.jsonl"])
def test_documents_need_no_data_type(command, recipe, words):
    assert "120 documents" in command("mode=check", *words.split())


def test_no_output_overwrites_a_document(command, home, recipe):
    (home / "web" / "part-1.jsonl").rename(home / "web" / "part-1.json")
    words = "mode=check", "data=text", "data.path=web", "output=web/part-1.json"
    assert "one of the files that data.path reads" in command(*words, status=2)
