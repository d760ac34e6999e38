"""What a kill leaves of a file that is being written, and of a run that is ending."""

import errno
import os
import signal
from functools import partial
from pathlib import Path

import pytest

from tests import launcher, support
from tests.injection import die
from tests.launcher import precede
from tests.support import contents
from trainer.rundir.files import replacing, write_text

PREDICT = "mode=predict run_dir=run input=new.csv output=out.csv"
EXPORT = "mode=export run_dir=run output=out.ckpt"


def die_before(function):
    precede(function, lambda *_, **__: die())


def forbid_unnamed_files():
    """As NFS does."""

    def check(path, flags, *_, **__):
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP))

    precede("os:open", check)


def die_with_a_named_file():
    forbid_unnamed_files()
    die_before("os:fsync")


def killed(words, home, prepare):
    launcher.train(*words.split(), cwd=home, prepare=prepare, status=-signal.SIGKILL)


@pytest.mark.parametrize("words", [PREDICT, EXPORT])
def test_a_killed_write_leaves_nothing(home, words):
    Path(words.rpartition("=")[2]).write_text("earlier")
    before = contents(home)
    killed(words, home, partial(die_before, "os:fsync"))
    assert contents(home) == before


@pytest.mark.parametrize("kill", [die_with_a_named_file, partial(die_before, "os:replace")])
def test_a_file_that_had_its_name_goes_with_the_next_write_beside_it(home, kill):
    killed(EXPORT, home, kill)
    assert len(list(home.glob(".*.partial"))) == 1
    launcher.train(*PREDICT.split(), cwd=home, prepare=forbid_unnamed_files)
    assert not list(home.glob(".*"))
    assert (home / "out.csv").read_text().count("\n") == 61


def test_the_file_of_a_live_writer_is_no_leftover(home, monkeypatch):
    monkeypatch.setattr(os, "open", os.open)
    forbid_unnamed_files()
    with replacing(home / "slow") as file:
        file.write(b"whole")
        launcher.train(*EXPORT.split(), cwd=home)
    assert (home / "slow").read_text() == "whole"


def test_a_new_file_follows_the_umask(tmp_path):
    write_text(tmp_path / "new", "")
    (tmp_path / "plain").touch()
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "plain").stat().st_mode


def die_once_summarized():
    from trainer.modes import fit

    write_json = fit.write_json
    fit.write_json = lambda *arguments: (write_json(*arguments), die())


def test_a_kill_just_after_the_summary_loses_nothing(home):
    words = "+experiment=mine run_dir=other checkpoint.mirror=mirror"
    killed(words, home, die_once_summarized)
    page = (home / "other/report.html").read_text()
    launcher.train("mode=report", "run_dir=other", cwd=home)
    assert (home / "other/report.html").read_text() == page

    launcher.train("run_dir=other", cwd=home)
    for name in ("summary.json", "model.safetensors", "events.jsonl"):
        assert (home / "mirror" / name).read_bytes() == (home / "other" / name).read_bytes()


def test_a_stopped_run_has_exported_before_it_is_summarized(home):
    words = "+experiment=mine run_dir=other steps=100000000 sink.compile=false time_limit=0.001s"
    killed(f"{words} callbacks.on_request_exit.export=out.ckpt", home, die_once_summarized)
    assert support.summary(home / "other")["status"] == "stopped"
    assert (home / "out.ckpt").exists() and (home / "other/report.html").exists()


def test_a_finished_run_without_a_report_gets_one(home):
    (home / "run/report.html").unlink()
    assert "run/report.html" in launcher.train("run_dir=run", cwd=home).stdout
    assert "finished" in (home / "run/report.html").read_text()
