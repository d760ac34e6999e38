"""`trainer.fit`, and what becomes of the data and the code that it is given."""

import functools
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import trainer
from tests.docs.pages import blocks
from tests.launcher import train
from tests.support import ROOT, contents, summary, wait_for, weights
from trainer.api import fitting
from trainer.api.words import Words
from trainer.config.request import load_request
from trainer.plugins import providing

QUICK = {"steps": 6, "device": "cpu"}
NET = """
import torch
class Net(torch.nn.Linear):
    def __init__(self, outputs): super().__init__(4, outputs)
"""
SCRIPT = """
import functools, numpy as np, trainer
def absolute(outputs, targets): return (outputs - targets).abs().flatten(1).sum(1)
def worst(y_true, y_pred): return abs(y_true - y_pred).max()
x = np.random.default_rng(0).normal(size=(60, 4))
run = trainer.fit(data=(x, x[:, :2]), model=functools.partial(Net, outputs=2), loss=absolute,
                  metrics=[worst], steps=4, run_dir="run")
assert run.metrics["valid/worst"] > 0
np.save("x.npy", x)
np.save("answers.npy", trainer.load("run", model=Net).predict(x)["prediction"])
"""


def test_a_frame_is_kept_encrypted_and_serves_the_command(home, command, frame, capsys):
    Path("key").write_text("ab" * 32)
    settings = {"label": "kind", "model": "mlp", "key_file": "key", **QUICK}
    run = trainer.fit(data=frame, test=frame[:9].assign(size=np.arange(9) / 7), **settings)
    assert "Finished after 6 steps" in capsys.readouterr().out
    assert run.path.parent == home / "runs" / "data" and run.summary["status"] == "finished"
    assert len(list(run.path.glob("frames/*/*.parquet"))) == 2
    assert not any(b"oslo" in each or b"PAR1" in each for each in contents(run.path).values())
    assert run.predict(frame).index.equals(frame.index)

    shutil.move(run.path, "moved")
    assert "valid/accuracy" in command("mode=eval", "run_dir=moved")
    train("run_dir=moved", "steps=9", cwd=home)
    assert summary(home / "moved")["steps"] == 9
    assert trainer.load("moved").evaluate(frame)["input/accuracy"] >= 0


def test_a_frame_trains_as_its_file_does(home, frame):
    frame.to_csv("table.csv", index=False)
    train("data.path=table.csv", "data.label=kind", "model=mlp", "steps=6", "run_dir=a", cwd=home)
    trainer.fit("model=mlp", data=frame, label="kind", steps=6, run_dir="b")
    assert weights(home / "a") == weights(home / "b")


def test_a_refusal_has_the_commands_words_and_leaves_nothing(home, frame):
    with pytest.raises(trainer.InputError, match=r'no column "kin"\. Did you mean "kind"'):
        trainer.fit(data=frame, label="kin", run_dir="run")
    assert not Path("run").exists()
    with pytest.raises(trainer.InputError, match=r"(?s)epoch .*Did you mean epochs"):
        trainer.fit("+experiment=digits", epoch=3)
    with pytest.raises(trainer.InputError, match="Give the class"):
        trainer.fit(data=frame, model=torch.nn.Linear(1, 1))


def test_labels_that_come_apart(home, frame, monkeypatch):
    def sent(**settings):
        monkeypatch.setattr(fitting, "run_job", lambda *job: jobs.append(job) or "run")
        trainer.fit(**settings)
        return jobs[-1][1].words, jobs[-1][2].get("data.path")

    jobs, rows, labels = [], frame[["size", "shade"]], frame["kind"]
    expected = sent(data=rows.assign(label=labels), label="label")
    for given in (labels, labels.tolist(), labels.to_frame(), labels.reset_index(drop=True)):
        assert sent(data=rows, label=given) == sent(data=(rows, given)) == expected
    columns = {"text": ["a b", "c d", "e"], "label": ["x", "y", "x"]}
    assert sent(data=columns)[1].to_pydict() == columns
    assert sent(data=columns["text"], label=columns["label"])[1].to_pydict() == columns
    assert sent(data=frame, label=["kind", "tame"])[0] == ["data.label=['kind','tame']"]
    assert sent(data=rows.set_axis([0, 1], axis=1), label=[1])[0] == ["data.label=[1]"]
    assert sent(data={"label": ["a"], "ignore": ["b"]})[1] is None
    for data, label, reason in [
        (frame, labels > 0, "would be an input"),
        (rows, labels.sort_index(), "another order"),
        (rows, frame[["kind", "tame"]], "several labels"),
    ]:
        with pytest.raises(trainer.InputError, match=reason):
            sent(data=data, label=label)


def test_a_script_with_its_own_code_and_no_guard(home, command, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    Path("script.py").write_text(NET + SCRIPT)
    subprocess.run([sys.executable, "script.py"], check=True)
    words = "mode=predict", "run_dir=run", "input=x.npy", "output=out.npz"
    assert "my_module.Net" in command(*words, "trust_code=true", status=2)
    Path("moved_net.py").write_text(NET)
    command(*words, "model._target_=moved_net.Net")
    np.testing.assert_allclose(np.load("out.npz")["prediction"], np.load("answers.npy"), rtol=1e-6)


@pytest.mark.slow
def test_a_run_saves_and_stops_when_its_caller_is_killed(home, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    code = (
        "import trainer; trainer.fit('+experiment=digits', 'sink=eager', epochs=999, run_dir='a')"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as caller:
        assert any(line.startswith(b"step ") for line in caller.stdout)
        caller.kill()
    wait_for((home / "a" / "summary.json").exists)
    assert summary(home / "a")["status"] == "stopped" and summary(home / "a")["saved_step"]


@pytest.mark.parametrize(
    "text", ["a b", "it's", 'a,"b"', "x\\", "\\'", "[a]", "null", "007", "é:{"]
)
def test_keywords_arrive_as_they_were_given(home, text):
    class Net(torch.nn.Module):
        def __init__(self, **options):
            super().__init__()

    options = {"name": text, "sizes": [1, 2.5, None, True], "by": {text: 1e-8}}
    (words := Words()).add(
        ["data.path=reviews.csv"],
        {
            "label": text,
            "model": functools.partial(Net, **options, activation=torch.nn.ReLU),
            "loss": torch.nn.HuberLoss,
            "optimizer": {"lr": np.float32(0.5)},
        },
    )
    with providing(words.code):
        spec = load_request(words.words).spec
    assert (spec.data.label, spec.optimizer.lr) == (text, 0.5)
    assert (spec.model.target, spec.task.loss.target) == ("__main__.Net", "torch.nn.HuberLoss")
    activation = {"_target_": "torch.nn.ReLU", "_partial_": True}
    assert spec.model.args == options | {"activation": activation}


@pytest.mark.slow
def test_the_manuals_page_runs_and_a_run_explains_and_exports(home):
    shutil.copytree(ROOT / "recipes" / "data", home / "recipes" / "data")
    train("+experiment=digits", "epochs=5", "run_dir=runs/a", cwd=home)
    exec("\n".join(blocks(ROOT / "docs" / "python.md", "python")), names := {})
    assert names["accuracy"] > 0.8 and names["one"]["prediction"] == 0
    run = names["run"]
    assert run.evaluate()["valid/accuracy"] == pytest.approx(names["accuracy"])
    importance = list(run.explain(repeats=1).values())
    assert importance == sorted(importance, reverse=True) and importance[0] > 0
    assert run.export("model.safetensors").stat().st_size
