"""Each schedule against torch's own schedulers."""

import pytest
import torch
from pydantic import TypeAdapter
from torch.optim import lr_scheduler as torchs

from trainer.optim.schedules import build_schedule
from trainer.schema.schedule import ScheduleSpec

STEPS, STEPS_PER_EPOCH = 100, 10

# The config, and torch's scheduler for the `n` steps after the warm-up.
CASES = [
    ({"type": "constant"}, lambda o, n: torchs.ConstantLR(o, factor=1)),
    ({"type": "cosine"}, lambda o, n: torchs.CosineAnnealingLR(o, n)),
    ({"type": "cosine", "final_factor": 0.1}, lambda o, n: torchs.CosineAnnealingLR(o, n, 0.1)),
    ({"type": "linear"}, lambda o, n: torchs.PolynomialLR(o, n, power=1)),
    ({"type": "linear", "final_factor": 0.2}, lambda o, n: torchs.LinearLR(o, 1, 0.2, n)),
    ({"type": "step", "every": "3epochs", "gamma": 0.5}, lambda o, n: torchs.StepLR(o, 30, 0.5)),
    ({"type": "step", "every": 7}, lambda o, n: torchs.StepLR(o, 7, 0.1)),
    ({"type": "exponential"}, lambda o, n: torchs.ExponentialLR(o, 0.95 ** (1 / STEPS_PER_EPOCH))),
    (
        {"type": "wsd", "decay_fraction": 0.25},
        lambda o, n: torchs.SequentialLR(
            o, [torchs.ConstantLR(o, factor=1), torchs.LinearLR(o, 1, 0, n // 4)], [n - n // 4]
        ),
    ),
]


def ours(config):
    spec = TypeAdapter(ScheduleSpec).validate_python(config)
    schedule = build_schedule(spec, STEPS, STEPS_PER_EPOCH)
    return [schedule(step) for step in range(1, STEPS + 1)]


def rates(make_scheduler, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    scheduler, found = make_scheduler(optimizer, steps), []
    for _ in range(steps):
        found += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    return found


@pytest.mark.parametrize(("config", "make_scheduler"), CASES, ids=[c["type"] for c, _ in CASES])
def test_a_schedule_matches_torch(config, make_scheduler):
    assert ours(config) == pytest.approx(rates(make_scheduler, STEPS))
    warmup = rates(lambda o, n: torchs.LinearLR(o, 1 / n, 1, n - 1), 20)
    expected = warmup + rates(make_scheduler, STEPS - 20)
    assert ours(config | {"warmup": "2epochs"}) == pytest.approx(expected)
