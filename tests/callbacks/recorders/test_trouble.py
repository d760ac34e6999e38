"""What cannot work is refused at launch, and what fails later costs no run."""

import errno
import os
import socket
import sys

import pytest
from pydantic import ValidationError

from tests import support
from tests.callbacks.recorders.readers import board
from tests.injection import fit
from tests.launcher import precede
from trainer.schema.callbacks.recorders import LandscapeSpec, SummarySpec


def hide_the_extras():
    sys.modules.update(tensorboard=None, mlflow=None)
    os.environ["MLFLOW_TRACKING_URI"] = "htp://127.0.0.1"


def test_all_that_cannot_work_is_refused_by_key_at_once(tmp_path):
    (tmp_path / "key").write_bytes(bytes(32))
    words = (
        *("steps=5", "callbacks.summary.histograms=[fc9.*]", "callbacks.summary.export=npy"),
        *("callbacks.mlflow={}", "callbacks.landscape.intervals=[[0,6]]"),
        f"checkpoint.key_file={tmp_path}/key",
    )
    run = fit(tmp_path / "run", *words, prepare=hide_the_extras, status=2)
    keys = "summary.histograms", "summary.export", "mlflow.tracking_uri", "landscape.intervals"
    assert all(f"callbacks.{key}" in run.output for key in keys)
    assert all(f"pip install '.[{extra}]'" in run.output for extra in ("tensorboard", "mlflow"))
    assert not run.dir.exists()


in_cleared_folders = pytest.mark.parametrize(
    ("callback", "name"),
    [("summary", "tensors/step-9/mine.npy"), ("landscape", "landscape/step-9.safetensors")],
)


@in_cleared_folders
def test_a_new_run_does_not_clear_a_folder_that_is_not_its_own(tmp_path, callback, name):
    mine = tmp_path / "run" / name
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    run = fit(tmp_path / "run", "steps=5", f"callbacks.{callback}={{}}", status=2)
    assert f"It has {name.partition('/')[0]} but no config.yaml" in run.output
    assert mine.read_text() == "mine"


@in_cleared_folders
def test_nor_does_a_callback_that_is_turned_on_later(tmp_path, callback, name):
    mine = fit(tmp_path / "run", "steps=5").dir / name
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    run = fit(tmp_path / "run", "steps=7", f"callbacks.{callback}={{}}", status=2)
    assert f"callbacks.{callback}" in run.output and "move it away" in run.output
    assert mine.read_text() == "mine"


def test_a_callback_that_is_turned_on_again_knows_its_folder(tmp_path):
    on, folder = "callbacks.summary.export=npy", tmp_path / "run"
    fit(folder, "steps=3", on)
    fit(folder, "steps=5", "callbacks.summary=null")
    assert (folder / "tensors").is_dir()
    assert support.summary(fit(folder, "steps=7", on).dir)["steps"] == 7


@pytest.mark.parametrize(
    ("spec", "options", "named"),
    [
        (SummarySpec, {"every": 5, "histograms": [], "gradients": False}, "every"),
        (SummarySpec, {"tensors_every": 5, "samples": 0}, "tensors_every"),
        (SummarySpec, {"fields": {"a": 1}, "lineage": False}, "fields"),
        (LandscapeSpec, {"pca": False, "random": False}, "nothing to draw"),
        (LandscapeSpec, {"intervals": [[4, 5]]}, "intervals"),
        (LandscapeSpec, {"intervals": [[3, 2, 1]]}, "intervals"),
        (LandscapeSpec, {"size": 257}, "size"),
    ],
)
def test_the_schema_refuses(spec, options, named):
    with pytest.raises(ValidationError, match=named):
        spec(**options)


def fill_the_disk():
    def refuse(path, *arguments, **options):
        if {"tensorboard", "tensors", "landscape"} & {*path.parent.parts[-3:]}:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    precede("pathlib:Path.open", refuse)


def test_a_full_disk_and_a_silent_server_fail_nothing_and_the_next_launch_catches_up(tmp_path):
    words = "steps=20", "callbacks.summary.export=npy", "callbacks.landscape.size=3"
    with socket.create_server(("127.0.0.1", 0)) as silent:
        server = f"callbacks.mlflow.tracking_uri=http://127.0.0.1:{silent.getsockname()[1]}"
        patience = "callbacks.mlflow.timeout=0.2s"
        run = fit(tmp_path / "run", *words, server, patience, prepare=fill_the_disk)
    told = run.events("callback_failed")
    assert {event["callback"] for event in told} == {"summary", "mlflow", "landscape"}
    assert all(run.output.count(event["message"]) == 1 for event in told)

    later = fit(run.dir, "steps=300", "~callbacks.mlflow", "callbacks.summary.max_bytes=20000")
    assert [point.step for point in board(run.dir).Scalars("train/loss")][:20] == [*range(1, 21)]
    assert 19000 < sum(path.stat().st_size for path in (run.dir / "tensorboard").iterdir()) <= 20000
    assert later.output.count("max_bytes=20000; more") == 1
    assert support.summary(run.dir)["steps"] == 300


def forbid_the_libraries():
    sys.modules.update(tensorboard=None, mlflow=None, prometheus_client=None, google=None)


def test_a_run_without_them_imports_none_of_their_libraries(tmp_path):
    run = fit(tmp_path / "run", "steps=3", prepare=forbid_the_libraries)
    assert not run.faults() and support.summary(run.dir)["steps"] == 3
