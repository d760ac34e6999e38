"""From a command's arguments to its stack of layers.

A new run stacks its primary config and recipes, the chosen group options and the command line's
values. A run that exists stacks its saved config and the edits of its files in their place.
"""

import copy
import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from trainer.config.arguments import Arguments, is_for_hydra, parse_arguments
from trainer.config.choices import CommandLayers, load_command_layers
from trainer.config.flags import Flags, split_flags
from trainer.config.inference import name_types
from trainer.config.layers import COMMAND_LINE, SAVED, Layer, Stack
from trainer.config.library import PRIMARY, Files, Library, is_builtin
from trainer.config.own_values import adopt_own_values
from trainer.config.paths import anchored, exists, followed, map_paths
from trainer.config.recipes import Choices, Recipes, load_recipes, remembered_recipes
from trainer.config.references import resolve
from trainer.config.saved import LaunchRecord, SavedRun, read_saved, without
from trainer.config.values import Reference
from trainer.errors import Problem, Problems
from trainer.rundir.paths import RunDir
from trainer.schema.base import Role
from trainer.schema.checks import TRAINING_MODES
from trainer.schema.secrets import concealed
from trainer.schema.shape import dotted, leaves, value_at

LAUNCH = "set by the launch"
LAUNCH_FACTS = (
    ("hydra", "runtime"),
    ("hydra", "job", "config_name"),
    ("hydra", "job", "override_dirname"),
)
_SWEEP_GROUPS = ("hydra/sweeper", "hydra/launcher")


@dataclass(frozen=True)
class Command:
    """The arguments of one command, and where and when it is typed."""

    words: tuple[str, ...]
    home: Path
    run_dir: str | None = None
    """Chosen by the launcher, for a command that names none."""
    files: Files = field(default_factory=dict)
    started: float = field(default_factory=time.time)


@dataclass(frozen=True)
class Stacked:
    """A command's layers, merged, and the parts that they came from."""

    stack: Stack
    mode: Any
    saved: SavedRun | None
    recipes: Recipes
    typed: CommandLayers
    named: list[Layer]
    """Those that the command names itself, and that so vouch for the code that they name."""


def stack_layers(command: Command, problems: Problems) -> Stacked:
    """Read and merge the layers. What cannot be read goes to `problems`, and is left out."""
    flags, words = split_flags(command.words)
    library = Library.of(command.home, flags, command.files)
    arguments = parse_arguments(words, library, problems)
    recipes, unread, unchosen = Recipes(library), Problems(), Problems()
    with unread.collect():
        primary = _primary(flags, arguments, library)
        choices = _choices(arguments, library, primary, LaunchRecord(options={}))
        recipes = load_recipes(library, primary, arguments.recipes, choices)
    typed = load_command_layers(arguments, library, recipes, unchosen)
    own = [] if command.run_dir is None else [Layer({"run_dir": command.run_dir}, LAUNCH)]
    names_files = bool(arguments.recipes or flags.for_points)
    named = [*typed.layers, *(recipes.layers if names_files or recipes.choices else ())]

    stack = Stack().push(_facts(command, recipes, None), *recipes.layers, *typed.layers, *own)
    own += _hydras_directory(stack, flags)
    mode, run_dir = _invocation(stack.push(*own), command.home)
    saved = None
    if run_dir is not None and mode != "report" and exists(RunDir(run_dir).config):
        with problems.collect():
            saved = read_saved(RunDir(run_dir))
            launch, layers = saved.launch, recipes.only(Role.INVOCATION)
            if mode in TRAINING_MODES:
                recipes = _recipes_of_run(arguments, flags, launch, library, run_dir)
                typed = load_command_layers(arguments, library, recipes, unchosen := Problems())
                layers += recipes.edits(launch, launch.stated | typed.recorded(launch).stated)
                layers += typed.undoing(launch, recipes)
            stack = Stack(chosen={dotted(key) for key, _ in leaves(recipes.values)} | launch.stated)
            stack.push(_base(saved, run_dir), _facts(command, recipes, launch))
            stack.push(*recipes.only(Role.PLACEMENT), *layers, *typed.layers, *own)
    # A run needs no primary config but its own.
    problems.found += [*unchosen.found, *(unread.found if names_files or not saved else ())]
    problems.found += _only_for_sweeps(stack, flags, arguments)
    adopt_own_values(stack, recipes.layers + typed.layers[:-1], typed.layers[-1:])
    return Stacked(stack, mode, saved, recipes, typed, named)


def asks_for_sweep(command: Command) -> bool:
    """Whether a command that would start a new run has `hydra.mode=MULTIRUN`."""
    stacked = stack_layers(command, Problems())
    is_new = stacked.mode in ("fit", "check") and stacked.saved is None
    return is_new and value_at(stacked.stack.tree, ("hydra", "mode")) == "MULTIRUN"


def _primary(flags: Flags, arguments: Arguments, library: Library) -> str | None:
    if flags.config_name:
        return flags.config_name
    # These two modes read a file, and have no use for the defaults of training.
    wanted = arguments.values.get("mode") not in ("inspect", "report")
    return PRIMARY if wanted and library.find("", PRIMARY) else None


def _choices(
    arguments: Arguments, library: Library, primary: str | None, launch: LaunchRecord
) -> Choices:
    """What a command and the earlier ones of its run put in the place of the files' choices.

    The user's own options go where a primary config lists their group, as in Hydra. For any other
    the place stays empty, and the option is laid over all files.
    """

    def has_place(group: str, names: Collection[str]) -> bool:
        is_own = all(library.is_own(group, name) for name in names)
        return not is_builtin(group) or bool(primary and is_own and group not in arguments.cleared)

    typed = arguments.options.items()
    choices = {group: names if has_place(group, names) else [] for group, names in typed}
    if launch.options is None:
        return {group: names for group, names in choices.items() if not is_builtin(group)}
    return {group: [] for group in launch.options} | launch.choices | choices


def _recipes_of_run(
    arguments: Arguments, flags: Flags, launch: LaunchRecord, library: Library, run_dir: str
) -> Recipes:
    """The named files, or else the run's. A primary config counts if the run began with one."""
    if not (flags.config_path or flags.config_dir):
        library = replace(library, roots=launch.roots)
    primary = flags.config_name or launch.primary
    if not (arguments.recipes or flags.for_points):
        choices = _choices(arguments, library, primary, launch)
        return remembered_recipes(launch, library, run_dir, choices)
    primary = primary if flags.config_name or library.find("", primary or "") else None
    names = arguments.recipes or list(launch.recipes)
    return load_recipes(library, primary, names, _choices(arguments, library, primary, launch))


def _facts(command: Command, recipes: Recipes, launch: LaunchRecord | None) -> Layer:
    """What references know of the launch, under Hydra's names."""
    words = (word for word in split_flags(command.words)[1] if not is_for_hydra(word))
    pairs = (word.partition("=") for word in words)
    shown = (f"{key}{sign}{concealed(text, tuple(key.split('.')))}" for key, sign, text in pairs)
    job = {"config_name": recipes.primary, "override_dirname": ",".join(sorted(shown))}
    started = (launch and launch.started) or command.started
    runtime = {"cwd": str(command.home), "started": started, "choices": dict(recipes.chosen)}
    return Layer({"hydra": {"job": job, "runtime": runtime}}, LAUNCH)


def _hydras_directory(stack: Stack, flags: Flags) -> list[Layer]:
    """`run_dir` as `hydra.run.dir` or `hydra.sweep.dir` gives it, if nothing else does."""
    key = ("hydra", "sweep" if flags.multirun else "run", "dir")
    if value_at(stack.tree, key) is None or stack.tree.get("run_dir") is not None:
        return []
    # A file's is for new runs, and would send a mode that reads one to the wrong place.
    if stack.tree.get("mode", "fit") not in TRAINING_MODES and stack.origins[key] != COMMAND_LINE:
        return []
    return [Layer({"run_dir": Reference(f"${{{dotted(key)}}}")}, stack.origins[key])]


def _only_for_sweeps(stack: Stack, flags: Flags, arguments: Arguments) -> list[Problem]:
    """Refuse typed keys and options of sweeps in a command that starts none."""
    sweeps = flags.multirun or flags.cfg or value_at(stack.tree, ("hydra", "mode")) == "MULTIRUN"
    names = ("sweep", "sweeper", "launcher")
    typed = [f"hydra.{n}" for n in names if stack.origins.get(("hydra", n)) == COMMAND_LINE]
    typed += [group for group in arguments.options if group.startswith(_SWEEP_GROUPS)]
    return [] if sweeps else [Problem(each, "It is for a sweep. Add -m.") for each in typed]


def _invocation(stack: Stack, home: Path) -> tuple[Any, str | None]:
    """The mode and the run directory, which decide what else is stacked."""
    if isinstance(stack.tree.get("run_dir"), Reference):
        stack = copy.deepcopy(stack)
        name_types(stack, home)  # for `runs/${model.type}`
    tree = resolve(stack.tree).tree
    run_dir = tree.get("run_dir")
    is_path = run_dir and isinstance(run_dir, str)
    return tree.get("mode", "fit"), anchored(str(run_dir), home) if is_path else None


def _base(saved: SavedRun, run_dir: str) -> Layer:
    """The saved config as the lowest layer, with the paths that moved along with the run."""
    tree = without(saved.tree, Role.PLACEMENT)
    if saved.launch.run_dir:
        follow = partial(followed, old_run_dir=saved.launch.run_dir, new_run_dir=run_dir)
        tree = map_paths(tree, follow)
    return Layer(tree, SAVED)
