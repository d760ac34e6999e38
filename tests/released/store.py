"""Stores the runs of a release: `python -m tests.released.store FOLDER`, with that release.

It writes `FOLDER.tar.xz`. Keep that as `tests/released/VERSION.tar.xz`, and never write it again.
"""

import json
import shutil
import sys
from contextlib import chdir
from pathlib import Path

from tests.launcher import train
from tests.released.inputs import write_inputs
from tests.released.runs import MORE_STEPS, RUNS, STEPS, examples_of
from tests.released.surface import surface

_COMMON = f"steps={STEPS} batch_size=8 threads=1 device=cpu sink.compile=false"


def store(home):
    home.mkdir()
    write_inputs(home)
    for name, run in RUNS.items():
        print(name)
        expected = home / "expected" / name
        expected.mkdir(parents=True)
        settings = dict(word.split("=", 1) for word in f"{_COMMON} {run.command}".split())
        words = [f"{key}={value}" for key, value in settings.items()]
        train(*words, f"run_dir=runs/{name}", cwd=home, status=75 if name == "stopped" else 0)

        use = [f"run_dir=runs/{name}", *run.trust]
        answers = f"output={expected}/predictions.csv"
        train("mode=predict", *use, *run.question.split(), answers, cwd=home)
        train("mode=eval", *use, f"output={expected}/scores.json", cwd=home)
        with chdir(home):
            (expected / "examples.json").write_text(json.dumps(examples_of(name, home)) + "\n")

        longer = shutil.copytree(home / "runs" / name, home / "runs" / "longer")
        train("run_dir=runs/longer", f"steps={MORE_STEPS}", "time_limit=null", *run.trust, cwd=home)
        train("mode=export", "run_dir=runs/longer", *run.trust, "output=on.safetensors", cwd=home)
        (home / "on.safetensors").rename(expected / "trained-on.safetensors")
        shutil.rmtree(longer)
    (home / "surface.txt").write_text("".join(f"{line}\n" for line in surface(home / "probe")))
    for needless in (*home.rglob("__pycache__"), home / "probe"):
        shutil.rmtree(needless)
    for page in home.glob("runs/*/report.html"):  # large, and drawn again from the other files
        page.unlink()
    shutil.make_archive(str(home), "xztar", home)


if __name__ == "__main__":
    store(Path(sys.argv[1]).resolve())
