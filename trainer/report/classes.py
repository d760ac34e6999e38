"""Where a classifier errs: the confusion matrix, and each class's scores."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from trainer.report.markup import Html, bar, figure, join, long_table, note, table, tag
from trainer.report.values import ABSENT, abridged, number, share, shortened
from trainer.wording import printable

Cells = Mapping[tuple[int, int], int]
"""Counts by true and predicted class."""

_MOST_DRAWN = 80
_MOST_NUMBERED = 20
_OPEN_ROWS, _MOST_ROWS = 10, 500
_LONGEST_LABEL = 26
_CLASS_COLUMNS = [
    ("Class", "text"),
    *((name, "number") for name in ("Examples", "Precision", "Recall", "F1")),
    ("", "gauge"),
]
_PAIR_COLUMNS = [("True", "text"), ("Taken for", "text"), ("Examples", "number")]


def confusion(cells: Cells, classes: Sequence[str]) -> Html:
    """Draw the confusion matrix, and each class's scores."""
    true: Counter[int] = Counter()
    predicted: Counter[int] = Counter()
    for (row, column), count in cells.items():
        true[row] += count
        predicted[column] += count
    names = named(classes, max(*true, *predicted) + 1)
    hits = [(cells.get((at, at), 0), true[at], predicted[at]) for at in range(len(names))]
    worst = sorted(range(len(names)), key=lambda at: 2 * hits[at][0] - true[at] - predicted[at])
    drawn = sorted(worst[:_MOST_DRAWN])
    remark = "Colour shows the share of a row's examples: blue if right, and red if wrong."
    if len(drawn) < len(names):
        remark += f" Of {len(names):,} classes, these are the {len(drawn)} with the most errors."
    matrix = figure("Confusion matrix", _matrix(cells, names, drawn, true), note(remark))
    if len(names) <= _MOST_NUMBERED:
        return tag("div.pair", matrix, class_scores(hits, names))
    errors = Counter({pair: count for pair, count in cells.items() if pair[0] != pair[1]})
    rows = [[names[a], names[b], number(n)] for (a, b), n in errors.most_common(_OPEN_ROWS)]
    pairs = figure("Most often confused", table(_PAIR_COLUMNS, rows)) if rows else ""
    return join([tag("div.pair", pairs, class_scores(hits, names)), matrix])


def class_scores(hits: Sequence[Sequence[int]], classes: Sequence[str]) -> Html:
    """Tabulate each class's scores, from its counts: rightly predicted, true, and predicted."""
    scored = [
        (2 * right / (true + predicted), name, right, true, predicted)
        for name, (right, true, predicted) in zip(named(classes, len(hits)), hits, strict=True)
        if true or predicted
    ]
    rows = [
        [
            name,
            number(true),
            _ratio(right, predicted),
            _ratio(right, true),
            share(f1),
            bar(f1, "c0"),
        ]
        for f1, name, right, true, predicted in sorted(scored, key=lambda row: row[0])[:_MOST_ROWS]
    ]
    return figure("Classes, weakest first", long_table(_CLASS_COLUMNS, rows, _OPEN_ROWS))


def named(classes: Sequence[str], count: int) -> list[str]:
    """Name `count` classes, by number if the run's preprocessing is lost."""
    if count > max(len(classes), 10**6):
        raise ValueError("no such class")
    names = [*classes, *map(str, range(len(classes), count))]
    return [shortened(printable(name), 80) for name in names]


def _ratio(part: int, whole: int) -> str:
    return share(part / whole) if whole else ABSENT


def _matrix(cells: Cells, names: Sequence[str], drawn: Sequence[int], true: Counter[int]) -> Html:
    numbered = len(drawn) <= _MOST_NUMBERED
    size, font = (min(max(380 // len(drawn), 26), 96), 12) if numbered else (12, 9.5)
    size = size if numbered else max(size, min(760 // len(drawn), 24))
    labels = [shortened(names[at], _LONGEST_LABEL) for at in drawn]
    longest = math.ceil(0.6 * font * max(sum(1 + (c > "\u2e7f") for c in text) for text in labels))
    upright = longest + 6 > size
    left, top, side = longest + 32, (longest if upright else font) + 30, size * len(drawn)
    place = {at: index * size for index, at in enumerate(drawn)}

    rules = "".join(f"M0 {at}h{side}M{at} 0v{side}" for at in range(0, side + 1, size))
    parts = [tag("rect.ground", width=side, height=side)]
    for (row, column), count in cells.items():
        if count and row in place and column in place:
            x, y, portion = place[column], place[row], count / true[row]
            # Errors are few, and would be too pale to see on the same scale.
            depth = 0.15 + 0.85 * (portion if row == column else math.sqrt(portion))
            hint = tag("title", f"{names[row]} taken for {names[column]}: {count:,}")
            style = "rect.c0" if row == column else "rect.fault"
            box = {"x": x, "y": y, "width": size, "height": size, "fill_opacity": round(depth, 2)}
            parts.append(tag(style, hint, **box))
            if numbered:
                text = abridged(count, 2) if count >= 10 ** (size // 9) else number(count)
                style = "text.count.inverse" if depth > 0.6 else "text.count"
                parts.append(tag(style, text, x=x + size / 2, y=y + size / 2, dy="0.35em"))
    parts.append(tag("path.rules", d=rules))
    for at, label in zip(drawn, labels, strict=True):
        middle = place[at] + size / 2
        parts.append(tag("text.y", label, x=-6, y=middle, dy="0.35em"))
        if upright:
            parts.append(tag("text", label, x=6, y=middle, dy="0.35em", transform="rotate(-90)"))
        else:
            parts.append(tag("text.x", label, x=middle, y=-7))
    parts.append(tag("text.x.title", "predicted", x=side / 2, y=12 - top))
    parts.append(tag("text.x.title", "true", x=-side / 2, y=12 - left, transform="rotate(-90)"))
    drawing = tag(
        f"svg.matrix.{'numbered' if numbered else 'dense'}",
        *parts,
        viewBox=f"{-left} {-top} {left + side + 1} {top + side + 1}",
        width=left + side + 1,
        font_size=font,
        role="img",
        aria_label="Confusion matrix",
    )
    return tag("div.scroll", drawing)
