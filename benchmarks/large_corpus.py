"""Time and memory for a large corpus: python -m benchmarks.large_corpus [--megabytes 2000]

It generates shards of JSON Lines under zstd. Preparing is timed with an empty cache, for all of
them and for a tenth, in CPU seconds of all its processes and on the clock. Memory is the peak of
the proportional set size (PSS), summed over all the processes of a short run that starts with an
empty cache. It includes the interpreter and the model, which is small. It needs about 1.5 times
the corpus's size on disk.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from xopen import xopen

from benchmarks.peak_memory import peak_pss

MOST_BYTES = 10**9
MOST_RATIO = 12

_WORDS = 20_000
_SENTENCES = 50_000
_PREPARE = """
import json, os, sys, time
import trainer.data.readers.text
from trainer.data import prepare
from trainer.data.columns.tokenizers import load_pretrained
from trainer.schema.data import TextSpec
spec = TextSpec(path=sys.argv[1], tokenizer=sys.argv[2])
if spec.tokenizer != "characters":
    load_pretrained(spec.tokenizer)  # for its imports
start, cpu = time.perf_counter(), sum(os.times()[:4])
prepare(spec)
print(json.dumps([sum(os.times()[:4]) - cpu, time.perf_counter() - start]))
"""


def write_corpus(folder: Path, size: int, shards: int) -> None:
    """Documents of about 2 kB, from sentences of made-up words with Zipf's frequencies."""
    draw = np.random.default_rng(0)
    letters = np.array([*"eeeettaaooiinnsshrrdlcumwfgypbvk"])
    words = np.array(["".join(draw.choice(letters, n)) for n in draw.integers(2, 9, _WORDS)])
    ranks = (_WORDS ** draw.random((_SENTENCES, 16))).astype(int) - 1
    sentences = [" ".join(row).capitalize() + "." for row in words[ranks].tolist()]
    sentences = np.array([sentence.encode() for sentence in sentences], object)
    for shard in range(shards):
        with xopen(folder / f"{shard:04}.jsonl.zst", "wb", compresslevel=1, threads=0) as file:
            written = 0
            while written < size // shards:
                drawn = sentences[draw.integers(_SENTENCES, size=(20, 39))].tolist()
                texts = (b" ".join(row[: 2 * at + 1]) for at, row in enumerate(drawn))
                written += file.write(b"".join(b'{"text": "%s"}\n' % text for text in texts))


def seconds_to_prepare(pattern: Path, tokenizer: str, cache: Path) -> list[float]:
    """CPU seconds, and seconds on the clock."""
    command = [sys.executable, "-c", _PREPARE, str(pattern), tokenizer]
    return json.loads(subprocess.check_output(command, env=os.environ | {"TRAIN_CACHE": cache}))


def peak_bytes_of_training(pattern: Path, tokenizer: str, cache: Path, steps: int) -> int:
    command = [sys.executable, "-m", "trainer", "data=text", f"data.path={pattern}"]
    command += [f"data.tokenizer={tokenizer}", "model=decoder", "model.layers=1", "model.width=32"]
    command += [f"steps={steps}", "threads=1", "sink.compile=false", f"run_dir={cache / 'run'}"]
    return peak_pss(command, os.environ | {"TRAIN_CACHE": cache})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=2000)
    parser.add_argument("--tokenizer", default="characters")
    parser.add_argument("--steps", type=int, default=200, help="0 measures no memory")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, seconds = Path(name), []
        cache, whole = folder / "cache", folder / "*.jsonl.zst"
        write_corpus(folder, options.megabytes * 10**6, shards=20)
        for pattern, part in ((folder / "000[01].jsonl.zst", 10), (whole, 1)):
            shutil.rmtree(cache, ignore_errors=True)
            seconds.append(seconds_to_prepare(pattern, options.tokenizer, cache))
            (cpu, clock), megabytes = seconds[-1], options.megabytes / part
            rate = f"{megabytes / cpu:.1f} MB a CPU second"
            print(f"{megabytes:,.0f} MB: {cpu:.1f} CPU s, {clock:.1f} s, {rate}", flush=True)
        ratios = np.divide(seconds[1], seconds[0])
        print(f"ratio: {ratios[0]:.1f} in CPU, {ratios[1]:.1f} in time (at most {MOST_RATIO})")
        print(f"from the cache: {seconds_to_prepare(whole, options.tokenizer, cache)[1]:.1f} s")
        shutil.rmtree(cache)
        peak = 0
        if options.steps:
            peak = peak_bytes_of_training(whole, options.tokenizer, cache, options.steps)
            print(f"peak memory of training: {peak / 1e9:.2f} GB (under {MOST_BYTES / 1e9:.0f})")
    return int(ratios[0] > MOST_RATIO or peak >= MOST_BYTES)


if __name__ == "__main__":
    sys.exit(main())
