"""The `shakespeare` recipe, at its full size, follows one worker under each layout."""

import pytest

from tests import support
from tests.launcher import fit
from tests.parallel.ranks import LAYOUTS
from tests.support import logged

pytestmark = pytest.mark.slow

STEPS = 60
# Adam hides a gradient of the wrong scale, and so would clipping.
# At a rate of 0.1, SGD is unstable here, and magnifies any rounding.
SGD = ("optimizer=sgd", "optimizer.lr=0.01", "optimizer.momentum=0.9", "optimizer.clip_norm=null")
OPTIMIZERS = {"adamw": (), "sgd": SGD}


def losses(run, *words):
    text = support.shared("data/tinyshakespeare.txt")
    recipe = ["+experiment=shakespeare", f"data.path={text}", "data.valid=0.002", "model.dropout=0"]
    plain = ["device=cpu", "threads=1", "sink.compile=false", "fault_tolerance.spares=0"]
    fit(run, *recipe, *plain, f"steps={STEPS}", "schedule.warmup=10", "log_every=1", *words)
    return [loss for name in ("train/loss", "valid/loss") for _, loss in logged(run, name)]


@pytest.fixture(scope="module", params=OPTIMIZERS)
def alone(request, tmp_path_factory):
    words = OPTIMIZERS[request.param]
    found = losses(tmp_path_factory.mktemp("alone") / "run", *words)
    assert len(found) == STEPS + 1 and found[-1] < found[0] - 0.5
    return words, found


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_loss_follows_one_worker(alone, layout, tmp_path):
    words, expected = alone
    found = losses(tmp_path / "run", *words, *LAYOUTS[layout])
    worst = max(abs(a - b) for a, b in zip(found, expected, strict=True))
    print(f"{layout}: at most {worst:.1e} off, from {expected[0]:.3f} to {expected[-1]:.3f}")
    assert worst <= 2e-4
