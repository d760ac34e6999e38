"""Run all that needs a GPU, in parts of under ten minutes: make gpu, or make gpu ARGS=PART.

It needs no network. Each part's outcome is added to one file as the part ends, so the parts can
run on machines that are lent one after another.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 560
"""A part is stopped then, and has a little longer to end its processes."""
FIGURES = "FIGURES"
"""In a command, it stands for a file of JSON that the part writes."""

_TESTS = "pytest", "tests/gpu/test_cuda.py", "-q", "--tb=short", "-k"
_SPEED = "benchmarks.speed", "--device=cuda", "--cores=all", "--rounds=3", "--output", FIGURES
_STEADY = *_SPEED, "--sections=steady", "--peers", "plain", "tuned", "compiled", "--workloads"
PARTS = {
    "eager-tests": (*_TESTS, "change_no_bit and not compiled"),
    "compiled-tests": (*_TESTS, "change_no_bit and compiled"),
    "other-tests": (*_TESTS, "not change_no_bit"),
    "drill": ("trainer", "+experiment=digits", "mode=drill", "device=cuda"),
    "dense": (*_STEADY, "S", "M"),
    "deep": (*_STEADY, "C", "T"),
    "decoder": (*_SPEED, "--sections=decoder"),
}


def run_part(words: tuple[str, ...], seconds: float = SECONDS) -> dict:
    """Run a module. Returns whether it passed, its time, the end of its output and its figures."""
    with tempfile.TemporaryDirectory(prefix="gpu-") as folder:
        figures, log = Path(folder, "figures.json"), Path(folder, "log")
        command = [sys.executable, "-m", *(str(figures) if w == FIGURES else w for w in words)]
        began, status = time.monotonic(), None
        with log.open("w") as output:
            part = subprocess.Popen(
                command, cwd=ROOT, stdout=output, stderr=output, process_group=0
            )
        try:
            status = part.wait(seconds)
        except subprocess.TimeoutExpired:
            pass
        finally:
            _end(part)
        return {
            "outcome": {0: "passed", None: "out of time"}.get(status, "failed"),
            "seconds": round(time.monotonic() - began),
            "output": log.read_text(errors="replace")[-20_000:].splitlines(),
            "figures": json.loads(figures.read_text()) if figures.exists() else None,
        }


def _end(part: subprocess.Popen) -> None:
    if part.poll() is None:
        os.killpg(part.pid, signal.SIGINT)  # at which each part ends what it has started
        try:
            part.wait(20)
        except subprocess.TimeoutExpired:
            os.killpg(part.pid, signal.SIGKILL)
            part.wait()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--output", type=Path, default=Path("runs/gpu.json"))
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)}; choose from {', '.join(PARTS)}")
    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU")
    machine = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    options.output.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(options.output.read_text()) if options.output.exists() else {}
    names = options.parts or list(PARTS)
    for name in names:
        results[name] = result = machine | run_part(PARTS[name])
        options.output.write_text(json.dumps(results, indent=1) + "\n")
        print(*result["output"][-25:], sep="\n")
        print(f"{name}: {result['outcome']} after {result['seconds']} s\n", flush=True)
    print(f"Written to {options.output}")
    return int(any(results[name]["outcome"] != "passed" for name in names))


if __name__ == "__main__":
    sys.exit(main())
