"""The document around a report, and the parts that a run's page and a sweep's share."""

import base64
import hashlib
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from trainer.report.markup import Html, tag
from trainer.report.values import moment, shortened

_TONES = {"finished": "good", "failed": "bad", "stopped": "warn", "unfinished": "warn"}


def document(title: str, source: str, *content: str) -> str:
    """Wrap content in a page whose policy lets it load nothing, and run only its script."""
    style, script = (Path(__file__).with_suffix(s).read_text("utf-8") for s in (".css", ".js"))
    policy = (
        f"default-src 'none'; img-src data:; style-src '{_digest(style)}'; "
        f"script-src '{_digest(script)}'; base-uri 'none'; form-action 'none'"
    )
    footer = tag("footer", f"Written by train from {source}, {moment(time.time())}.")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<link rel="icon" href="data:,">{tag("title", shortened(title, 200))}'
        f"<style>{style}</style></head>\n<body>{tag('main', *content, footer)}\n"
        f"<script>{script}</script></body></html>\n"
    )


def _digest(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"


def badge(status: str, count: int | None = None) -> Html:
    text = shortened(status if count is None else f"{count:,} {status}", 30)
    return tag(f"span.badge.{_TONES.get(status, 'calm')}", text)


def header(title: str, status: str, description: Iterable[str]) -> Html:
    heading = tag("div.heading", tag("h1", shortened(title, 200)), badge(status))
    return tag("header", heading, tag("p", " · ".join(filter(None, description))))


def banner(tone: str, text: str) -> Html:
    return tag(f"div.banner.{tone}", tag("div", text))


def tiles(numbers: Iterable[tuple[str, str]], captions: Mapping[str, str] | None = None) -> Html:
    """Show named numbers as tiles. `captions` go under the numbers, by name."""
    under = {name: tag("dd.caption", text) for name, text in (captions or {}).items()}
    found = [
        tag("div", tag("dt", shortened(name, 60)), tag("dd", text), under.get(name, ""))
        for name, text in numbers
    ]
    return tag("dl.tiles", *found) if found else Html()
