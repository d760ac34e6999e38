"""From a command's stack of layers to a validated spec.

References are resolved, paths anchored, and every check that needs no torch is made.
"""

import copy
import math
import os
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

from trainer.config import inputs
from trainer.config.changes import find_changes
from trainer.config.inference import name_types
from trainer.config.layers import SAVED, Layer, Stack, nested
from trainer.config.library import EXPERIMENT, is_builtin
from trainer.config.origins import located
from trainer.config.passwords import missing_passwords, register_secrets
from trainer.config.paths import anchored, map_paths
from trainer.config.references import VARS, escaped, resolve
from trainer.config.saved import LaunchRecord, SavedRun
from trainer.config.stacking import LAUNCH_FACTS, Command, Stacked, stack_layers
from trainer.config.targets import (
    assign_shared_keys,
    check_arguments,
    keep_text_arguments,
    untrusted,
)
from trainer.config.values import Edit
from trainer.errors import InputError, Problems, refuse
from trainer.schema.base import Key, Role
from trainer.schema.checks import TRAINING_MODES, cross_check
from trainer.schema.hydra import INERT
from trainer.schema.parallel import DEGREES
from trainer.schema.run import RunSpec
from trainer.schema.shape import ROOT, Tree, dotted, leaves, shape_at, value_at
from trainer.schema.validation import validate

MODEL_DEFAULT = "the model's default"

_NEEDED_FOR_DEFAULTS = ("run_dir", "data", "model")


@dataclass(frozen=True)
class Composition:
    """A command's validated config, with the layers and the saved run that it came from."""

    spec: RunSpec
    saved: SavedRun | None
    launch: LaunchRecord
    stack: Stack
    unresolved: dict[Key, str]
    """The spelling of each value that comes from the environment."""
    marked: set[Key]
    """The keys of `_target_` nodes that were spelled `_KEY_`, to keep them from the class."""


def compose(command: Command) -> Composition:
    """Stack and validate the layers. Raises `InputError` with every problem that is found."""
    home, problems = command.home, Problems()
    stacked = stack_layers(command, problems)
    stack, saved, mode = stacked.stack, stacked.saved, stacked.mode
    marked = assign_shared_keys(stack, saved, mode, problems)
    if saved is None:
        name_types(stack, home)
    else:
        _keep_settled(stack, saved)
        keep_text_arguments(stack, saved)
        if mode in TRAINING_MODES:
            _make_room_for_layout(stack, saved)
    spec, unresolved = _validated(stack, saved, home, problems)
    if saved is not None:
        problems.found += untrusted(spec, [layer.values for layer in stacked.named])
    if problems.found:
        raise InputError(*located(problems.found, stack, home))
    if mode in TRAINING_MODES:
        stack.notices += _inert_keys(stack)
    launch = _launch(spec, stacked, command)
    return Composition(spec, saved, launch, stack, unresolved, marked)


def with_model_defaults(composition: Composition, defaults: Tree, home: Path) -> Composition:
    """Fill the keys that no layer sets with the model's `defaults`, which follow from the data."""
    stack, saved, problems = copy.deepcopy(composition.stack), composition.saved, Problems()
    defaults = {name: value for name, value in defaults.items() if _same_type(stack, name, value)}
    if saved is not None:
        defaults = _without_unset_in_run(defaults, stack, saved)
        _reset_decay_for_new_length(defaults, stack, saved)
    stack.fill(Layer(defaults, MODEL_DEFAULT))
    spec, unresolved = _validated(stack, saved, home, problems)
    if problems.found:
        raise InputError(*located(problems.found, stack, home))
    for name in _NEEDED_FOR_DEFAULTS:
        if getattr(spec, name) != getattr(composition.spec, name):
            reason = "It refers to a key whose default the model chooses only later. Set that key."
            raise refuse(name, reason)
    return replace(composition, spec=spec, stack=stack, unresolved=unresolved)


def _same_type(stack: Stack, group: str, defaults: Any) -> bool:
    """Whether the config leaves a group at the type that the model's defaults are meant for."""
    meant = value_at(defaults, ("type",), ROOT.child(group).default_type)
    return value_at(stack.tree, (group, "type")) in (None, meant)


def _without_unset_in_run(defaults: Tree, stack: Stack, saved: SavedRun) -> Tree:
    """Drop the keys that the run's types had unset when it was saved, so that they stay unset."""
    kept = Stack()
    for key, value in leaves(defaults):
        its_type = (key[0], "type")
        if value_at(saved.tree, key) is not None or stack.origins.get(its_type) != SAVED:
            kept.push(Layer(nested(key, value), SAVED))
    return kept.tree


def _reset_decay_for_new_length(defaults: Tree, stack: Stack, saved: SavedRun) -> None:
    """Unset a saved rate of decay that was the model's default, as that depends on the length."""
    key = ("schedule", "every")
    is_default = value_at(defaults, key) is not None and dotted(key) not in stack.chosen
    changed = any(stack.tree.get(name) != saved.tree.get(name) for name in ("epochs", "steps"))
    if is_default and changed and stack.origins.get(key) == SAVED:
        stack.push(Layer(nested(key, Edit.RESET), SAVED))


def _keep_settled(stack: Stack, saved: SavedRun) -> None:
    """Give each `auto` the value that the run settled on, however often it is said again."""
    for key, value in leaves(saved.tree):
        shape = shape_at(key, stack.tree)
        if "auto" not in shape.choices or value_at(stack.tree, key, shape.default) != "auto":
            continue
        if shape.role is Role.FIXED:
            stack.push(Layer(nested(key, value), SAVED))
        elif shape.role is not Role.PLACEMENT and dotted(key) in saved.launch.settled:
            stack.push(Layer(nested(key, saved.launch.settled[dotted(key)]), SAVED))


def _make_room_for_layout(stack: Stack, saved: SavedRun) -> None:
    """Unset the saved number of workers of a run on one host, if a new layout does not fit it."""
    degrees = [value_at(stack.tree, ("parallel", name), 1) for name in DEGREES]
    before = saved.spec.parallel
    if (
        stack.origins.get(("parallel", "workers")) == SAVED
        and before.nodes == 1
        and all(type(degree) is int and degree > 0 for degree in degrees)
        and before.workers % math.prod(degrees)
    ):
        stack.push(Layer({"parallel": {"workers": Edit.RESET}}, SAVED))


def _validated(
    stack: Stack, saved: SavedRun | None, home: Path, problems: Problems
) -> tuple[RunSpec, dict[Key, str]]:
    """Resolve and check the stack. Returns the spec, and `Composition.unresolved`."""
    # With a layer missing, a check across keys could complain of what that layer would set.
    whole = not problems.found
    resolved = resolve(stack.tree)
    register_secrets(resolved)
    for key in LAUNCH_FACTS:  # Two launches of one config have one spec.
        if isinstance(node := value_at(resolved.tree, key[:-1]), dict):
            node.pop(key[-1], None)
    validated = validate(map_paths(resolved.tree, partial(anchored, home=home)))
    spec, doubtful = validated.spec, [*validated.doubtful, *resolved.failures]
    unresolved = {key: _anchored(key, text, home) for key, text in resolved.unresolved.items()}
    training = spec.mode in TRAINING_MODES
    unresolvable = set(map(dotted, resolved.failures))
    problems.found += [*stack.problems, *missing_passwords(spec)]
    problems.found += check_arguments(resolved.tree, stack.origins)
    problems.found += [found for found in validated.problems if found.subject not in unresolvable]
    problems.found += [
        failure
        for key, failure in resolved.failures.items()
        if (training or stack.origins.get(key) != SAVED) and not _is_only_referred_to(key)
    ]
    if whole:
        stated = [key for key, origin in stack.origins.items() if origin != SAVED]
        problems.found += cross_check(spec, stated, doubtful, os.environ)
        if saved is not None:
            changes = find_changes(saved, spec, unresolved)
            problems.found += inputs.refused_changes(spec, changes, stack.origins, doubtful)
        elif not training:
            problems.found += inputs.without_a_run(spec, stack.origins, doubtful)
        problems.found += inputs.missing_data(spec, doubtful, label=bool(problems.found))
    # Otherwise the mode reports a missing file, along with what else only it can check.
    if problems.found:
        problems.found += inputs.missing_files(spec, stack.origins)
    return spec, unresolved


def _is_only_referred_to(key: Key) -> bool:
    """Whether a key matters only through references to it, which then fail in their turn."""
    return key[0] == VARS or (key[0] == "hydra" and key[1] not in ("sweeper", "launcher", "mode"))


def _anchored(key: Key, text: str, home: Path) -> str:
    """Make a path such as `data/${oc.env:SET}.csv` absolute, without resolving it."""
    start, opening, rest = text.partition("${")
    if not shape_at(key).path or not start or "://" in start or start.startswith(("/", "~")):
        return text
    return f"{escaped(str(home))}/{start}{opening}{rest}"


def _inert_keys(stack: Stack) -> list[str]:
    stated = [f"hydra.{name}" for name in INERT if ("hydra", *name.split(".")) in stack.origins]
    reason = "as a run names its own logs and a sweep its own points"
    return [f"no effect, {reason}: {', '.join(stated)}"] if stated else []


def _launch(spec: RunSpec, stacked: Stacked, command: Command) -> LaunchRecord:
    """The record of how this config came about, for `launch.json`."""
    saved, recipes = stacked.saved, stacked.recipes
    before = stacked.typed.recorded(saved.launch if saved else LaunchRecord(options={}))
    own = [*filter(None, [recipes.chosen.get(EXPERIMENT)]), *recipes.files]
    source = own[-1] if own else spec.data.path or "run"
    update: dict[str, Any] = {
        "name": before.name or _name_after(Path(source)),
        "started": before.started or command.started,
    }
    if recipes.layers:
        update |= {
            "home": str(recipes.library.home),
            "roots": recipes.library.roots,
            "primary": recipes.primary,
            "recipes": recipes.files,
            "choices": {g: n for g, n in recipes.choices.items() if n or not is_builtin(g)},
            "recipe_values": recipes.values,
        }
    return before.model_copy(update=update)


def _name_after(source: Path) -> str:
    """A file's stem, or a pattern's folder: to a shell, a folder `runs/*` is every run."""
    plain = takewhile(lambda part: not {"*", "?"} & set(part), source.parts)
    return Path(*plain).stem or "run"
