"""The held-out examples on which the result errs most."""

from collections.abc import Mapping, Sequence
from typing import Any

from trainer.report.markup import Html, figure, table, tag
from trainer.report.values import ABSENT, number, share, shortened

_MOST_ROWS = 20


def worst(errors: Sequence[Mapping[str, Any]], names: Sequence[str], unit: str) -> Html:
    """Tabulate the errors. `names` are the classes', and `unit` is what numbers an example."""
    if not (errors := errors[:_MOST_ROWS]):
        return Html()

    def spelled(value: Any) -> str:
        if isinstance(value, list):
            return shortened("; ".join(names[at] for at in value), 200) or ABSENT
        return names[value] if names else number(value, 6)

    kind = "text" if names else "number"
    columns = {
        (unit, "text"): [_place(each) for each in errors],
        ("True", kind): [spelled(each["true"]) for each in errors],
        ("Predicted", kind): [spelled(each["predicted"]) for each in errors],
    }
    if "probability" in errors[0]:
        columns["True class's probability", "number"] = [share(e["probability"]) for e in errors]
    elif not names:
        columns["Error", "number"] = [number(each["predicted"] - each["true"]) for each in errors]
    rows = zip(*columns.values(), strict=True)
    return figure("Worst errors", tag("div.worst", table([*columns], rows)))


def _place(error: Mapping[str, Any]) -> str:
    line = f"{error['line']:d}"
    return f"{line} of {shortened(str(error['file']), 60)}" if "file" in error else line
