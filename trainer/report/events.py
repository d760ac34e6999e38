"""What happened in a run, in order."""

from collections.abc import Sequence

from trainer.report.markup import Html, explained, folded, note, section, table, tag
from trainer.report.run_files import RunFiles
from trainer.report.values import ABSENT, as_number, duration, number, shortened, spelled
from trainer.rundir.logs import Row
from trainer.schema.secrets import masked
from trainer.wording import counted

_ROUTINE = {"worker_ready", "worker_started", "checkpoint_saved", "checkpoint_mirrored", "injected"}
_TONES = {
    **dict.fromkeys(["fault", "failed"], "bad"),
    **dict.fromkeys(["callback_failed", "straggler"], "warn"),
    **dict.fromkeys(["recovered", "finished"], "good"),
}
_COLUMNS = [("After", "number"), ("Step", "number"), ("Event", "word"), ("What happened", "text")]
_OPEN_ROWS, _MOST_ROWS = 12, 200


def describe_event(event: Row) -> str:
    """Describe an event, of a known kind or not, in a sentence or two."""
    name, step = event["event"], number(event.get("step"))
    if name == "config_changed":
        key = str(event.get("key"))
        before, after = event.get("old"), event.get("new")
        if isinstance(before, dict) and after is None:
            return f"Turned {key} off."
        if isinstance(after, dict) and before is None:
            return f"Turned {key} on."
        old, new = (spelled(masked(key, event.get(side))) for side in ("old", "new"))
        return f"Changed {key} from {old} to {new}."
    if message := event.get("message"):
        return str(message).removeprefix("Fault: ")
    if name == "checkpoint_saved":
        return f"Saved the checkpoint of step {step}."
    if name == "exported":
        return f"Exported the weights to {event.get('path')}."
    if name in ("finished", "failed", "stopped"):
        reason = str(event.get("reason") or "").partition("\n")[0].rstrip(".")
        return f"{name.capitalize()} after step {step}{f': {reason}' if reason else ''}."
    return ", ".join(
        f"{key} {number(value) if isinstance(value, float) else spelled(masked(key, value), 80)}"
        for key, value in event.items()
        if key not in ("time", "event", "step") and value is not None
    )


def events(files: RunFiles) -> Html:
    notable = [event for event in files.events if event["event"] not in _ROUTINE]
    if all(event["event"] == "finished" for event in notable):
        return Html()
    began = as_number(files.events[0].get("time"))
    kept = notable
    if len(notable) > _MOST_ROWS:
        kept = notable[: _MOST_ROWS // 2] + notable[-_MOST_ROWS // 2 :]
    content = [_table(kept[:_OPEN_ROWS], began)]
    if later := kept[_OPEN_ROWS:]:
        content.append(folded(counted(len(later), "later event"), _table(later, began)))
    remarks = []
    if left_out := len(notable) - len(kept):
        remarks.append(f"events.jsonl has {left_out:,} more between the first and the last.")
    if injected := sum(event["event"] == "injected" for event in files.events):
        remarks.append(
            f"Injected on purpose, by fault_tolerance.inject: {counted(injected, 'fault')}."
        )
    return section("Events", *content, note(" ".join(remarks)))


def _table(rows: Sequence[Row], began: float | None) -> Html:
    return tag("div.events", table(_COLUMNS, (_cells(event, began) for event in rows)))


def _cells(event: Row, began: float | None) -> list[str]:
    name, at = event["event"], as_number(event.get("time"))
    text = describe_event(event)
    for key in ("reason", "stack") if name == "fault" else ():
        if (detail := str(event.get(key) or "")).rstrip(".") not in text:
            text += f"\n{detail}"
    return [
        ABSENT if at is None or began is None else duration(max(at - began, 0)),
        number(event.get("step")),
        tag(f"span.badge.{_TONES.get(name, 'calm')}", shortened(name.replace("_", " "), 30)),
        explained(text),
    ]
