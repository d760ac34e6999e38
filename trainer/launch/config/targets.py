"""`_target_` nodes: their short form, and whether a saved run's may be imported."""

from collections.abc import Iterator
from typing import Any

from trainer.errors import Problem
from trainer.launch.config.values import Listed
from trainer.spec.checks import TRAINING_MODES
from trainer.spec.custom import CUSTOM, TARGET, TargetSpec
from trainer.spec.run import RunSpec
from trainer.spec.shape import Key, Shape, Tree, dotted, leaves


def spelled_out(update: Tree, node: Tree, shape: Shape) -> Tree:
    """A layer's `update` of `node`, with a class's arguments under `args`."""
    if shape.switchboard:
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
    known = node.get(CUSTOM) or {}
    moved = {
        name: value
        for name, value in update.items()
        if name in known or (isinstance(value, dict) and TARGET in value)
    }
    rest = {name: value for name, value in update.items() if name not in moved}
    return rest | {CUSTOM: moved} if moved else rest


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
    if spec.mode in TRAINING_MODES:
        nodes["optimizer",] = spec.optimizer
        nodes |= {("callbacks", name): node for name, node in spec.callbacks.custom.items()}
        yield from ((("callbacks", *key), path) for key, path in spec.callbacks.functions.items())
    for key, node in nodes.items():
        if isinstance(node, TargetSpec):
            yield (*key, TARGET), node.target
