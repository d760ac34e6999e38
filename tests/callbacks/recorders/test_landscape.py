"""The planes, the steps that are kept, and a drawing that is stopped half way."""

import json
import os
import random
import signal

import pytest
import torch

from tests import support
from tests.injection import fit
from tests.launcher import precede
from trainer.callbacks.landscape import plane
from trainer.callbacks.landscape.trajectory import TrajectorySteps
from trainer.engine.timeline import Timeline
from trainer.schema.callbacks.recorders import LandscapeSpec
from trainer.schema.interval import Interval


@pytest.mark.parametrize("seed", range(4))
def test_the_principal_plane_is_that_of_an_svd(seed):
    points = torch.randn(9, 50, generator=torch.Generator().manual_seed(seed)).cumsum(0)
    found = plane.principal(list(points), points[-1], size=7)
    _, spread, directions = torch.linalg.svd(points - points.mean(0))
    overlap = (found.directions @ directions[:2].T).abs()
    torch.testing.assert_close(overlap, torch.eye(2), atol=1e-4, rtol=0)
    assert found.explained == pytest.approx(
        (spread[:2] ** 2 / spread.square().sum()).tolist(), 1e-4
    )
    torch.testing.assert_close(found.places.float(), (points - points[-1]) @ found.directions.T)
    for axis, places in zip(found.axes, found.places.T, strict=True):
        assert 0 in axis and axis[0] < places.min() and places.max() < axis[-1]


def test_a_path_that_stands_still_has_no_plane_and_a_straight_one_has():
    start = torch.arange(6.0)
    assert plane.principal([start] * 4, start, size=5) is None
    straight = plane.principal([start * n for n in range(4)], start * 3, size=5)
    assert straight.explained == pytest.approx([1, 0]) and straight.axes.isfinite().all()


def test_random_directions_are_as_long_as_each_filter():
    origin = torch.arange(15.0)
    for direction in plane.at_random([origin], origin, [(3, 4), (3,)], 5, 1.0, seed=0).directions:
        lengths = [[part.norm() for part in flat.split(4)] for flat in (direction, origin)]
        torch.testing.assert_close(*lengths)


@pytest.mark.parametrize("seed", range(6))
def test_a_run_that_may_end_anywhere_has_kept_what_it_then_wants(seed):
    chance = random.Random(seed)
    spec = LandscapeSpec(points=chance.randint(4, 30))
    timeline = Timeline(chance.randint(10, 300), 10, Interval(1000, "epochs"))
    stops, kept = TrajectorySteps(spec, timeline, may_end_early=True), {0}
    for step in range(1, 500):
        if stops.next_after(step - 1) == step:
            kept.add(step)
        assert stops.up_to(step) <= kept
        kept = stops.up_to(step)
        assert len(kept) <= spec.points


def ask_to_stop_while_drawing():
    def ask(survey, *_):
        os.kill(os.getpid(), signal.SIGTERM)
        support.wait_for(survey.stop_requested)

    precede("trainer.callbacks.landscape.surfaces:SurfaceBuilder._fill", ask)


def test_a_stopped_drawing_goes_on_and_ends_the_same(tmp_path):
    (tmp_path / "key").write_bytes(bytes(range(32)))
    words = (
        *("epochs=2", "batch_size=512", "model.norm=batch", f"checkpoint.key_file={tmp_path}/key"),
        *("callbacks.landscape.size=4", "callbacks.landscape.intervals=[[0,4],[1,3,6]]"),
        *("callbacks.landscape.radius=1000", "callbacks.landscape.keep_weights=false"),
    )
    run = tmp_path / "run"
    fit(run, *words, prepare=ask_to_stop_while_drawing, status=128 + signal.SIGTERM)
    assert not (run / "landscape.json").exists()
    kept = {path.name for path in (run / "landscape").iterdir()}
    assert kept == {"grids.json", *(f"step-{n}.safetensors.enc" for n in (0, 1, 2, 3, 4, 6))}
    fit(run, "batch_size=512")
    drawn = json.loads((run / "landscape.json").read_text())
    assert drawn == json.loads((fit(tmp_path / "whole", *words).dir / "landscape.json").read_text())
    paths = [[stop["step"] for stop in surface["path"]] for surface in drawn["surfaces"]]
    assert paths == [[0, 1, 2, 3, 4], [1, 3, 6], [0, 1, 2, 3, 4, 6]]
    assert not (run / "landscape").exists() and support.summary(run)["status"] == "finished"
