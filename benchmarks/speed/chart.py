"""The steady speeds as an SVG of bars: a panel for each workload and number of cores."""

from collections.abc import Iterator
from statistics import median
from xml.sax.saxutils import escape

from benchmarks.speed import figures
from benchmarks.speed.figures import Rounds, rounded

_SUBJECTS = {"S": "small MLP", "M": "MLP", "C": "convolutions", "T": "GPT"}
_MARGIN, _LABELS, _PANEL, _BARS, _ROW, _HEADING = 20, 100, 185, 122, 22, 54
# It brings its own background, as a page's theme need not be the browser's.
_STYLE = """
svg { --paper: #fff; --ink: #1f2328; --soft: #59636e; --rule: #d1d9e0;
      --peer: #afb8c1; --ours: #0969da; --variant: #80bfff; --winner: #d9680f }
@media (prefers-color-scheme: dark) {
  svg { --paper: #0d1117; --ink: #e6edf3; --soft: #9198a1; --rule: #30363d;
        --peer: #59636e; --ours: #4493f8; --variant: #27568f; --winner: #f0883e } }
text { font: 12px system-ui, -apple-system, "Segoe UI", Helvetica, sans-serif; fill: var(--ink) }
.title { font-size: 15px } .title, .strong { font-weight: 600 } .soft { fill: var(--soft) }
.end { text-anchor: end } .paper { fill: var(--paper); stroke: var(--rule) }
.rule { stroke: var(--rule) } .range { stroke: var(--ink); opacity: .65 }
.peer { fill: var(--peer) } .ours { fill: var(--ours) } .variant { fill: var(--variant) }
.winner { fill: var(--winner) }
"""


def svg(results: dict) -> str:
    names = [name for name in results["flops"] if f"steady/{name}" in results]
    width = _MARGIN + _LABELS + _PANEL * max(len(names), 4)
    title = "Steps per second, as a multiple of the plain PyTorch loop's"
    legend = "Lines span the rounds. Each panel has its own scale. Orange: a peer that beats train."
    parts = [_text(_MARGIN, 32, title, "title"), _text(_MARGIN, 51, legend, "soft")]
    top = 66
    for cores in ("one", "all"):
        panels = {name: _gains(results, name, cores) for name in names}
        sides = [side for side in figures.SIDES if any(side in p for p in panels.values())]
        if not sides:
            continue
        parts.append(f'<path class="rule" d="M{_MARGIN} {top}H{width - _MARGIN}"/>')
        parts.append(_text(_MARGIN, top + 24, figures.cores_title(results, cores), "strong"))
        rows = {side: top + _HEADING + _ROW * number for number, side in enumerate(sides)}
        for side, y in rows.items():
            style = "end strong" if side == "train" else "end"
            parts.append(_text(_MARGIN + _LABELS - 10, y + 12, side, style))
        for column, (name, gains) in enumerate(panels.items()):
            left = _MARGIN + _LABELS + _PANEL * column
            parts.append(_text(left, top + 24, f"{name}: {_SUBJECTS[name]}", "strong"))
            if lead := figures.lead(results, name, cores):
                verdict = f"{rounded(median(lead))}× the fastest peer"
                parts.append(_text(left, top + 41, verdict, "soft"))
            parts += _bars(gains, left, rows)
        top += _HEADING + _ROW * len(sides) + 10
    return "\n".join([
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {top}" width="{width}">',
        f"<title>{escape(title)}</title><style>{_STYLE}</style>",
        f'<rect class="paper" x=".5" y=".5" width="{width - 1}" height="{top - 1}" rx="8"/>',
        *parts,
        "</svg>\n",
    ])  # fmt: skip


def _gains(results: dict, name: str, cores: str) -> dict[str, Rounds]:
    speeds = {side: figures.speeds(results, name, cores, side) for side in figures.SIDES}
    gains = {side: figures.ratios(found, speeds["Plain loop"]) for side, found in speeds.items()}
    return {side: gain for side, gain in gains.items() if gain}


def _bars(gains: dict[str, Rounds], left: int, rows: dict[str, int]) -> Iterator[str]:
    for side, gain in gains.items():
        scale, y = _BARS / max(map(max, gains.values())), rows[side]
        low, middle, high = (scale * pick(gain) for pick in (min, median, max))
        wins = median(figures.ratios(gains["train"], gain)) < 1
        style = "ours" if side == "train" else "variant" if side not in figures.PEERS else None
        style = style or ("winner" if wins else "peer")
        yield f'<rect class="{style}" x="{left}" y="{y}" width="{middle:.1f}" height="16" rx="2"/>'
        yield f'<path class="range" d="M{left + low:.1f} {y + 8}H{left + high:.1f}"/>'
        emphasis = "strong" if side == "train" else "soft"
        yield _text(left + high + 5, y + 12, rounded(median(gain)), emphasis)


def _text(x: float, y: float, words: str, style: str) -> str:
    return f'<text class="{style}" x="{x:.0f}" y="{y:.0f}">{escape(words)}</text>'
