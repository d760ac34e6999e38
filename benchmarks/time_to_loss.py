"""Time to a validation loss of 1.76: python benchmarks/time_to_loss.py tinyshakespeare.txt

It runs the `shakespeare` recipe with `gpt` and AdamW, and with `decoder` and Muon. Each side's
schedule ends at about the step where it gets there, and each is evaluated only then. Words after
`--` go to both, such as `threads=1`. Keep the machine otherwise idle.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

TARGET = 1.76
MOST_RATIO = 1 / 3
SIDES = {
    "gpt": ("steps=2000",),
    "decoder": ("model=decoder", "optimizer=muon", "steps=570"),
}
WAYS = {"eager": "sink.compile=false", "cold": "sink.compile=true", "warm": "sink.compile=true"}
"""`cold` compiles with an empty cache, and `warm` finds what that left."""


class Result(NamedTuple):
    loss: float
    training: float
    """Seconds in the steps."""
    command: float
    """Seconds from command to result."""


def measure(words: list[str], cache: Path) -> Result:
    """Run the recipe with these words, in a new folder beside the cache."""
    run_dir = Path(tempfile.mkdtemp(dir=cache.parent)) / "run"
    command = [sys.executable, "-m", "trainer", "+experiment=shakespeare", "eval_every=1000000"]
    start = time.perf_counter()
    done = subprocess.run(
        [*command, *words, f"run_dir={run_dir}"],
        env=os.environ | {"TRAIN_CACHE": str(cache)},
        capture_output=True,
        text=True,
    )
    seconds = time.perf_counter() - start
    if done.returncode or "compile_failed" in (run_dir / "events.jsonl").read_text():
        raise SystemExit(done.stdout + done.stderr)
    summary, timing = (
        json.loads((run_dir / f"{n}.json").read_text()) for n in ("summary", "timing")
    )
    return Result(summary["metrics"]["valid/loss"], timing["training"] + timing["data"], seconds)


def compare(way: str, words: list[str], folder: Path) -> bool:
    """Print both sides' results, and tell whether the decoder has met the target."""
    results = []
    for side, own in SIDES.items():
        results.append(found := measure([*own, WAYS[way], *words], folder / side))
        print(
            f"{way:<6}{side:<8} loss {found.loss:.4f}, training {found.training:5.1f} s, "
            f"command {found.command:5.1f} s",
            flush=True,
        )
    gpt, decoder = results
    ratio = decoder.training / gpt.training
    print(f"{way:<6}ratio: training {ratio:.3f}, command {decoder.command / gpt.command:.3f}")
    if gpt.loss > TARGET:
        print("gpt fell short of the loss, so it needs longer, and the true ratios are lower.")
    return decoder.loss <= TARGET and ratio <= MOST_RATIO


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--only", choices=["eager", "compiled"])
    given = parser.parse_args()
    ways = {"eager": ["eager"], "compiled": ["cold", "warm"], None: list(WAYS)}[given.only]
    words = [f"data.path={given.text.absolute()}", *given.words]
    with tempfile.TemporaryDirectory() as folder:
        met = [compare(way, words, Path(folder)) for way in ways]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
