"""Charts as SVG. All is placed in percent, so they fill any width, and text keeps its size."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from trainer.report.axes import ChartAxis
from trainer.report.markup import Html, join, percent, tag
from trainer.report.series import Point

GRID = 10_000
"""The width and height of the plot, in the units of a path."""


@dataclass(frozen=True)
class Line:
    name: str
    colour: str
    points: Sequence[Point]


@dataclass(frozen=True)
class Chart:
    """Draws SVG elements at the places that two axes give to values."""

    x: ChartAxis
    y: ChartAxis

    def across(self, x: float) -> str:
        return percent(self.x.place(x))

    def down(self, y: float) -> str:
        return percent(1 - self.y.place(y))

    def stretched(self, *content: str) -> Html:
        """Wrap content in a layer in the units of `GRID`, cut off at the plot's edges."""
        return tag("svg.layer", *content, viewBox=f"0 0 {GRID} {GRID}", preserveAspectRatio="none")

    def path(self, points: Iterable[Point], style: str, name: str | None = None) -> Html:
        across, up = self.x.place, self.y.place
        corners = (f"{GRID * across(x):.0f} {GRID * (1 - up(y)):.0f}" for x, y in points)
        return self.stretched(tag(f"path.{style}", d=Html("M" + "L".join(corners)), data_name=name))

    def dots(self, points: Iterable[Point], style: str, radius: float) -> Html:
        circles = (
            f'<circle cx="{self.across(x)}" cy="{self.down(y)}" r="{radius}"/>' for x, y in points
        )
        return tag(f"g.{style}", Html("".join(circles)))

    def dot(self, point: Point, style: str, radius: float, hint: str) -> Html:
        x, y = self.across(point[0]), self.down(point[1])
        return tag(f"circle.{style}", tag("title", hint), cx=x, cy=y, r=radius)

    def upright(self, x: float, style: str) -> Html:
        """Draw a vertical line at `x`."""
        return tag(f"line.{style}", x1=self.across(x), x2=self.across(x), y1=0, y2="100%")

    def band(self, start: float, end: float, style: str) -> Html:
        width = percent(min(self.x.place(end), 1) - self.x.place(start))
        return tag(f"rect.{style}", x=self.across(start), width=width, height="100%")

    def draw(
        self,
        *content: str,
        description: str,
        x_title: str,
        y_title: str = "",
        shape: str = "plain",
        readable: Sequence[Line] = (),
    ) -> Html:
        """Frame `content` with axes and titles. The pointer reads values off `readable` lines."""
        frame = [tag("line.base", x1=0, x2="100%", y1="100%", y2="100%")]
        for value, text in self.y.ticks:
            y = self.down(value)
            frame += [tag("line.level", x1=0, x2="100%", y1=y, y2=y)]
            frame += [tag("text.y", text, x=-8, y=y, dy="0.35em")]
        for value, text in self.x.ticks:
            x = self.across(value)
            frame += [tag("line.base.tick", x1=x, x2=x, y1="100%", y2="101.5%")]
            frame += [tag("text.x", text, x=x, y="100%", dy=18)]
        frame += [tag("text.x.title", x_title, x="50%", y="100%", dy=36)]
        y_title = ", ".join(filter(None, [y_title, "log scale" * self.y.log]))
        frame += [tag("text.title", y_title, x=-44, y=-12)] if y_title else []
        plot = tag("svg.plot", *frame, *content, role="img", aria_label=description)
        return tag(f"div.chart.{shape}", plot, data_lines=self._readings(readable))

    def _readings(self, lines: Sequence[Line]) -> str | None:
        if not lines:
            return None
        readings = [
            {
                "name": line.name,
                "colour": line.colour,
                "steps": [round(x) for x, _ in line.points],
                "values": [float(f"{y:.5g}") for _, y in line.points],
            }
            for line in lines
            if line.points
        ]
        axes = {"x": [self.x.low, self.x.high], "y": [self.y.low, self.y.high], "log": self.y.log}
        return json.dumps(axes | {"lines": readings}, separators=(",", ":"))


def legend(entries: Iterable[tuple[str, str]]) -> Html:
    """Draw a legend from pairs of a name and its key's style."""
    return tag("ul.legend", join(tag("li", tag(f"i.key.{style}"), name) for name, style in entries))
