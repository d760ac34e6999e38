"""Where a segmentation errs: each class's scores, and pictures under their masks."""

from collections.abc import Mapping, Sequence
from typing import Any

from trainer.report.classes import named
from trainer.report.markup import Html, bar, figure, note, table, tag
from trainer.report.values import ABSENT, number, share, shortened
from trainer.wording import printable

_VIEWS = {"picture": "Picture", "true": "True", "predicted": "Predicted", "errors": "Wrong pixels"}
_MOST_SHOWN = 12


def overlays(found: Mapping[str, Any], classes: Sequence[str]) -> list[Html]:
    masks = found["masks"]
    shown = [each for each in found.get("worst", ())[:_MOST_SHOWN] if "views" in each]
    pictures = [_example(each, masks["ranked"]) for each in shown]
    remark = note("The pictures of the lowest Dice, the median and the best.")
    return [_class_scores(masks, classes), *pictures, remark if pictures else Html()]


def _class_scores(masks: Mapping[str, Any], classes: Sequence[str]) -> Html:
    scores, colours = masks["scores"], masks["colours"]
    rows = [
        [
            tag("span", _swatch(colours[at]), name),
            share(masks["shares"][at] or 0),
            *(ABSENT if each[at] is None else number(each[at]) for each in scores.values()),
            bar(scores["dice"][at] or 0, "c0"),
        ]
        for at, name in enumerate(named(classes, len(colours))[: len(colours)])
    ]
    numbers = ((name, "number") for name in ("Pixels", *scores))
    return figure("Classes", table([("Class", "text"), *numbers, ("", "gauge")], rows))


def _swatch(colour: str | None) -> Html:
    fill = f"#{int(colour[1:], 16):06x}" if colour else "none"
    return tag(
        "svg.swatch", tag("rect", width="100%", height="100%", fill=fill), aria_hidden="true"
    )


def _example(example: Mapping[str, Any], count: int) -> Html:
    name = shortened(printable(str(example["file"])), 80)
    views = (
        tag(
            "div",
            tag("img", src=f"data:image/jpeg;base64,{example['views'][key]}", alt=title),
            title,
        )
        for key, title in _VIEWS.items()
    )
    place = f"{count + 1 - example['rank']:,d} of {count:,d}"
    return figure(
        f"{name}: Dice {number(example['dice'], 3)}, rank {place}", tag("div.views", *views)
    )
