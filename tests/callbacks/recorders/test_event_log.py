"""Cutting event files back, and what goes into them."""

import html
import random

import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary

from tests.callbacks.recorders.readers import board, written_steps
from trainer.callbacks.summary import values
from trainer.callbacks.summary.event_log import EventKind, EventLog


def scalar(step, tag, value):
    return Event(step=step, summary=Summary(value=values.scalars({tag: value})))


@pytest.mark.parametrize("seed", range(6))
def test_after_any_cuts_and_torn_ends_each_step_has_its_last_value(tmp_path, seed):
    chance, folder = random.Random(seed), tmp_path / "tensorboard"
    log, step, expected = EventLog(folder), 0, {}
    log.go_on_from(0)
    for attempt in range(8):
        # One rank's notes may be ahead of another's rows.
        steps = range(step + 1, step + chance.randint(2, 20))
        for tag in chance.sample(["train/loss", "gradient_norm/total"], 2):
            for step in steps:
                log.add(scalar(step, tag, attempt))
                expected[step] = attempt
        log.flush()
        if chance.random() < 0.5:
            with max(folder.iterdir()).open("ab") as file:
                file.write(chance.randbytes(chance.randint(1, 40)))
            log = EventLog(folder)
        step = chance.randint(max(step - 12, 1), step)
        log.go_on_from(step)
        expected = {at: value for at, value in expected.items() if at <= step}
        assert log.latest(EventKind.ROW) == step
    log.flush()
    assert log.size == sum(path.stat().st_size for path in folder.iterdir())
    for tag, steps in written_steps(tmp_path).items():
        assert steps == list(range(1, step + 1))
        assert {point.step: point.value for point in board(tmp_path).Scalars(tag)} == expected


def test_a_tensorboard_that_is_open_forgets_the_undone_steps(tmp_path):
    log = EventLog(tmp_path / "tensorboard")
    log.go_on_from(0)
    for step in range(1, 6):
        log.add(scalar(step, "lr", 1))
    log.flush()
    live = board(tmp_path)
    log.go_on_from(2)
    log.add(scalar(3, "lr", 2))
    log.flush()
    assert [(p.step, p.value) for p in live.Reload().Scalars("lr")] == [(1, 1), (2, 1), (3, 2)]


@pytest.mark.parametrize(
    "text", ["![x](http://127.0.0.1/x.png)", "<script>a</script>", "**b** _c_ `d`", "# e", "1. f"]
)
def test_users_text_stays_text(text):
    from tensorboard.plugin_util import markdown_to_safe_html

    [cell] = values.table("tag", [[text]]).tensor.string_val
    assert markdown_to_safe_html(cell) == f"<p>{html.escape(text)}</p>"
