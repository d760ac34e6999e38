"""`_target_` nodes in a config: who gets which key, what is refused, and what may be imported."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from trainer.config.flow import parse_flow
from trainer.config.layers import SAVED, Layer, Stack, nested
from trainer.config.references import resolve
from trainer.config.saved import SavedRun
from trainer.config.values import Bare, Disputed, Edit, Unquoted, as_argument, interpret
from trainer.errors import Problem, Problems
from trainer.plugins import parameter_for
from trainer.schema.base import Key
from trainer.schema.checks import SCORING_MODES, TRAINING_MODES
from trainer.schema.custom import (
    ARGS,
    CONVERT,
    NO_IMPORT_PATH,
    PARTIAL,
    RECURSIVE,
    TARGET,
    code_targets,
    is_import_path,
    shared_keys,
)
from trainer.schema.run import RunSpec
from trainer.schema.shape import Shape, Tree, dotted, target_nodes, value_at
from trainer.schema.wording import spelled

_CALLED_LATER = (("optimizer",), ("task", "loss"), ("task", "metrics"))
"""These get more arguments than the config gives, so `_partial_` says nothing new."""


def assign_shared_keys(
    stack: Stack, saved: SavedRun | None, mode: Any, problems: Problems
) -> set[Key]:
    """Give each of `shared_keys` to the class or to the node. Returns those spelled `_KEY_`.

    A saved run has decided already, so only a new run's class is imported to ask it.
    """
    marked = set(saved.marked if saved else ())
    for at, node, kind in list(target_nodes(stack.tree)):
        for name in shared_keys(at, kind):
            key, alias = (*at, name), (*at, "args", f"_{name}_")
            if name in node and stack.origins[key] != SAVED:
                with problems.collect() if mode in TRAINING_MODES else Problems().collect():
                    _offer_to_class(stack, key, saved, mode)
            if (value := value_at(stack.tree, alias, Edit.RESET)) is not Edit.RESET:
                origin = stack.origins[alias]
                stack.push(
                    Layer(nested(alias, Edit.RESET), origin), Layer(nested(key, value), origin)
                )
                marked.add(key)
    return marked


def _offer_to_class(stack: Stack, key: Key, saved: SavedRun | None, mode: Any) -> None:
    """Move the key under `args`, if the class takes it."""
    at, name = key[:-1], key[-1]
    argument = (*at, "args", name)
    if saved is not None:
        if (before := value_at(saved.tree, argument, Edit.RESET)) is Edit.RESET:
            return
        is_text, own = isinstance(before, str), value_at(saved.tree, key, Edit.RESET)
    else:
        path = value_at(resolve(stack.tree).tree, (*at, "target"))
        if mode in ("inspect", "report") or not is_import_path(path):
            return
        if mode in TRAINING_MODES:
            from trainer.runtime.gpus import stay_forkable  # it imports torch

            stay_forkable()
        if (parameter := parameter_for(dotted(at), path, name)) is None:
            return
        is_text, own = parameter.annotation in (str, "str"), Edit.RESET
        stack.notices.append(
            f"{dotted(key)} goes to {path}, which takes it. "
            f"For train's own key, write {dotted(at)}._{name}_."
        )
    value, origin = value_at(stack.tree, key), stack.origins[key]
    if not isinstance(value, Unquoted):
        value = as_argument(value)
    elif not is_text:
        with contextlib.suppress(ValueError):
            value = interpret(parse_flow(value) if value[0] in "[{" else Bare(value), Shape())
    stack.push(Layer(nested(key, own), SAVED), Layer(nested(argument, value), origin))


def keep_text_arguments(stack: Stack, saved: SavedRun) -> None:
    """Migrate a run from before 0.2.0, where `norm: true` reached a class as the text `true`."""
    for at, node, _ in target_nodes(saved.tree) if saved.launch.first_version is None else ():
        for name, before in node.get("args", {}).items():
            now = value_at(stack.tree, key := (*at, "args", name))
            if isinstance(now, bool) and isinstance(before, str) and before.lower() == spelled(now):
                stack.push(Layer(nested(key, before), SAVED))


def check_arguments(tree: Tree, origins: Mapping[Key, str]) -> Iterator[Problem]:
    """Refuse the arguments that a class would not get as they were meant."""
    for at, node, _ in target_nodes(tree):
        arguments, key = node.get("args"), (*at, "args")
        if not isinstance(arguments, dict):
            continue
        found = list(_misread(arguments, key, is_call=True))
        if arguments.get(PARTIAL) is True and at[:2] not in _CALLED_LATER:
            reason = "Only an optimizer, a loss, a metric or an argument can be partial."
            found.append(((*key, PARTIAL), f"{reason} This class is called at once. Leave it out."))
        yield from (Problem(dotted(k), reason) for k, reason in found if origins.get(k) != SAVED)


def _misread(
    value: Any, key: Key, is_call: bool = False, recursive: bool = True
) -> Iterator[tuple[Key, str]]:
    if isinstance(value, Disputed):
        yield (
            key,
            (
                f"For a class's argument, {value} may be text or a truth value or number. "
                "Write true, false or a decimal number, or put the text in quotes."
            ),
        )
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _misread(item, (*key, str(index)), recursive=recursive)
    elif isinstance(value, dict):
        is_call = is_call or (recursive and TARGET in value)
        recursive = recursive and not (is_call and value.get(RECURSIVE) is False)
        for name, item in value.items():
            if is_call and (reason := _wrong_for_hydra(name, item)):
                yield (*key, name), reason
            else:
                yield from _misread(item, (*key, name), recursive=recursive)


def _wrong_for_hydra(name: str, value: Any) -> str | None:
    if name == TARGET and not is_import_path(value):
        return NO_IMPORT_PATH
    if name in (PARTIAL, RECURSIVE) and not isinstance(value, bool):
        return "Expected true or false."
    if name == ARGS and not isinstance(value, list):
        return "Expected a list of the positional arguments."
    if name == CONVERT and value not in ("all", "partial", "object"):
        return "Arguments arrive as plain lists and dicts, as under `all`. Leave it out."
    return None


def untrusted(spec: RunSpec, named_again: list[Tree]) -> Iterator[Problem]:
    """Refuse the code that this mode would import, and that only the saved run names."""
    if spec.trust_code:
        return
    vouched = set(_named_code(named_again, ()))
    for node, key, path in code_targets(spec):
        if path not in vouched and _is_imported(spec, node):
            yield Problem(
                dotted(key),
                f"The run names the code {path}, and importing it runs it. If you trust the run, "
                f"add trust_code=true, or name it again: {dotted(key)}={path}",
            )


def _named_code(value: Any, key: Key) -> Iterator[str]:
    """The import paths in layers, which need not be whole or valid."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _named_code(item, (*key, name))
    elif isinstance(value, list):
        for item in value:
            yield from _named_code(item, key)
    elif isinstance(value, str) and (
        key[-1] in (TARGET, "target")
        or key[:2] in (("callbacks", "hooks"), ("callbacks", "lr_function"))
    ):
        yield value


def _is_imported(spec: RunSpec, node: Key) -> bool:
    """Whether this mode imports the code of the node with this key."""
    if spec.mode in TRAINING_MODES:
        return True
    if node in (("model",), ("task",)):
        return spec.mode not in ("inspect", "report")
    if node[0] == "data":
        return spec.mode in (*SCORING_MODES, "predict") and not (spec.input or spec.prompt)
    return spec.mode in SCORING_MODES and node[0] == "task"
