"""Several commands in one SLURM job, and directories that a refusal must not leave."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import launcher
from tests.support import events, summary

MINE = "+experiment=mine"


@pytest.fixture
def train(home, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    return lambda words, status=0: launcher.train(*words.split(), cwd=home, status=status).stdout


def runs(home):
    return sorted(path.parent for path in home.glob("runs/*/*/config.yaml"))


def test_each_command_of_a_job_has_a_run_and_finds_it_again(train, home):
    commands = [
        f"{MINE} optimizer.lr=0.5",
        MINE,
        f"{MINE} model.hidden=[3]",
        f"{MINE} steps=6",
        f"{MINE} data.path=new.csv",
    ]
    for count, words in enumerate(commands, 1):
        assert "nothing left" not in train(words)
        assert len(runs(home)) == count
    assert runs(home)[0] == home / "runs/mine/77"
    assert "lr: 0.5" in (home / "runs/mine/77/config.yaml").read_text()
    assert len({(run / "model.safetensors").read_bytes() for run in runs(home)}) == len(commands)
    for words in reversed(commands[:2]):
        assert "nothing left" in train(words)
    assert len(runs(home)) == len(commands)


def test_an_edited_recipe_is_other_settings(train, home):
    train(MINE)
    recipe = home / "recipes/mine.yaml"
    recipe.write_text(f"{recipe.read_text()}optimizer: {{lr: 0.5}}\n")
    train(MINE)
    assert len(runs(home)) == 2


def test_a_requeued_job_resumes_with_its_data_elsewhere_and_another_time_limit(train, home):
    train(MINE)
    words = f"{MINE} steps=400 sink.size=1 sink.compile=false"
    train(f"{words} time_limit=0.001s", status=75)
    shutil.move(home / "parts", home / "scratch")
    train(f"{words} time_limit=1h data.path=scratch/*.csv")
    _, run = runs(home)
    assert (summary(run)["steps"], len(events(run, "resumed"))) == (400, 1)


def test_steps_that_start_at_once_get_a_run_each(train, home):
    with ThreadPoolExecutor() as pool:
        list(pool.map(train, [f"{MINE} seed={seed}" for seed in range(3)]))
    assert [summary(run)["status"] for run in runs(home)] == ["finished"] * 3


def test_a_sweep_keeps_apart_from_the_jobs_other_commands(train, home):
    train(MINE)
    for more in ("", "optimizer.lr=0.5"):
        assert "finished earlier" not in train(f"-m {MINE} seed=0,1 {more}")
    assert train(f"-m {MINE} seed=0,1").count("finished earlier") == 2
    assert len(list(home.glob("runs/mine/*/results.csv"))) == 2


def test_a_sweep_refuses_settings_that_its_finished_points_never_had(train, home):
    train(f"-m {MINE} seed=0,1 run_dir=sweep")
    train(f"-m {MINE} seed=0,1 run_dir=sweep optimizer.lr=0.5", status=2)
    assert summary(home / "sweep/seed=0")["status"] == "finished"


@pytest.mark.parametrize("job", ["", "77"])
def test_a_lost_run_that_is_refused_leaves_no_directory(train, home, monkeypatch, job):
    monkeypatch.setenv("SLURM_JOB_ID", job)
    train(f"{MINE} run_dir=lost checkpoint.mirror=mirror")
    if not job:
        shutil.rmtree(home / "lost")
    train(f"{MINE} checkpoint.mirror=mirror", status=2)
    assert not list(home.glob("runs/*/*"))


def test_a_refusal_takes_away_only_a_directory_that_it_made(train, home):
    (home / "mine").mkdir()
    for name in ("mine", "new"):
        train(f"{MINE} data.label=absent run_dir={name} checkpoint.mirror=mirror", status=2)
    assert (home / "mine").is_dir() and not (home / "new").exists()
