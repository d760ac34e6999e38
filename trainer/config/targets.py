"""`_target_` nodes: their short form, and whether a saved run's may be imported."""

from collections.abc import Iterator, Mapping
from typing import Any

from trainer.config.values import Disputed, Listed
from trainer.errors import Problem
from trainer.schema.checks import TRAINING_MODES
from trainer.schema.custom import CUSTOM, TARGET, TargetSpec
from trainer.schema.run import RunSpec
from trainer.schema.shape import Key, Shape, Tree, dotted, leaves, shape_at, value_at, within
from trainer.schema.task import SupervisedSpec


def spelled_out(update: Tree, node: Tree, shape: Shape) -> Tree:
    """A layer's `update` of `node`, with a class's arguments under `args`."""
    if shape.is_switch_map:
        return _custom_callbacks(update, node)
    kind = next((kind for kind in shape.nodes if issubclass(kind, TargetSpec)), None)
    if kind is None:
        return update
    update = dict(update)
    if TARGET in update:
        update["target"] = update.pop(TARGET)
        if shape.types:
            update.setdefault("type", CUSTOM)
    if shape.types and update.get("type", node.get("type")) != CUSTOM:
        return update
    own = {name: value for name, value in update.items() if name in kind.model_fields}
    arguments = {name: _as_given(value) for name, value in update.items() if name not in own}
    if arguments and isinstance(own.setdefault("args", {}), dict):
        own["args"] = own["args"] | arguments
    return own


def _as_given(value: Any) -> Any:
    # A built-in type has a list of that name, which is nothing to this class.
    return value[0] if isinstance(value, Listed) else value


def _custom_callbacks(update: Tree, node: Tree) -> Tree:
    known = node[CUSTOM] if isinstance(node.get(CUSTOM), dict) else {}
    moved = {
        name: value
        for name, value in update.items()
        if name in known or (isinstance(value, dict) and TARGET in value)
    }
    rest = {name: value for name, value in update.items() if name not in moved}
    return rest | {CUSTOM: moved} if moved else rest


def check_arguments(tree: Tree, origins: Mapping[Key, str], saved: str) -> Iterator[Problem]:
    """Refuse what a class would not get as it was meant. Origin `saved` marks a run's own keys."""
    for at in origins:
        if at[-1] != "args" or not any(issubclass(n, TargetSpec) for n in shape_at(at[:-1]).nodes):
            continue
        arguments = value_at(tree, at)
        for key, origin in origins.items():
            if within(key, at) and key != at and origin != saved:
                name = key[len(at) :]
                if reason := _misread(name, value_at(arguments, name), arguments, at[0]):
                    yield Problem(dotted(key), reason)


def _misread(key: Key, value: Any, arguments: Any, group: str) -> str | None:
    if isinstance(value, Disputed):
        return (
            f"For a class's argument, {value} may be text or a truth value or number. Write true, "
            "false or a decimal number, or put the text in quotes."
        )
    if len(key) > 1 and key[-1] == TARGET and value_at(arguments, ("_recursive_",)) is not False:
        return f"An argument cannot be a {TARGET}. Name a function that makes both."
    # An optimizer is always made later, once there are parameters.
    if key == ("_partial_",) and value is not False and (group, value) != ("optimizer", True):
        return "Only an optimizer can be partial: this class is called at once. Leave it out."
    if key == ("_convert_",) and value not in ("all", "partial", "object"):
        return "Arguments arrive as plain lists and dicts, as under `all`. Leave it out."
    if key == ("_args_",) and value != []:
        return "Arguments are passed by name. Give each its name, or name a function that does."
    return None


def untrusted(spec: RunSpec, named_again: list[Tree]) -> Iterator[Problem]:
    """A run directory is data: it cannot make us import what the user has not named."""
    if spec.trust_code:
        return
    vouched = {
        value for tree in named_again for key, value in leaves(tree) if _is_target(key, value)
    }
    for key, target in _imported(spec):
        if target not in vouched:
            yield Problem(
                dotted(key),
                f"The run names the code {target}, and importing it runs it. If you trust the run, "
                f"add trust_code=true, or name it again: {dotted(key)}={target}",
            )


def _is_target(key: Key, value: Any) -> bool:
    names_function = key[:2] in (("callbacks", "hooks"), ("callbacks", "lr_function"))
    return (names_function or key[-1] in (TARGET, "target")) and isinstance(value, str)


def _imported(spec: RunSpec) -> Iterator[tuple[Key, str]]:
    nodes: dict[Key, object] = {} if spec.mode == "inspect" else {("model",): spec.model}
    if spec.mode in TRAINING_MODES or (spec.mode == "eval" and spec.input is None):
        nodes["data",] = spec.data

    if spec.mode not in ("inspect", "report"):
        nodes["task",] = spec.task
    if spec.mode in (*TRAINING_MODES, "eval") and isinstance(spec.task, SupervisedSpec):
        nodes["task", "loss"] = spec.task.loss
        nodes |= {("task", "metrics", str(at)): each for at, each in enumerate(spec.task.metrics)}
    if spec.mode in TRAINING_MODES:
        nodes["optimizer",] = spec.optimizer
        nodes |= {("callbacks", name): node for name, node in spec.callbacks.custom.items()}
        yield from ((("callbacks", *key), path) for key, path in spec.callbacks.functions.items())
    for key, node in nodes.items():
        if isinstance(node, TargetSpec):
            yield (*key, TARGET), node.target
