"""`output=` in every mode: links, pipes and permissions, and the files that it must spare."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests import launcher
from tests.launcher import Command
from tests.support import contents

PREDICT = "mode=predict run_dir=run input=new.csv"
MODES = {
    "out.csv": PREDICT,
    "out.json": "mode=eval run_dir=run",
    "out.safetensors": "mode=export run_dir=run",
    "out.html": "mode=report run_dir=run",
    "out.yaml": "mode=check +experiment=mine",
}
every_mode = pytest.mark.parametrize("name", MODES)


@pytest.fixture
def write(command, name):
    """Writes to a plain file first, and returns that content with a function that writes again."""
    command(f"{MODES[name]} output=plain/{name}")
    return Path("plain", name).read_bytes(), lambda: command(f"{MODES[name]} output={name}")


@every_mode
@pytest.mark.parametrize("dangling", [False, True])
def test_a_link_stays_and_its_target_is_written(write, name, dangling):
    expected, again = write
    target = Path("plain", "target")
    if not dangling:
        target.write_text("earlier")
    Path(name).symlink_to(target)
    again()
    assert Path(name).is_symlink()
    assert target.read_bytes() == expected


@every_mode
def test_a_pipe_stays_and_gets_the_bytes(write, name):
    expected, again = write
    os.mkfifo(name)
    with ThreadPoolExecutor() as pool:
        received = pool.submit(Path(name).read_bytes)
        try:
            again()
        except BaseException:
            Path(name).write_bytes(b"")
            raise
    assert received.result() == expected
    assert Path(name).is_fifo()


@every_mode
def test_a_file_keeps_its_mode_and_owner(write, name):
    expected, again = write
    output = Path(name)
    output.touch()
    output.chmod(0o640)
    if os.geteuid() == 0:
        os.chown(output, 1234, 5678)
    before = output.stat()
    again()
    after = output.stat()
    assert output.read_bytes() == expected
    assert stat.S_IMODE(after.st_mode) == 0o640
    assert (after.st_uid, after.st_gid) == (before.st_uid, before.st_gid)


def test_a_descriptor_is_written_to(command):
    ours, theirs = os.pipe()
    command(f"mode=eval run_dir=run output=/proc/self/fd/{theirs}")
    assert os.read(ours, 1) == b"{"
    os.close(ours), os.close(theirs)


def test_a_link_to_standard_output_adds_the_predictions_and_nothing_else(command, home):
    Path("stdout").symlink_to("/proc/self/fd/1")
    Path("log").write_text("earlier\n")
    with Path("log").open("a") as log, Path("errors").open("w") as errors:
        streams = {"stdout": log.fileno(), "stderr": errors.fileno()}
        with Command(*PREDICT.split(), "output=stdout", cwd=home, **streams) as process:
            assert process.wait() == 0
    assert Path("log").read_text() == f"earlier\n{command(PREDICT)}"
    assert "Wrote 60 predictions" in Path("errors").read_text()


def test_a_name_of_the_greatest_length_is_written(command):
    name = f"{'é' * 125}a.csv"
    command(f"{PREDICT} output={name}")
    assert Path(name).read_text() == command(PREDICT)


def test_links_in_a_circle_are_refused(command):
    Path("out.csv").symlink_to("out.csv")
    assert "symbolic links" in command(f"{PREDICT} output=out.csv", status=2)


@every_mode
@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to], ids=["symbolic", "hard"])
def test_no_name_for_an_input_is_written(command, home, name, link):
    inputs = ["parts/b.csv"]
    if link is Path.symlink_to:  # a hard link is replaced, which leaves the other name's file
        inputs += ["recipes/mine.yaml", "recipes/base.yaml"]
    if "run_dir" in MODES[name]:
        inputs += ["run/model.safetensors", "run/config.yaml", *home.glob("run/checkpoints/*/*")]
    for file in inputs:
        link(Path(name), home / file)
        before = contents(home)
        assert "  output=" in command(f"{MODES[name]} output={name}", status=2), file
        assert contents(home) == before
        Path(name).unlink()


@pytest.mark.parametrize(
    "words",
    [
        f"{PREDICT} output=parts/a.csv",
        f"{PREDICT} output=picture.png",
        f"{PREDICT} output=picture",
        f"{PREDICT} output=classes.py",
        f"{PREDICT} output=run/checkpoints/step-4/manifest.json",
        f"{PREDICT} output=sweep/results.csv",
        "mode=predict run_dir=run input=n*.csv output=new.csv",
        "mode=eval run_dir=run output=labels.npy",
        "mode=eval run_dir=run data.path=new.csv output=parts/a.csv",
        "mode=check +experiment=mine output=recipes/mine.yaml",
        "mode=check +experiment=mine model.init_from=base output=base/config.json",
        "mode=check +experiment=mine data._target_=builtins.dict data.table=t.json output=t.json",
        "mode=export input=base output=base/model.safetensors",
    ],
)
def test_an_input_of_any_kind_is_spared(command, home, words):
    Image.new("L", (4, 4)).save("picture.png")
    Image.new("L", (4, 4)).save("picture", "JPEG")
    np.save("labels.npy", np.arange(3))
    for file in ("classes.py", "t.json", "base/config.json", "base/model.safetensors"):
        Path(file).parent.mkdir(exist_ok=True)
        Path(file).write_text("mine")
    Path("sweep").mkdir()
    Path("sweep/.sweep").touch()
    before = contents(home)
    assert "Choose another" in command(words, status=2)
    assert contents(home) == before


def test_the_export_on_a_stop_spares_the_weights_that_the_run_began_with(command):
    command("mode=export run_dir=run output=a.ckpt")
    words = "+experiment=mine model.init_from=a.ckpt callbacks.on_request_exit.export=a.ckpt"
    assert "model.init_from" in launcher.train(*words.split(), cwd=Path.cwd(), status=2).stderr


@pytest.mark.parametrize("output", ["out.csv", "run/out.csv", "parts/out.tsv"])
def test_an_earlier_output_is_no_input(command, output):
    for _ in range(2):
        assert "Wrote 60 predictions" in command(f"{PREDICT} output={output}")


def test_the_report_may_be_named_as_it_is_by_default(command):
    Path("run/report.html").write_text("earlier")
    command("mode=report run_dir=run output=run/report.html")
    assert "<title>" in Path("run/report.html").read_text()
