"""HTML in which whatever is not `Html` is text, so that no name from a file can become markup."""

import html
import re
from collections.abc import Iterable, Sequence

from trainer.report.values import shortened
from trainer.schema.secrets import without_credentials
from trainer.wording import without_controls

# Half a surrogate pair cannot be encoded, and a direction override would reorder its neighbours.
_UNSHOWABLE = dict.fromkeys(
    [*range(0xD800, 0xE000), *range(0x202A, 0x202F), *range(0x2066, 0x206A)], "\ufffd"
)
_HARMLESS = re.compile(r"[\w .,%-]*", re.ASCII)
_END_OF_SENTENCE = re.compile(r"\n|(?<=\.) (?=[A-Z])")
_LONGEST_DETAILS = 3000


class Html(str):
    """Markup that this package has made."""

    __slots__ = ()


def escape(text: str) -> Html:
    if isinstance(text, Html):
        return text
    if _HARMLESS.fullmatch(text):  # as most of a page is
        return Html(text)
    shown = without_controls(without_credentials(text)).translate(_UNSHOWABLE)
    return Html(html.escape(shown))


def join(parts: Iterable[str]) -> Html:
    return Html("".join(map(escape, parts)))


def tag(element: str, /, *children: str, **attributes: str | float | None) -> Html:
    """Make an element. `element` may name classes, as in `p.note`; `data_x=` becomes `data-x=`."""
    name, *classes = element.split(".")
    if classes:
        attributes["class"] = " ".join(classes)
    spelled = "".join(
        f' {key.replace("_", "-")}="{escape(value) if isinstance(value, str) else value}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{name}{spelled}>{join(children)}</{name}>")


def note(text: str) -> Html:
    return tag("p.note", text) if text else Html()


def section(title: str, *content: str) -> Html:
    """Make a titled section, or nothing if there is no content."""
    return tag("section", tag("h2", title), *content) if any(content) else Html()


def figure(title: str, *content: str) -> Html:
    return tag("figure", tag("figcaption", tag("h3", title)), *content)


def table(columns: Sequence[tuple[str, str]], rows: Iterable[Sequence[str]]) -> Html:
    """Make a table. Each column is a heading and a CSS class."""
    head = tag("tr", *(tag(f"th.{kind}", heading, scope="col") for heading, kind in columns))
    body = (
        tag("tr", *(tag(f"td.{kind}", cell) for cell, (_, kind) in zip(row, columns, strict=True)))
        for row in rows
    )
    return tag("div.scroll", tag("table", tag("thead", head), tag("tbody", *body)))


def folded(summary: str, *content: str, unfolded: bool = False) -> Html:
    return tag("details", tag("summary", summary), *content, open="" if unfolded else None)


def long_table(
    columns: Sequence[tuple[str, str]], rows: Sequence[Sequence[str]], open_rows: int
) -> Html:
    """Make a table of the first `open_rows`, with the others folded under it."""
    rest = rows[open_rows:]
    more = folded(f"The next {len(rest):,}", table(columns, rest)) if rest else ""
    return join([table(columns, rows[:open_rows]), more])


def explained(text: str, unfolded: bool = False) -> Html:
    """Show a reason's first sentence, and fold the rest. Of a long stack, the end is kept."""
    first, *rest = _END_OF_SENTENCE.split(text.strip(), maxsplit=1)
    more = (folded("Details", tag("pre", t[-_LONGEST_DETAILS:]), unfolded=unfolded) for t in rest)
    return join([shortened(first, 400), *more])


def percent(fraction: float) -> str:
    """Spell a fraction as an SVG coordinate."""
    return f"{100 * fraction:.2f}%"


def bar(share: float, colour: str) -> Html:
    filled = tag(f"rect.{colour}", width=percent(min(max(share, 0), 1)), height="100%", rx=2)
    return tag("svg.meter", filled, aria_hidden="true")
