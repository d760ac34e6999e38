"""The schema's rules in plain words, for error messages."""

from collections.abc import Iterable
from typing import Any

from trainer.errors import nearest
from trainer.schema.base import Key
from trainer.schema.interval import Interval
from trainer.schema.shape import Scalar, Shape, all_keys, dotted

# Upper bounds from here on only guard against overflow; nobody needs to hear of them.
HUGE = 10**15
_LIMITS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
_NOUNS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    Interval: "an interval",
}
# MindSpore's options, where ours has a name that no near match would find.
_OUR_NAMES = {
    "amp_level": "precision",
    "collect_freq": "every",
    "collect_tensor_freq": "tensors_every",
    "computility": "peak",
    "custom_lineage_data": "fields",
    "enable_ma_collector": "rank_files",
    "full_flops": "whole_model",
    "histogram_regular": "histograms",
    "landscape_size": "size",
    "learning_rate_function": "function",
    "max_file_size": "max_bytes",
    "mode": "direction",
    "save_mindir": "export",
}


def spelled(value: Any) -> str:
    """A value as the command line spells it."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{k}: {spelled(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(spelled, value)) + "]"
    if isinstance(value, Interval):
        return str(value.written())
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(value)


def either(words: Iterable[str]) -> str:
    """Join words as `a, b or c`."""
    *first, last = dict.fromkeys(words)
    return f"{', '.join(first)} or {last}" if first else last


def accepted(shape: Shape, exact: bool = False) -> str:
    """What a key accepts. `exact` also gives the bounds that are too large to matter."""
    words = [_scalar(scalar, shape.path, exact) for scalar in shape.scalars]
    words += map(spelled, shape.choices)
    if shape.item:
        words.append(f"a list (each item: {accepted(shape.item)})")
    words += shape.types
    if shape.nodes and not shape.types and "path" in shape.names:
        words.append("a path")
    if shape.nodes or shape.entry:
        words.append("a mapping")
    if shape.nullable:
        words.append("null")
    return either(words or ["nothing"])


def _scalar(scalar: Scalar, path: bool, exact: bool) -> str:
    noun = "a path" if path and scalar.kind is str else _NOUNS.get(scalar.kind, "a value")
    limits = [
        f"{_LIMITS[name]} {bound:,}"
        for name in _LIMITS
        if (bound := scalar.bounds.get(name)) is not None and (exact or bound < HUGE)
    ]
    return f"{noun} ({', '.join(limits)})" if limits else noun


def unknown_key(key: Key, parent: Shape, any_type: Shape) -> str:
    """Why `key` is refused, and where the user may have meant to go."""
    *above, name = key
    owner = dotted(tuple(above)) or "The config"
    if len(any_type.nodes) > len(parent.nodes):
        owner = either(parent.types)
        having = [kind for kind, node in any_type.types.items() if name in node.model_fields]
        if having:
            group = dotted(tuple(above))
            return f"{owner} has no such key. It needs {either(f'{group}={k}' for k in having)}."
    reason = f"{owner} has no such key."
    if "." in name:
        return f"{reason} In YAML, nest the keys: {name.replace('.', ': {', 1)}: ...}}"
    meant = _meant(key, parent)
    if meant:
        return f"{reason} Did you mean {either(meant)}?"
    return f"{reason}\nIts keys: {', '.join(parent.names)}" if parent.names else reason


def _meant(key: Key, parent: Shape) -> list[str]:
    *above, name = key
    if (ours := _OUR_NAMES.get(name)) in parent.names:
        return [dotted((*above, str(ours)))]
    known = list(all_keys())
    sibling = nearest(name, parent.names)
    namesakes = [dotted(other) for other in known if other[-1] == name]
    if sibling and not (namesakes and abs(len(sibling) - len(name)) > 1):
        return [dotted((*above, sibling))]
    if namesakes:
        return namesakes[:3]
    # `learning_rate` is `lr`, and `optimizer_lr` is `optimizer.lr`.
    initials = "".join(word[:1] for word in name.split("_"))
    spelt_out = [dotted(k) for k in known if k[-1] == initials or "_".join(k) == name]
    near = nearest(name, (other[-1] for other in known))
    return (spelt_out or [dotted(other) for other in known if other[-1] == near])[:3]
