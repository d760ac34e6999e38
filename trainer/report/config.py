"""A config, as it differs from the defaults."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from trainer.report.markup import Html, note, section, table, tag
from trainer.report.values import shortened, spelled
from trainer.schema.base import Key
from trainer.schema.secrets import masked
from trainer.schema.shape import ROOT, Shape, dotted

Difference = tuple[str, str, str]
"""A key, its value and its default, all spelled."""

_COLUMNS = [("Key", "code"), ("Value", "code.value"), ("Default", "code.muted.default")]
_MOST_ROWS = 300


def differences(
    config: Mapping[str, Any], shape: Shape = ROOT, at: Key = ()
) -> Iterator[Difference]:
    """Yield each key of `config` that differs from its default."""
    default_type, shape = shape.default_type, shape.narrowed(config)
    for name, value in config.items():
        key, child = (*at, str(name)), shape.child(str(name))
        if isinstance(value, dict) and (child.nodes or (child.entry and value)):
            inner = list(differences(value, child, key))
            yield from inner or [(dotted(key), "on", "off")] * (child.default is None)
            continue
        default = default_type if name == "type" and default_type else child.dumped_default
        default = _plain(default)
        # A key such as task.loss may be a node or a word, and a word is shown as it is.
        default = "on" if child.nodes and isinstance(default, dict) else default
        if value != default:
            shown = spelled(masked(dotted(key), value))
            yield shortened(dotted(key), 200), shown, spelled(default) if child.field else ""


def _plain(default: Any) -> Any:
    return to_jsonable_python(default, fallback=str)


def config_section(rows: list[Difference], remark: str) -> Html:
    if not rows:
        return Html()
    if len(rows) > _MOST_ROWS:
        remark += f" These are the first {_MOST_ROWS} of {len(rows):,}."
    return section("Config", tag("div.config", table(_COLUMNS, rows[:_MOST_ROWS])), note(remark))
