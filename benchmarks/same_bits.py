"""Whether eager runs give the bits of another version, on this machine.

    python -m benchmarks.same_bits --against CHECKOUT [NAME ...] [--set sink.compile=true]

Both versions train each config from step 0, and the weights and every step's loss are compared.
Where they differ, the other version takes the first step and this one resumes it, which tells a
change in how new runs prepare their data from one in the arithmetic. It fails on any difference
but those of new runs that are listed in `CORRECTED`.
"""

import argparse
import contextlib
import hashlib
import importlib
import json
import os
import pkgutil
import runpy
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared" / "data"
COMMON = "steps=12 epochs=null threads=1 device=cpu sink.compile=false log_every=1"
PLAIN_KERNELS = "sink.fast_kernels=false"
"""For this version alone, where the other one has no such key."""
FIRST_STEP_ONLY = ["time_limit=0.001s", "sink.size=1"]

_WITH_COPIES = """categories folds tabular stopped pictures scans arrays tokens lora own_classes
    adult regression text_classification"""
CORRECTED = dict.fromkeys(_WITH_COPIES.split(), "copies of an example stay in one split") | {
    "dates": "serial dates are dates, and data.time has no trend",
    "words": "a long text is read whole",
    "json": "NA among codes is a class",
}
"""The configs whose new runs differ from those of 0.1.0 on purpose, and a reason for each."""

_DIGITS = f"data.path={ROOT}/recipes/data/digits.csv data.label=label batch_size=22"
_MLP = f"{_DIGITS} model=mlp model.hidden=[16,12] model.dropout=0.2"
_FP16 = "precision=fp16 precision.init_loss_scale=1e6 precision.scale_window=2"
_GPT = "data.path=story.txt data.context=16 batch_size=6 model.layers=2 model.width=16"
FEATURES = {
    "clipping": f"{_MLP} optimizer.clip_norm=0.1 fault_tolerance.spike_factor=5",
    "average": f"{_MLP} ema.decay=0.9 model.norm=batch",
    "sgd": f"{_MLP} optimizer=sgd optimizer.momentum=0.9 task.class_weights=balanced",
    "fp16": f"{_MLP} {_FP16} ema.decay=0.9 model.norm=batch",
    "bf16": f"{_GPT} model.heads=2 model.dropout=0.1 precision=bf16 recompute=[Block]",
    "micro_batches": f"{_MLP} micro_batch_size=6 model.norm=batch",
    "two_workers": f"{_MLP} parallel.workers=2 model.norm=batch",
    "reproducible": f"{_MLP} parallel.workers=2 micro_batch_size=6 parallel.reproducible=true",
    "shard": f"{_MLP} parallel.shard=2 optimizer.clip_norm=0.1 ema.decay=0.9 model.norm=batch",
    "tensor": f"{_GPT} model.heads=2 model.dropout=0.1 parallel.tensor=2",
    "pipeline": f"{_MLP} parallel.pipeline=2 micro_batch_size=6 {_FP16}",
    "tabular_classes": f"{_DIGITS} model=tabular",
    "tabular_multilabel": "data.path=made.csv data.label=tags task=multilabel model=tabular",
    "tabular_regression": "data.path=made.csv data.label=y data.ignore=[tags] model=tabular",
    "mlp_multilabel": "data.path=made.csv data.label=tags task=multilabel model=mlp",
    "mlp_regression": "data.path=made.csv data.label=y data.ignore=[tags] model=mlp",
    "cnn": "data.path=made.npz model=cnn batch_size=8",
    "resnet": "data.path=made.npz model=resnet model.width=8 batch_size=8",
}
RECIPES = {
    "digits": None,
    "adult": "adult.csv",
    "regression": "diamonds.csv",
    "text_classification": "banking77.csv",
    "shakespeare": "tinyshakespeare.txt",
}
"""With their files in the reference data. The other recipes need downloads."""


def configs() -> dict[str, str]:
    from tests.released.runs import RUNS

    found = {name: f"batch_size=8 {run.command}" for name, run in RUNS.items()}
    del found["encrypted"]  # it is `categories`, in files that differ each time
    found["stopped"] += " time_limit=null"
    for name, file in RECIPES.items():
        if file is None or (SHARED / file).exists():
            path = f"data.path={SHARED / file} data.valid=0.005" if file else ""
            found[name] = f"+experiment={name} {path}"
    return found | FEATURES


def words_of(command: str) -> list[str]:
    """A config's words, on top of the common ones."""
    settings = dict(word.split("=", 1) for word in f"{COMMON} {command}".split())
    return [f"{key}={value}" for key, value in settings.items()]


def write_data(home: Path) -> None:
    """The stored runs' data, and some with nothing in it that any version corrects."""
    import numpy as np

    with tarfile.open(ROOT / "tests" / "released" / "0.1.0.tar.xz") as archive:
        archive.extractall(home, filter="data")
    random = np.random.default_rng(0)
    rows = [
        f"{a:.3f},{b:.3f},{a - b:.3f},{';'.join(random.choice(['oak', 'elm', 'ash'], 2, False))}"
        for a, b in random.uniform(size=(200, 2))
    ]
    (home / "made.csv").write_text("\n".join(["a,b,y,tags", *rows, ""]))
    pixels = random.uniform(size=(60, 8, 8)).astype(np.float32)
    np.savez(home / "made.npz", x=pixels, y=np.arange(60) % 3)


class Version:
    """A process that has imported one checkout, and forks for each run."""

    def __init__(self, checkout: Path, home: Path, name: str) -> None:
        self._home = home
        self.has_fast_kernels = (checkout / "trainer/engine/fast_kernels.py").exists()
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, "--serve", str(checkout)],
            cwd=home,
            env={"TRAIN_CACHE": str(home / name), **os.environ, "PYTHONPATH": str(checkout)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def start(self, run: str, words: list[str]) -> None:
        self._log = self._home / f"{run}.log"
        request = [str(self._log), [*words, f"run_dir={run}"]]
        print(json.dumps(request), file=self._process.stdin, flush=True)

    def failure(self, expected: int = 0) -> str | None:
        """Wait for the run, and return the end of its output unless it had the expected status."""
        status = int(self._process.stdout.readline())
        return None if status == expected else f"exit {status}: {self._log.read_text()[-600:]}"

    def close(self) -> None:
        self._process.communicate()


def serve(checkout: str) -> None:
    import trainer

    assert Path(trainer.__file__).is_relative_to(checkout), trainer.__file__
    names = [module.name for module in pkgutil.walk_packages(trainer.__path__, "trainer.")]
    for name in ["torch._dynamo", *(name for name in names if not name.endswith("__main__"))]:
        with contextlib.suppress(ImportError):  # of an extra
            importlib.import_module(name)
    for log, words in map(json.loads, sys.stdin):
        if not (child := os.fork()):
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
            os.dup2(1, 2)
            sys.argv = ["train", *words]
            runpy.run_module("trainer", run_name="__main__")
            sys.exit()
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


def bits(run_dir: Path) -> str:
    """A digest of a run's final weights and of every step's loss."""
    from safetensors import deserialize

    tensors = deserialize((run_dir / "model.safetensors").read_bytes())
    rows = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    losses = [row["train/loss"] for row in rows if "train/loss" in row]
    digest = hashlib.sha256(repr(losses).encode())
    for name, data in sorted((name, tensor["data"]) for name, tensor in tensors):
        digest.update(name.encode() + data)
    return digest.hexdigest()[:16]


def compare(name: str, command: str, this: Version, other: Version, home: Path) -> tuple[bool, str]:
    """Whether the config passes, and what was found."""
    words = words_of(command)
    this.start(f"{name}-this", words if other.has_fast_kernels else [*words, PLAIN_KERNELS])
    other.start(f"{name}-other", words)
    refusal, failure = this.failure(), other.failure()
    if failure:
        return False, f"the other version failed, {failure}"
    expected = bits(home / f"{name}-other")
    if not refusal and bits(home / f"{name}-this") == expected:
        return True, f"same: {expected}"

    other.start(f"{name}-resumed", [w for w in words if "time_limit" not in w] + FIRST_STEP_ONLY)
    if failure := other.failure(expected=75):
        return False, f"the other version did not stop, {failure}"
    trust = ["trust_code=true"] * ("_target_" in command)
    this.start(f"{name}-resumed", ["time_limit=null", *trust])
    if failure := this.failure():
        return False, f"the resume failed, {failure}"
    if bits(home / f"{name}-resumed") != expected:
        return False, "DIFFERENT, as a new run and resumed"
    reason = refusal or CORRECTED.get(name, "NOT LISTED")
    return name in CORRECTED and not refusal, f"same when resumed; a new run differs: {reason}"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="the configs to run; by default all")
    parser.add_argument("--against", type=Path, required=True, help="a checkout of another version")
    parser.add_argument("--set", nargs="+", default=[], help="more keys for every run")
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the runs")
    options, commands = parser.parse_args(), configs()
    if unknown := set(options.names) - commands.keys():
        parser.error(f"no such config: {', '.join(unknown)}. There are: {', '.join(commands)}")
    failed = False
    with contextlib.ExitStack() as stack:
        home = Path(options.keep or stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        write_data(home)
        this, other = (
            stack.enter_context(contextlib.closing(Version(checkout, home, name)))
            for name, checkout in {"this": ROOT, "other": options.against.resolve()}.items()
        )
        for name in options.names or commands:
            command = " ".join([commands[name], *options.set])
            passed, finding = compare(name, command, this, other, home)
            print(f"{name:21}{finding}", flush=True)
            failed |= not passed
    return int(failed)


if __name__ == "__main__":
    sys.exit(serve(sys.argv[2]) if sys.argv[1:2] == ["--serve"] else main())
