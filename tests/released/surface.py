"""The public surface of `train`, as sorted lines that compare well between releases."""

import dataclasses
import inspect
import json
import signal
from importlib import import_module
from importlib.resources import files

from tests.launcher import train
from tests.support import DIGITS, ROOT, rows

_IMPORTS = (
    "trainer.callbacks.observer.Observer",
    "trainer.callbacks.observer.Lap",
    "trainer.engine.callback.Callback",
    "trainer.engine.callback.Stop",
    "trainer.callbacks.hooks.Moment",
)
_RUN = (
    f"data.path={DIGITS}",
    *("data.label=label", "model=mlp", "model.hidden=[4]", "device=cpu", "threads=1"),
    *("steps=4", "log_every=2", "callbacks.history={}"),
)


def surface(folder):
    """`folder` is made, for the commands whose files and exit statuses are listed."""
    folder.mkdir()
    return sorted(
        {*_keys(), *_modes(), *_options(), *_imports(), *_statuses(folder), *_files(folder)}
    )


def _keys(shape=None, prefix=""):
    from trainer.schema.shape import ROOT as SCHEMA
    from trainer.schema.wording import spelled

    shape = shape or SCHEMA
    for node in shape.nodes:
        own = dataclasses.replace(shape, nodes=(node,))
        under = f" under {'/'.join(own.types)}" if len(shape.nodes) > 1 else ""
        for name in own.names:
            child, key = own.child(name), f"{prefix}{name}"
            # Such a key as `task.loss` takes a node, but its default is one of its choices.
            is_node = child.nodes and child.default not in child.choices
            default = child.default_type if is_node else spelled(child.default)
            yield f"key {key}{under}" + (f" = {default}" if default else "")
            yield from (f"key {key}{under} takes {choice}" for choice in child.choices)
            yield from _keys(child, f"{key}.")
            if child.item:
                yield from _keys(child.item, f"{key}.N.")


def _modes():
    from trainer.modes.dispatch import MODES

    return (f"mode {name}" for name in MODES)


def _options():
    from trainer.config.library import GROUPS, SHIPPED, Library

    for group in GROUPS:  # An option that only names a type has no file.
        yield from (f"conf {group}/{name}.yaml" for name in Library(SHIPPED).options(group))
    package = files("trainer")
    for kind in ("conf", "recipes"):
        folder = package / kind if (package / kind).is_dir() else ROOT / kind
        yield from (f"{kind} {path.relative_to(folder)}" for path in folder.rglob("*.yaml"))


def _imports():
    for path in _IMPORTS:
        module, _, name = path.rpartition(".")
        kind = getattr(import_module(module), name)
        yield f"import {path}"
        yield from (f"import {path}.{field}" for field in inspect.get_annotations(kind))
        for method, function in inspect.getmembers(kind, inspect.isfunction):
            if not method.startswith("_"):
                yield f"import {path}.{method}({', '.join(inspect.signature(function).parameters)})"


def _statuses(folder):
    """`train` fails the test on any other status."""
    (folder / "hooks.py").write_text(
        "import os\n\n"
        f"def terminate(moment):\n    os.kill(os.getppid(), {signal.SIGTERM.value})\n\n"
        "def fail(moment):\n    raise ValueError\n"
    )
    hook, endless = "callbacks.hooks.on_train_begin=hooks.", (*_RUN[:-3], "steps=1000000")
    commands = {
        "finished": (0, *_RUN),
        "failed": (1, *_RUN, f"{hook}fail", "fault_tolerance=fail_fast"),
        "refused": (2, *_RUN, "optimiser.lr=1"),
        "out-of-time": (75, *endless, "time_limit=0.001s"),
        "terminated": (143, *endless, f"{hook}terminate"),
    }
    for name, (status, *words) in commands.items():
        done = train(*words, f"run_dir={name}", cwd=folder, status=status)
        yield f"exit {name} {done.returncode}"


def _files(folder):
    run = folder / "finished"
    train("run_dir=finished", "steps=6", cwd=folder)
    train("mode=eval", "run_dir=finished", "output=scores.json", cwd=folder)
    done = train("mode=predict", "run_dir=finished", f"input={DIGITS}", cwd=folder)
    yield from (f"predictions {name}" for name in done.stdout.partition("\n")[0].split(","))
    yield from (f"file {path.name}" for path in run.iterdir() if not path.name.startswith("."))
    documents = [run / f"{name}.json" for name in ("summary", "history", "preprocessing")]
    for path in (*documents, folder / "scores.json"):
        yield from _fields(f"field {path.name} ", json.loads(path.read_text()))
    manifest = json.loads((run / "checkpoints/step-6/manifest.json").read_text())
    yield from (f"field manifest.json {name}" for name in manifest)
    for row in rows(run / "metrics.jsonl"):
        yield from _fields("field metrics.jsonl ", row)
    for name in ("finished", "failed", "terminated"):
        for row in rows(folder / name / "events.jsonl"):
            yield from (f"event {row['event']} {field}" for field in row)


def _fields(prefix, value):
    if isinstance(value, list):
        for item in value:
            yield from _fields(prefix, item)
    elif isinstance(value, dict):
        for name, item in value.items():
            yield f"{prefix}{name}"
            yield from _fields(f"{prefix}{name}.", item)
