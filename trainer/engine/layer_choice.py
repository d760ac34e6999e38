"""Finds the layers of a model that a key's patterns name."""

from collections.abc import Iterator, Sequence

from torch import nn

from trainer.errors import Problems, did_you_mean
from trainer.runtime.names import matches
from trainer.wording import listing, quoted

_NEVER_CALLED = (nn.ModuleList, nn.ModuleDict)
_CONTAINERS = (nn.Sequential, *_NEVER_CALLED)


def matching_layers(model: nn.Module, patterns: Sequence[str], key: str) -> list[nn.Module]:
    """The layers whose name or type a pattern matches. Each pattern must match one."""
    layers = {name: m for name, m in model.named_modules(remove_duplicate=False) if name}
    problems = Problems()
    found: list[nn.Module] = []
    for pattern in patterns:
        matched = [
            layer
            for name, layer in layers.items()
            if any(matches(label, pattern) for label in (name, *_types(layer)))
        ]
        if not matched:
            types = sorted({type(layer).__name__ for layer in layers.values()})
            problems.add(
                key,
                f"{quoted(pattern)} matches no layer.{did_you_mean(pattern, [*layers, *types])}\n"
                f"Names: {listing(list(layers))}\nTypes: {listing(types)}",
            )
        found += [called for layer in matched for called in _called(layer)]
    problems.raise_if_any()
    return list(dict.fromkeys(found))


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The outermost members of a stack that have layers of their own: a transformer's blocks."""
    found = []
    for child in model.children():
        stacked = isinstance(model, _CONTAINERS) and not isinstance(child, _CONTAINERS)
        found += [child] if stacked and list(child.children()) else blocks_of(child)
    return list(dict.fromkeys(found))


def outermost(layers: Sequence[nn.Module]) -> list[nn.Module]:
    """Those of `layers` that are inside no other of them."""
    inner = {part for layer in layers for part in layer.modules() if part is not layer}
    return [layer for layer in layers if layer not in inner]


def _types(layer: nn.Module) -> list[str]:
    """The names of its classes, and their `pattern_alias`, which stored configs may use."""
    kinds = [kind for kind in type(layer).__mro__ if kind not in (nn.Module, object)]
    aliases = [vars(kind)["pattern_alias"] for kind in kinds if "pattern_alias" in vars(kind)]
    return [*(kind.__name__ for kind in kinds), *aliases]


def _called(layer: nn.Module) -> Iterator[nn.Module]:
    if isinstance(layer, _NEVER_CALLED):
        for child in layer.children():
            yield from _called(child)
    else:
        yield layer
