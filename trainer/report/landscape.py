"""Loss surfaces, with the run's path on them.

A surface is a grey picture with a pixel for each point. The browser smooths it as it enlarges it,
and a filter cuts the greys into coloured bands: contours, whose size no roughness can inflate.
"""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image

from trainer.report import axes
from trainer.report.chart import GRID, Chart, legend
from trainer.report.markup import Html, figure, join, note, percent, section, tag
from trainer.report.run_files import RunFiles
from trainer.report.values import as_list, as_number, number, share, shortened

_MOST_SURFACES = 9
_MOST_STOPS = 200
_BANDS = 14
_WIDEST_RATIO = 1e5
"""The colour scale's range. A loss that all but vanishes in a corner would use up the colours."""
_LOW_TO_HIGH = [(24, 42, 98), (33, 102, 160), (62, 164, 176), (164, 214, 184), (248, 246, 214)]


def landscape(files: RunFiles) -> Html:
    drawn = files.json(files.run.landscape)
    surfaces = as_list(drawn.get("surfaces"))[:_MOST_SURFACES]
    if not surfaces:
        return Html()
    figures = (_surface(surface, f"bands-{at}") for at, surface in enumerate(surfaces))
    remark = (
        "The loss of training examples on a plane through the weights. The path is projected on "
        "the plane, so the loss at one of its dots can differ from the colour under it."
    )
    step, title = as_number(drawn.get("step")), "Loss landscape"
    if step is not None and step < files.steps:
        title += f", as of step {number(step)}"
        remark += " The run was trained further after this was drawn."
    return section(title, tag("div.pair.even", *figures), note(remark))


def _surface(surface: Mapping[str, Any], filter_id: str) -> Html:
    xs, ys = surface["x"], surface["y"]
    losses = [[as_number(loss) for loss in row] for row in reversed(surface["loss"])]
    if {len(row) for row in losses} != {len(xs)} or len(losses) != len(ys):
        raise ValueError("the surface is not a grid")
    finite = [loss for row in losses for loss in row if loss is not None]
    low, high = min(finite, default=0), max(finite, default=1)
    scale = axes.linear(low, high)
    if 0 <= 5 * low < high and (floor := max(low, high / _WIDEST_RATIO)):
        scale = axes.logarithmic(floor, high, 0)
        losses = [[None if loss is None else max(loss, floor) for loss in row] for row in losses]
    chart = Chart(axes.linear(xs[0], xs[-1]), axes.linear(ys[0], ys[-1]))
    # A point lies at the middle of its pixel.
    wide, tall = GRID / max(len(xs) - 1, 1), GRID / max(len(ys) - 1, 1)
    picture = tag(
        "image",
        href=Html(f"data:image/png;base64,{base64.b64encode(_png(losses, scale)).decode()}"),
        x=-wide / 2,
        y=-tall / 2,
        width=GRID + wide,
        height=GRID + tall,
        preserveAspectRatio="none",
    )
    kind = "principal direction" if surface.get("kind") == "pca" else "random direction"
    titles = [f"first {kind}", f"second {kind}"]
    for at, explained in enumerate(as_list(surface.get("explained"))[:2]):
        titles[at] += f", {share(explained)} of variance" if as_number(explained) else ""
    title = shortened(str(surface.get("title") or "Loss"), 120)
    path = _path(chart, as_list(surface.get("path")))
    drawn = chart.draw(
        _filter(filter_id),
        tag("g", chart.stretched(picture), filter=f"url(#{filter_id})"),
        path,
        description=title,
        x_title=titles[0],
        y_title=titles[1],
        shape="square",
    )
    keys = legend([("the run's path", "trail"), ("its end", "end")]) if path else ""
    return figure(title, keys, drawn, _colour_scale(scale))


def _path(chart: Chart, stops: Sequence[Mapping[str, Any]]) -> Html:
    stops = [stop for stop in stops if None not in (as_number(stop["x"]), as_number(stop["y"]))]
    if not stops:
        return Html()
    stops = [*stops[: -1 : math.ceil(len(stops) / _MOST_STOPS)], stops[-1]]
    dots = [
        chart.dot(
            (stop["x"], stop["y"]),
            "end" if stop is stops[-1] else "stop",
            5 if stop is stops[-1] else 2.8,
            f"step {number(stop.get('step'))}, loss {number(stop.get('loss'))}",
        )
        for stop in stops
        if 0 <= chart.x.place(stop["x"]) <= 1 and 0 <= chart.y.place(stop["y"]) <= 1
    ]
    return join([chart.path([(stop["x"], stop["y"]) for stop in stops], "line.trail"), *dots])


def _colours() -> list[list[float]]:
    colours = []
    for band in range(_BANDS):
        at, part = divmod(band / (_BANDS - 1 + 1e-9) * (len(_LOW_TO_HIGH) - 1), 1)
        pairs = zip(_LOW_TO_HIGH[int(at)], _LOW_TO_HIGH[int(at) + 1], strict=True)
        colours.append([a + (b - a) * part for a, b in pairs])
    return colours


def _filter(name: str) -> Html:
    channels = [
        tag(
            f"feFunc{channel}", type="discrete", tableValues=" ".join(f"{v / 255:.3f}" for v in row)
        )
        for channel, row in zip("RGB", zip(*_colours(), strict=True), strict=True)
    ]
    transfer = tag("feComponentTransfer", *channels)
    return tag("filter", transfer, id=name, color_interpolation_filters="sRGB")


def _colour_scale(scale: axes.ChartAxis) -> Html:
    parts = [
        tag(
            "rect",
            x=percent(band / _BANDS),
            width=percent(1 / _BANDS),
            height=8,
            fill="#" + bytes(map(round, colour)).hex(),
        )
        for band, colour in enumerate(_colours())
    ]
    parts += [tag("text.x", text, x=percent(scale.place(at)), y=22) for at, text in scale.ticks]
    return tag("div.scale", tag("svg", tag("text.y.title", "loss", x=-8, y=8), *parts))


def _png(losses: Sequence[Sequence[float | None]], scale: axes.ChartAxis) -> bytes:
    """Encode losses as a grey PNG, which is transparent where the loss is not finite."""
    pixels = bytearray()
    for row in losses:
        for loss in row:
            pixels.extend((255, 0) if loss is None else (round(255 * scale.place(loss)), 255))
    file = io.BytesIO()
    Image.frombytes("LA", (len(losses[0]), len(losses)), pixels).save(file, "PNG")
    return file.getvalue()
