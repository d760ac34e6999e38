"""The benchmark's results as Markdown. What was not measured is left out."""

import textwrap
from collections.abc import Iterable, Iterator
from statistics import median, quantiles

from benchmarks.speed import figures, fine_tune, split, targets
from benchmarks.speed.figures import Rounds, fastest, ratios, rounded

Row = tuple[str, dict[str, str]]
"""A title, and a cell for each workload."""


def markdown(results: dict) -> str:
    names = list(results["flops"])
    groups = {
        f"{figures.cores_title(results, cores)}, steps/s": _steady(results, cores)
        for cores in ("one", "all")
    }
    groups["Two workers, steps/s"] = _workers(results.get("workers", []))
    groups["Command to result, seconds"] = _start(results)
    lines = [_line(["", *names]), "|---" + "|--:" * len(names) + "|"]
    for heading, rows in groups.items():
        if filled := [(title, cells) for title, cells in rows if any(cells.values())]:
            lines.append(_line([f"**{heading}**", *[""] * len(names)]))
            lines += [_line([title, *(cells.get(n, "") for n in names)]) for title, cells in filled]
    notes = [
        textwrap.fill(note, 100, initial_indent="- ", subsequent_indent="  ")
        for note in _notes(results)
    ]
    parts = [textwrap.fill(_machine(results), 100), "\n".join(lines), "\n".join(notes)]
    if "lora" in results:
        parts.append(fine_tune.table(results["lora"]))
    return "\n\n".join(filter(None, parts))


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _cell(rounds: Rounds | None) -> str:
    if not rounds:
        return ""
    spread = (max(rounds) - min(rounds)) / 2 / median(rounds)
    return rounded(median(rounds)) + (f" ±{spread:.0%}" if len(rounds) > 1 else "")


def _lead_cell(rounds: Rounds | None) -> str:
    return f"**{_cell(rounds)}**{' (the peer wins)' * (median(rounds) < 1)}" if rounds else ""


def _steady(results: dict, cores: str) -> Iterator[Row]:
    names = results["flops"]
    speeds = {
        side: {name: figures.speeds(results, name, cores, side) for name in names}
        for side in figures.SIDES
    }
    for side, found in speeds.items():
        yield side.replace("train", "`train`"), {name: _cell(found[name]) for name in names}
    rate = figures.gigaflops(results, cores)
    title = f"Limit, at {median(rate):,.0f} GFLOP/s" if rate else ""
    yield title, {name: _cell(figures.limit(results, name, cores)) for name in names}
    for side in (side for side in figures.SIDES if side not in figures.PEERS):
        title = side.replace("train", "`train`")
        gains = {name: ratios(speeds[side][name], speeds["Plain loop"][name]) for name in names}
        yield f"{title} ÷ plain loop", {name: _cell(gain) for name, gain in gains.items()}
    leads = {name: _lead_cell(figures.lead(results, name, cores)) for name in names}
    yield "`train` ÷ fastest peer", leads


def _workers(entries: list[dict]) -> Iterator[Row]:
    ours, theirs = fastest(entries, ["train"]), fastest(entries, ["ddp", "ddp-compiled"])
    yield "DistributedDataParallel", {"M": _cell(theirs)}
    yield "`train`", {"M": _cell(ours)}
    yield "`train` ÷ DistributedDataParallel", {"M": _lead_cell(ratios(ours, theirs))}


def _start(results: dict) -> Iterator[Row]:
    found = {n: results[f"start/{n}"] for n in results["flops"] if f"start/{n}" in results}
    for cache in ("cold", "warm"):
        yield f"`train`, {cache} cache", {n: _cell(times[cache]) for n, times in found.items()}
    shares = {n: f"{t['compiling']:.2f}" for n, t in found.items() if "compiling" in t}
    yield "Cold less warm, over the other checkout's", shares


def _notes(results: dict) -> Iterator[str]:
    for cores in ("one", "all"):
        for name in results["flops"]:
            if (lead := figures.lead(results, name, cores)) and median(lead) < 1:
                peer, where = figures.fastest_peer(results, name, cores), cores + " core"
                where += "s" * (cores == "all")
                yield f"{peer} wins on {name} with {where}, by {1 / median(lead) - 1:.0%}."
    if entries := results.get("callbacks"):
        kept = ratios(fastest(entries, ["train"]), fastest(entries, ["bare"]))
        low, middle, high = quantiles([1 - share for share in kept], n=4)
        yield (
            f"The default callbacks cost {middle:.1%} on M: the median of {len(kept)} pairs of "
            f"turns, half of which lie between {low:.1%} and {high:.1%}."
        )
    for model, peer, times in split.step_times(results):
        yield f"Under shard 2, a step of {model} takes {_cell(times)} times as long as in {peer}."
    if entries := results.get("decoder"):
        lead = ratios(fastest(entries, ["train"]), fastest(entries, ["compiled-bf16"]))
        yield f"A 124M `decoder` makes {_cell(lead)} times the tokens of a compiled loop in bf16."
    if times := results.get("digits"):
        slower = median(times["train"]) > median(times["script"])
        yield (
            f"`train +experiment=digits` takes {_cell(times['train'])} seconds from command to "
            f"result, and the plain script {_cell(times['script'])}{': the script wins' * slower}."
        )
    yield from targets.notes(results)
    if sweep := results.get("sweep"):
        builds = "once" if sweep["builds"] == 1 else f"{sweep['builds']} times"
        yield (
            f"A sweep of that recipe over {sweep['points']} learning rates compiles {builds}, and "
            f"takes {sweep['seconds']:.0f} s with a cold cache."
        )


def _machine(results: dict) -> str:
    machine = results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    processor = f"{machine['cores']} cores of {machine['processor']} ({machine['instructions']})"
    hardware = f"{machine['gpu']} and {processor}" if machine["gpu"] else processor
    return (
        f"Measured on {hardware}, with {versions}. A cell is the median of the rounds, ± half the "
        "range from the least to the most."
    )
