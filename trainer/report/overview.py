"""The top of a run's page: how it ended, and its numbers."""

from collections.abc import Iterator

from trainer.report.baseline import baseline_scores, legend, verdict
from trainer.report.markup import Html, explained, join, note, tag
from trainer.report.page import banner, header, tiles
from trainer.report.record import Record
from trainer.report.timing import seconds_by_phase
from trainer.report.values import (
    abridged,
    as_list,
    as_mapping,
    as_number,
    duration,
    number,
    share,
    shortened,
)
from trainer.wording import counted

_RESUMING = "Give its directory as run_dir to resume it."
_UNENDED = {
    "running": "The run has not ended.",
    "unfinished": "The run has no summary, and has written nothing lately: it was probably killed. "
    + _RESUMING,
}


def overview(record: Record) -> Html:
    status, reason = record.status, str(record.summary.get("reason") or "")
    parts = [header(record.name, status, _description(record))]
    if status == "failed":
        parts.append(banner("bad", explained(reason or "The run failed.", unfolded=True)))
    elif status == "stopped":
        parts.append(banner("calm", f"Stopped by {reason or 'request'}. {_RESUMING}"))
    elif status in _UNENDED:
        parts.append(banner("calm", _UNENDED[status]))
    inexact = as_list(record.summary.get("inexact_reasons"))
    parts += [banner("warn", f"Not exact: {why}.") for why in inexact[:10]]
    if shortfall := verdict(record.summary):
        parts.append(banner("warn", shortfall))

    goal = record.goal.metric
    names = sorted(record.metrics, key=lambda name: (name.endswith("/loss"), name != goal))
    age = "" if status == "finished" else "latest "
    scores = [(age + name, number(record.metrics[name])) for name in names[:24]]
    trivial = baseline_scores(record.summary).items()
    parts.append(
        tiles(scores, {age + name: f"baseline {number(value)}" for name, value in trivial})
    )
    facts = (tag("div", tag("dt", name), tag("dd", value)) for name, value in _facts(record))
    parts.append(tag("dl.facts", *facts))
    remarks = [f"It ended early: {reason}."] if status == "finished" and reason else []
    if as_number(step := record.summary.get("result_step")) not in (None, record.steps):
        remarks.append(f"The result is the best weights, of step {number(step)}.")
    return join([*parts, note(" ".join([*remarks, *legend(record.summary)]))])


def _description(record: Record) -> list[str]:
    parts = [str(record.setting("task.type") or "").replace("_", " ")]
    by_folders = record.setting("data.type") == "images" and not record.setting("data.label")
    if (column := record.label.get("column")) and not by_folders:
        parts[0] += f" of “{shortened(str(column), 60)}”"
    if model := record.setting("model.name") or record.setting("model.type"):
        parts.append(shortened(str(model), 60))
    if (precision := record.setting("precision.type")) in ("bf16", "fp16"):
        parts.append(precision)
    if examples := as_number(record.preprocessing.get("examples")):
        parts.append(counted(int(examples), "training example"))
    if classes := len(record.classes):
        parts.append(f"{classes:,} classes")
    workers, nodes = (as_number(record.setting(f"parallel.{key}")) for key in ("workers", "nodes"))
    if workers:
        device = str(record.setting("device")).upper()
        parts.append(f"{counted(int(workers * (nodes or 1)), 'worker')} on {device}")
    return parts


def _facts(record: Record) -> Iterator[tuple[str, str]]:
    summary, names = record.summary, [event["event"] for event in record.events]
    yield "Steps", number(record.steps)
    if (epochs := record.series.get("epoch")) and epochs.values:
        yield "Epochs", number(epochs.values[-1])
    if seconds := sum(seconds_by_phase(record).values()):
        yield "Time", duration(seconds)
    if speed := as_number(summary.get("steps_per_second")):
        yield "Steps a second", number(speed, 3)
    if (goodput := as_number(summary.get("goodput"))) is not None:
        yield "Goodput", share(goodput)
    yield "Faults", number(names.count("fault") or summary.get("faults", 0))
    yield "Saves", number(names.count("checkpoint_saved"))
    if skipped := as_list(summary.get("skipped_steps")):
        yield "Skipped steps", number(len(skipped))
    if isinstance(exact := summary.get("exact"), bool):
        yield "Exact", "yes" if exact else "no"
    flops = as_mapping(summary.get("flops"))
    for key, name in (("model_flops", "Model FLOPs"), ("hardware_flops", "Hardware FLOPs")):
        if count := as_number(flops.get(key)):
            yield name, f"{abridged(count)}/step"
    for key in ("mfu", "hfu"):
        if (fraction := as_number(flops.get(key))) is not None:
            yield key.upper(), share(fraction)
