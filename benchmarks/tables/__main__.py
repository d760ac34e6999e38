"""Test loss and CPU time of `train`, given only a file and its label, beside boosted trees.

    python -m benchmarks.tables FOLDER                      # three splits of up to 5,000 rows
    python -m benchmarks.tables FOLDER adult --rows 0 --seeds 0              # a whole table
    python -m benchmarks.tables FOLDER concrete -- model.width=256           # other keys

FOLDER holds the public tables. Each result is appended to `--results`, and what is there already
is not measured again: after a change to the model, delete the lines of `train`.
"""

import argparse
import json
import sys
import tempfile
from itertools import product
from pathlib import Path
from statistics import mean

from benchmarks.tables.catalog import catalog, read, unseen, write_split
from benchmarks.tables.measure import OURS, Score, measure
from benchmarks.tables.peers import PEERS

Results = dict[tuple[str, str, int, int], Score]
"""By contender, table, most rows and seed."""


def load(path: Path) -> Results:
    lines = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return {tuple(line["of"]): Score(line["loss"], line["seconds"]) for line in lines}


def describe(name: str, scores: dict[str, list[Score]]) -> str:
    """A table's line: each contender's mean loss and CPU seconds, and ours over CatBoost's."""
    means = {each: Score(*map(mean, zip(*got, strict=True))) for each, got in scores.items() if got}
    cells = [
        f"{means[each].loss:.5g} in {means[each].seconds:.0f} s" if each in means else ""
        for each in scores
    ]
    ours = next(iter(scores))
    both = {ours, "catboost"} <= set(means)
    change = f"{means[ours].loss / means['catboost'].loss - 1:+.1%}" if both else ""
    return f"| {' | '.join([name, *cells, change])} |"


def main() -> None:
    arguments = sys.argv[1:]
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("tables", nargs="*", help="by default, all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--rows", type=int, default=5000, help="most training rows; 0 for all")
    parser.add_argument("--run", nargs="*", choices=[OURS, *PEERS], default=[OURS, *PEERS])
    parser.add_argument("--results", type=Path, default=Path("runs/tables.jsonl"))
    options, overrides = parser.parse_intermixed_args(arguments[:cut]), arguments[cut + 1 :]
    tables = catalog(options.folder)
    if unknown := set(options.tables) - set(tables):
        parser.error(f"no such table: {', '.join(sorted(unknown))}")
    names = options.tables or list(tables)
    titles = {OURS: " ".join([OURS, *overrides])} | {peer: peer for peer in PEERS}

    options.results.parent.mkdir(parents=True, exist_ok=True)
    for name, seed, contender in product(names, options.seeds, options.run):
        table, key = tables[name], (titles[contender], name, options.rows, seed)
        if key in load(options.results) or (contender == "lightgbm" and table.texts):
            continue
        with tempfile.TemporaryDirectory() as scratch:
            frame = read(table, options.folder, seed)
            files = write_split(frame, seed, options.rows, Path(scratch))
            line = json.dumps({"of": key, **measure(contender, table, files, overrides)._asdict()})
        with options.results.open("a") as file:
            file.write(line + "\n")
        print(line, file=sys.stderr)

    results = load(options.results)
    for heading, hidden in (("tuned on", False), ("not tuned on", True)):
        print(f"\n| {heading} | {' | '.join(titles.values())} | against CatBoost |")
        print("|---|--:|--:|--:|--:|")
        for name in (name for name in names if (name in unseen(tables)) == hidden):
            scores = {}
            for title in titles.values():
                keys = [(title, name, options.rows, seed) for seed in options.seeds]
                scores[title] = [results[key] for key in keys] if set(keys) <= set(results) else []
            print(describe(name, scores))


if __name__ == "__main__":
    main()
