"""Values of one's own: those under `vars`, and other top-level keys that references use."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from trainer.config.layers import Layer, Stack, nested
from trainer.config.references import VARS
from trainer.config.values import Reference
from trainer.errors import Problem, did_you_mean
from trainer.schema.base import Key
from trainer.schema.shape import ROOT, dotted, leaves, within

_REFERRED = re.compile(r"\$\{\s*(?:oc\.select:\s*)?([\w.]+)")


def adopt_own_values(stack: Stack, files: Iterable[Layer], typed: Iterable[Layer]) -> None:
    """Move the top-level keys that the schema lacks and a reference uses, like `paths`, to `vars`.

    A `typed` value that no file has and nothing refers to is refused, as it would have no effect.
    """
    trees = [layer.values for layer in files]
    referred = {key for tree in (stack.tree, *trees) for key in _referred(tree)}
    for layer in typed:
        stack.problems += _misspelt(layer, trees, referred)
    own = stack.tree.get(VARS)
    used = {key[0] for key in referred} | set(own if isinstance(own, dict) else ())
    for name in [name for name in stack.tree if name in used and name not in ROOT.names]:
        for key, value in leaves({name: stack.tree.pop(name)}):
            stack.push(Layer(nested((VARS, *key), value), stack.origins[key]))
        stack.origins = {k: origin for k, origin in stack.origins.items() if k[0] != name}
        stack.adopted.add(name)


def _referred(value: Any) -> Iterator[Key]:
    if isinstance(value, Reference):
        yield from (tuple(name.split(".")) for name in _REFERRED.findall(value))
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _referred(item)


def _misspelt(layer: Layer, trees: list[Any], referred: set[Key]) -> Iterator[Problem]:
    own = {VARS, *(key[0] for key in referred if key[0] not in ROOT.names)}
    stated = [key for tree in trees for key, _ in leaves(tree) if key[0] in own]
    for key, _ in leaves(layer.values):
        if key[0] in own and not any(
            within(key, k) or within(k, key) for k in (*stated, *referred)
        ):
            hint = did_you_mean(dotted(key), map(dotted, stated))
            # A reference such as ${vars.sizes.${vars.size}} names only what its keys lie under.
            if not any(other[-1] == "" and within(key, other[:-1]) for other in referred):
                yield Problem(dotted(key), f"No file has it, and nothing refers to it.{hint}")
