"""A profiler that is turned on at a resume."""

import pytest

from trainer.callbacks.output_folder import OutputFolder
from trainer.callbacks.profiler.trace_writer import TraceWriter
from trainer.schema.callbacks.monitors import ProfilerSpec


@pytest.mark.parametrize(
    ("step", "trace", "missed"),
    [(6, None, False), (7, None, True), (40, "5-7", False), (40, "1-2", True)],
)
def test_steps_that_passed_without_a_trace_are_told_of(step, trace, missed, tmp_path):
    told = []

    def emit(event, **fields):
        told.append(fields["message"])

    if trace:
        (tmp_path / f"rank-0-steps-{trace}.json").touch()
    writer = TraceWriter(
        ProfilerSpec(start=5, steps=3), OutputFolder(tmp_path, "profiler", emit), emit
    )
    writer.on_start(step, 100)
    assert [f"callbacks.profiler.start above {step}" in text for text in told] == [True] * missed
