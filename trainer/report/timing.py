"""Where the time went."""

from trainer.report.markup import Html, bar, note, section, table
from trainer.report.run_files import RunFiles
from trainer.report.values import as_number, duration, share, shortened

_PHASES = {
    "starting": "Starting",
    "compiling": "Compiling",
    "loading": "Loading",
    "training": "Training",
    "data": "Waiting for data",
    "waiting": "Waiting for peers",
    "evaluating": "Evaluating",
    "saving": "Saving",
    "recovering": "Recovering",
    "hooks": "In hooks",
}
_COLOURS = {"training": "c0", "recovering": "fault"}
_COLUMNS = [("Phase", "word"), ("Time", "number"), ("Share", "number"), ("", "gauge")]


def seconds_by_phase(files: RunFiles) -> dict[str, float]:
    found = files.json(files.run.timing)
    return {
        name: seconds
        for name in dict.fromkeys([*_PHASES, *found])
        if (seconds := as_number(found.get(name))) and seconds >= 0.0005
    }


def timing(files: RunFiles) -> Html:
    if not (phases := seconds_by_phase(files)):
        return Html()
    total, longest = sum(phases.values()), max(phases.values())
    rows = [
        [
            _PHASES.get(name, shortened(name.capitalize(), 40)),
            duration(seconds),
            share(seconds / total),
            bar(seconds / longest, _COLOURS.get(name, "rest")),
        ]
        for name, seconds in phases.items()
    ]
    remark = note(f"{duration(total)} in all, over every launch of the run.")
    return section("Where the time went", table(_COLUMNS, rows), remark)
