"""`--cfg`: a command's config as its files and arguments state it, spelled as Hydra prints it."""

from typing import Any

from trainer.config.flags import Flags
from trainer.config.layers import Stack
from trainer.config.origins import located
from trainer.config.references import VARS, escaped, resolve
from trainer.config.stacking import Command, stack_layers
from trainer.config.values import MISSING, Edit, Reference
from trainer.config.yaml_file import dump_yaml
from trainer.errors import InputError, Problems, did_you_mean, refuse
from trainer.schema.custom import CUSTOM, TARGET
from trainer.schema.secrets import concealed
from trainer.schema.shape import ROOT, Shape, Tree, dotted, leaves, value_at

_ABSENT = object()


def printed_config(command: Command, flags: Flags) -> str:
    """The YAML for `--cfg`. It is not validated, and has no default that nothing states."""
    problems = Problems()
    stack = stack_layers(command, problems).stack
    problems.found += stack.problems
    tree = _resolved(stack, flags, problems) if flags.resolve else stack.tree
    if problems.found:
        raise InputError(*located(problems.found, stack, command.home))
    tree = concealed(_as_written(tree, ROOT, escape=not flags.resolve))
    tree |= {name: tree[VARS].pop(name) for name in stack.adopted if name in tree.get(VARS, ())}
    # The directory that Hydra's keys give is none of the job's.
    if str(stack.tree.get("run_dir")).startswith("${hydra."):
        tree.pop("run_dir", None)
    shown = {
        name: value
        for name, value in tree.items()
        if _is_shown(name, flags) and (name != VARS or value or not stack.adopted)
    }
    return _package(shown, flags.package) if flags.package else dump_yaml(shown)


def _is_shown(name: str, flags: Flags) -> bool:
    return flags.cfg == "all" or (name == "hydra") == (flags.cfg == "hydra")


def _resolved(stack: Stack, flags: Flags, problems: Problems) -> Tree:
    """The tree with its references resolved. `???` stays, as do Hydra's own that have no value."""
    resolved = resolve(stack.tree)
    for key, failure in resolved.failures.items():
        stated, parent = value_at(stack.tree, key), value_at(resolved.tree, key[:-1])
        if (stated == MISSING or key[0] == "hydra") and isinstance(parent, dict):
            parent[key[-1]] = stated
        elif _is_shown(key[0], flags):
            problems.found.append(failure)
    return resolved.tree


def _as_written(value: Any, shape: Shape, escape: bool) -> Any:
    """Plain values, with a `_target_` beside its arguments and one's own callbacks by name."""
    if isinstance(value, list):
        return [_as_written(item, shape.item or Shape(), escape) for item in value]
    if isinstance(value, str):
        return escaped(str(value)) if escape and not isinstance(value, Reference) else str(value)
    if not isinstance(value, dict):
        return value
    node = {
        name: _as_written(item, shape.child(name), escape)
        for name, item in value.items()
        if item is not Edit.RESET
    }
    if shape.is_switch_map:
        custom = node.pop(CUSTOM, {})
        return None if node == dict.fromkeys(shape.switches) and not custom else node | custom
    if shape.target_node and "target" in node:
        node.pop("type", None)
        arguments = node.pop("args", {})
        return {TARGET: node.pop("target"), **node, **arguments}
    return node


def _package(tree: Tree, package: str) -> str:
    if package == "_global_":
        return dump_yaml(tree)
    node = value_at(tree, tuple(package.split(".")), _ABSENT)
    if node is _ABSENT:
        hint = did_you_mean(package, {*tree, *(dotted(key) for key, _ in leaves(tree))})
        raise refuse(f"--package={package}", f"The config states no such key.{hint}")
    text = dump_yaml(node).removesuffix("...\n")
    return f"# @package {package}\n{text}" if isinstance(node, dict) else text
