"""What `train --help` prints."""

from pathlib import Path

from trainer.config.library import EXPERIMENT, Library
from trainer.config.yaml_file import read_text
from trainer.errors import InputError
from trainer.modes.dispatch import MODES

_USAGE = """\
train turns YAML into a training run that cannot be lost.

Usage: train [-m] [+experiment=RECIPE] [GROUP=OPTION ...] [KEY=VALUE ...]

  train +experiment=digits optimizer=sgd optimizer.lr=0.1
  train data.path=penguins.csv data.label=species
  train -m +experiment=digits optimizer.lr=1e-3,1e-2 seed=0,1
  train run_dir=runs/a epochs=50
  train mode=predict run_dir=runs/a input=new.csv output=predictions.csv"""

_FLAGS = {
    "-m, --multirun": "Sweep: a run for each combination of KEY=A,B or choice, range and glob.",
    "--cfg job": "Print the config as it is stated. --resolve fills in references.",
    "--config-name NAME": "The primary config, in place of ./conf/config.yaml.",
    "--config-path DIR": "The folder of configs, in place of ./conf. --config-dir adds one.",
    "--json-schema": "Print the schema with which an editor completes and checks recipes.",
    "-sc install=bash": "Print a script for completion in bash, zsh or fish.",
    "-h, --help": "Print this.",
    "--version": "Print the version.",
}


def help_text(library: Library) -> str:
    files = library.option_files(EXPERIMENT)
    recipes = {name: _first_comment(file) for name, file in files.items()}
    groups = {group: ", ".join(library.options(group)) for group in library.groups()}
    sections = {
        "Recipes (+experiment=NAME; yours go in ./recipes)": recipes,
        "Groups (GROUP=OPTION; yours go in ./conf/GROUP)": {g: o for g, o in groups.items() if o},
        "Modes (mode=NAME)": {name: mode.purpose for name, mode in MODES.items()},
        "Flags": _FLAGS,
    }
    return "\n\n".join([_USAGE, *(_table(title, rows) for title, rows in sections.items())])


def _table(title: str, rows: dict[str, str]) -> str:
    width = max(map(len, rows), default=0)
    lines = [f"  {name:<{width}}  {text}".rstrip() for name, text in rows.items()]
    return "\n".join([f"{title}:", *lines])


def _first_comment(file: Path) -> str:
    try:
        lines = read_text(file, file.name).splitlines()
    except InputError as error:
        return f"({error.problems[0].reason})"
    comments = (line.lstrip("# ").strip() for line in lines if line.startswith("#"))
    return next((text for text in comments if text and not text.startswith("@package")), "")
