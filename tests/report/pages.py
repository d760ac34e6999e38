"""Run directories made up for the report, and reading its page without a browser."""

import json
import re
from html.parser import HTMLParser

import yaml

from trainer.report import write_report
from trainer.rundir.paths import RunDir

HOSTILE = "</title></svg>\"'><script>window.hacked=1</script><img src=x onerror=hacked=1>"
SPIKES = {123_457: 9.0, 400_003: 1.0, 700_001: 7.0, 999_998: 3.0}
"""Single steps of the million whose loss is far from 5."""


def made_up(path, name="made-up", column="label", classes=("a", "<script>", "c"), **files):
    """A finished run with every kind of file. A keyword, such as `events=`, replaces one."""
    grid = [-1 + n / 4 for n in range(9)]
    surface = {
        "kind": "pca",
        "title": name,
        "x": grid,
        "y": grid,
        "loss": [[None if x == y == 1 else 0.1 + x * x + y * y for x in grid] for y in grid],
        "path": [{"step": n, "x": 1 - n / 4, "y": 0.5 - n / 8, "loss": 1} for n in range(5)],
        "explained": [0.8, 0.1],
    }
    contents = {
        "config": {"steps": 40, "task": {"type": "classification"}, "data": {"label": column}},
        "launch": {"name": name},
        "preprocessing": {"label": {"column": column, "classes": list(classes)}, "examples": 90},
        "metrics": [
            {"step": n, "epoch": 1, "lr": 0.1, "train/loss": 1 / n, "valid/loss": 2 / n, column: n}
            for n in range(1, 41)
        ],
        "events": [
            {"time": 1, "event": "checkpoint_saved", "step": 10},
            {"time": 2, "event": "fault", "step": 20, "message": name, "stack": name + "!"},
            {"time": 3, "event": "recovered", "step": 10, "steps_lost": 10, "seconds": 1.0},
            {"time": 4, "event": column, "step": 30, column: name},
        ],
        "summary": {
            "status": "finished",
            "reason": name,
            "steps": 40,
            "result_step": 40,
            "metrics": {"valid/loss": 0.05, "valid/accuracy": 0.75},
            "goodput": 0.5,
            "flops": {"model_flops": 1.3e6, "mfu": 0.25, "hfu": None},
        },
        "timing": {"starting": 1.0, "training": 3.0},
        "diagnostics": {
            "step": 40,
            "splits": {"valid": {"confusion": [[0, 0, 4], [1, 1, 2], [1, 2, 3], [2, 2, 3]]}},
        },
        "landscape": {"format": 1, "surfaces": [surface]},
    } | files
    run = RunDir(path)
    run.path.mkdir(exist_ok=True, parents=True)
    for key, content in contents.items():
        if content is not None:
            store(getattr(run, key), content)
    return run


def store(path, content):
    if path.suffix == ".jsonl" and isinstance(content, list):
        path.write_text("".join(json.dumps(row) + "\n" for row in content))
    else:
        path.write_text(yaml.dump(content) if path.suffix == ".yaml" else json.dumps(content))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.source = path.read_text("utf-8")
        self.elements, self.rows, self._texts, self._row = [], [], [], None
        self.feed(re.sub(r"<style>.*?</style>|<script>.*</script>", "", self.source, flags=re.S))
        self.text = " ".join(self._texts)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))
        if tag == "tr":
            self.rows.append([])
        elif tag == "td":
            self._row = self.rows[-1]
            self._row.append("")

    def handle_endtag(self, tag):
        if tag == "td":
            self._row = None

    def handle_data(self, data):
        self._texts.append(data)
        if self._row:
            self._row[-1] += data

    def with_class(self, name):
        return [attrs for _, attrs in self.elements if attrs.get("class") == name]

    def curve(self, name):
        """The corners of the drawn line, each as shares of the plot's width and height."""
        (path,) = [attrs["d"] for _, attrs in self.elements if attrs.get("data-name") == name]
        corners = (corner.split() for corner in path[1:].split("L"))
        return [(int(x) / 10_000, 1 - int(y) / 10_000) for x, y in corners]


def reported(run):
    return Page(write_report(run))
