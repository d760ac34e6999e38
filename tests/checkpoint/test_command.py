"""Through the command: whatever happens to a run, it ends with the bits of an undisturbed one.

CHECKPOINT_KILLS sets the number of SIGKILLs in each background mode.
"""

import contextlib
import os
import random
import shutil
import signal
import time

import psutil
import pytest

from tests.checkpoint.stores import MODES, flip_bit, same_tensors, tree, write_key
from tests.injection import Run
from tests.launcher import TRAIN, Command, train
from tests.support import events, rows, wait_for
from trainer.checkpoint.directory import CheckpointDirectory
from trainer.checkpoint.format.encryption import load_key
from trainer.checkpoint.format.weights_file import read_safetensors
from trainer.checkpoint.mirror.remote import open_remote

KILLS = int(os.environ.get("CHECKPOINT_KILLS", "2"))
# Saves come so often that most kills land inside one.
RECIPE = ["+experiment=digits", "epochs=6", "checkpoint.every=3", "sink.compile=false"]


def losses(run_dir):
    return [(row["step"], row.get("train/loss")) for row in rows(run_dir / "metrics.jsonl")]


def newest(run_dir):
    return max(CheckpointDirectory(run_dir / "checkpoints").steps(), default=0)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    home = tmp_path_factory.mktemp("undisturbed")
    train(*RECIPE, "checkpoint.every=null", "run_dir=run", cwd=home)
    return home / "run"


def assert_same_run(run_dir, reference):
    result = "model.safetensors"
    assert (run_dir / result).read_bytes() == (reference / result).read_bytes()
    assert losses(run_dir) == losses(reference)


def kill_when(condition, arguments, cwd, delay, program):
    """Start the command and kill its process group, unless it finishes first."""
    family = []
    with Command(*arguments, cwd=cwd, program=program) as command:
        wait_for(lambda: command.poll() is not None or condition())
        time.sleep(delay)
        with contextlib.suppress(psutil.NoSuchProcess):
            family = psutil.Process(command.pid).children(recursive=True)
    assert command.poll() in (0, -signal.SIGKILL), command.output
    wait_for(lambda: not any(map(is_running, family)), timeout=10)


def interrupt(run_dir, arguments, by):
    """Signal the process group soon after step 30 is saved, and well before the end."""
    with Run(run_dir, *arguments, recipe=(), leash=120) as run:
        run.until(lambda: newest(run_dir) >= 30)
        run.signal_group(by)
        if by == signal.SIGKILL:
            run.finish(-by)
        else:
            run.until(lambda: run.events("stopped"))
            run.finish(128 + by)


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("background", MODES)
def test_kills_at_random_moments_change_no_bit(tmp_path, reference, background):
    chance, run_dir = random.Random(background), tmp_path / "run"
    arguments = [*RECIPE, f"checkpoint.background={background}", "run_dir=run"]

    def finish():
        cut_short = not (run_dir / "summary.json").exists()
        train(*arguments, cwd=tmp_path)
        assert_same_run(run_dir, reference)
        assert events(run_dir, "resumed") or not cut_short
        assert events(run_dir, "checkpoint_damaged") == []
        shutil.rmtree(run_dir)

    kills = 0
    while kills < KILLS:
        durable = newest(run_dir)
        if durable == newest(reference):
            finish()
            continue
        # One kill in five comes while the run starts or resumes, the others while it trains.
        early = kills % 5 == 4
        kill_when(
            lambda durable=durable, early=early: early or newest(run_dir) > durable,
            arguments,
            tmp_path,
            delay=chance.uniform(0, 4 if early else 0.1),
            program=TRAIN if early else None,
        )
        kills += not (run_dir / "summary.json").exists()  # one after the end does not count
        assert newest(run_dir) >= durable
    finish()


def test_a_flipped_bit_a_cut_file_and_a_missing_file_change_no_bit(tmp_path, reference):
    run_dir, arguments = tmp_path / "run", [*RECIPE, "checkpoint.keep=4", "run_dir=run"]
    interrupt(run_dir, arguments, signal.SIGKILL)
    checkpoint_dir = CheckpointDirectory(run_dir / "checkpoints")
    good, *damaged = checkpoint_dir.steps()[-4:]
    harms = [os.unlink, lambda path: os.truncate(path, 100), flip_bit]
    for step, harm in zip(damaged, harms, strict=True):
        harm(next(checkpoint_dir.directory(step).glob("model.*")))

    done = train(*arguments, cwd=tmp_path)
    assert_same_run(run_dir, reference)
    assert [row["step"] for row in events(run_dir, "resumed")] == [good]
    for step in damaged:
        assert f"damaged-step-{step}" in done.stdout + done.stderr
    assert len(checkpoint_dir.damaged()) == 3


def test_with_no_good_checkpoint_the_command_fails(tmp_path, reference):
    run_dir = shutil.copytree(reference, tmp_path / "run")
    for path in run_dir.glob("checkpoints/*/optimizer.*"):
        flip_bit(path)
    done = train("run_dir=run", "epochs=7", cwd=tmp_path, status=1)
    assert "No checkpoint" in done.stderr
    assert "Traceback" not in done.stderr
    assert (run_dir / "model.safetensors").exists()


def test_a_refused_mirror_leaves_no_run_behind(tmp_path, reference):
    mirror = shutil.copytree(reference, tmp_path / "mirror")
    (mirror / "mirror.json").write_text('{"run_id": "0", "directory": "/lost/run"}')
    done = train(*RECIPE, "checkpoint.mirror=mirror", cwd=tmp_path, status=2)
    assert "add run_dir=/lost/run" in done.stderr
    assert list(tmp_path.iterdir()) == [mirror]


@pytest.mark.slow
def test_a_run_is_lost_and_resumed_over_sftp_and_its_password_is_stored_nowhere(
    tmp_path, reference, sftp_url
):
    run_dir, served = tmp_path / "run", tmp_path / "served"
    arguments = [*RECIPE, "run_dir=run", f"checkpoint.mirror={sftp_url}/runs/a"]
    said = train(*arguments, cwd=tmp_path, status=2).stderr
    assert "not mounted" in said and not run_dir.exists()

    (served / "runs" / "a").mkdir(parents=True)
    interrupt(run_dir, arguments, signal.SIGTERM)
    stopped_at = newest(run_dir)
    assert "with its password" in train("run_dir=run", cwd=tmp_path, status=2).stderr
    shutil.rmtree(run_dir)
    done = train(*arguments, cwd=tmp_path)
    assert events(run_dir, "resumed")[-1]["step"] == stopped_at
    assert events(run_dir, "mirror_failed") == []
    assert_same_run(run_dir, reference)
    assert (
        CheckpointDirectory(served / "runs/a/checkpoints").steps()
        == CheckpointDirectory(run_dir / "checkpoints").steps()
    )
    assert "swordfish" not in said + done.stdout + done.stderr
    assert [name for name, content in tree(tmp_path).items() if b"swordfish" in content] == []


@pytest.mark.parametrize("known", ["nothing", "another key"])
def test_an_sftp_server_with_an_unknown_key_is_refused(tmp_path, sftp_url, known):
    import paramiko

    known_hosts = tmp_path / ".ssh" / "known_hosts"
    host, kind, _ = known_hosts.read_text().split()
    other = paramiko.ECDSAKey.generate().get_base64()
    known_hosts.write_text("" if known == "nothing" else f"{host} {kind} {other}\n")
    with pytest.raises(OSError, match=r"is not in ~/\.ssh/known_hosts"):
        open_remote(f"{sftp_url}/runs/a")


def test_an_encrypted_run_is_lost_and_resumed_from_s3(tmp_path, reference, s3_url):
    s3fs = pytest.importorskip("s3fs")
    bucket = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
    run_dir, key_file = tmp_path / "run", write_key(tmp_path / "key")
    arguments = [*RECIPE, "run_dir=run", f"checkpoint.key_file={key_file}"]
    arguments += [f"checkpoint.mirror={s3_url}", "checkpoint.background=process"]
    interrupt(run_dir, arguments, signal.SIGTERM)
    stopped_at = newest(run_dir)
    shutil.rmtree(run_dir)

    wrong = f"checkpoint.key_file={write_key(tmp_path / 'wrong', 'b')}"
    assert "wrong key" in train(*arguments, wrong, cwd=tmp_path, status=2).stderr
    train(*arguments, cwd=tmp_path)
    assert events(run_dir, "resumed")[-1]["step"] == stopped_at
    assert losses(run_dir) == losses(reference)
    result = run_dir / "model.safetensors.enc"
    assert same_tensors(
        read_safetensors(result, load_key(key_file))[0],
        read_safetensors(reference / "model.safetensors")[0],
    )
    assert not list(run_dir.rglob("*.safetensors"))
    assert bucket.cat(f"{s3_url}/{result.name}") == result.read_bytes()
