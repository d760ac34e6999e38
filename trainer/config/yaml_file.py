"""YAML in and out. Reading builds no objects, guesses no types and has limits."""

from pathlib import Path
from typing import Any

import yaml
from yaml.reader import Reader, ReaderError

from trainer.config.values import Bare, as_number
from trainer.errors import InputError, refuse
from trainer.schema.shape import Tree

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 50_000
"""With aliases expanded."""

_STANDARD_TAG = "tag:yaml.org,2002:"


def read_bytes(path: Path, shown: str) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise refuse(shown, f"It cannot be read: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise refuse(shown, f"A config file may hold at most {MAX_BYTES:,} bytes.")
    return content


def read_text(path: Path, shown: str) -> str:
    """The file as PyYAML decodes it, with its comments."""
    content = read_bytes(path, shown)
    try:
        text: str = Reader(content).prefix(len(content))
    except ReaderError as error:
        if error.encoding != "utf-8":
            reason = f"This is not valid YAML: {error.reason}. Save it as UTF-8."
            raise refuse(shown, reason) from None
        line = content.count(b"\n", 0, error.position) + 1
        raise refuse(f"{shown}, line {line}", "This is not UTF-8. Save it as UTF-8.") from None
    return text.removeprefix("\ufeff").removesuffix("\0")


def parse_yaml(text: str, shown: str) -> Tree:
    """Parse a file's mapping. Each scalar in it is a string, and `Bare` if it had no quotes."""
    try:
        _check_events(text, shown)
        root = yaml.compose(text, yaml.CSafeLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        reason = (
            f"This is not valid YAML: {', '.join(filter(None, [error.context, error.problem]))}."
        )
        if mark and "\t" in text[mark.index : mark.index + 1]:
            reason += " Indent with spaces, not tabs."
        raise refuse(f"{shown}, line {mark.line + 1}" if mark else shown, reason) from None
    tree = _Builder(shown).build(root, depth=0) if root else {}
    if tree == "":
        return {}
    if not isinstance(tree, dict):
        raise refuse(shown, "Expected lines of the form `key: value`.")
    return tree


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        # To PyYAML `1e5` is text that needs no quotes. It also mangles rare line breaks.
        quoted = as_number(data) is not None or not data.isprintable()
        return self.represent_scalar(_STANDARD_TAG + "str", data, style='"' if quoted else None)


_Dumper.add_representer(str, _Dumper.represent_str)


def dump_yaml(tree: Tree) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10**6)


def _at(shown: str, place: Any, reason: str) -> InputError:
    return refuse(f"{shown}, line {place.start_mark.line + 1}", reason)


def _check_events(text: str, shown: str) -> None:
    """Enforce the limits on the flat event stream, before the parser recurses."""
    depth = values = 0
    for event in yaml.parse(text, yaml.CSafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        values += isinstance(event, yaml.NodeEvent)
        if depth > MAX_DEPTH:
            raise _at(shown, event, f"A config may nest at most {MAX_DEPTH} levels deep.")
        if values > MAX_VALUES:
            raise _at(shown, event, f"A config may hold at most {MAX_VALUES:,} keys and values.")
        if tag := getattr(event, "tag", None):
            tag = tag.replace(_STANDARD_TAG, "!!")
            raise _at(shown, event, f"A config is plain data, and takes no tag such as {tag}.")


class _Builder:
    def __init__(self, shown: str) -> None:
        self.shown = shown
        self.values = 0

    def build(self, node: yaml.Node, depth: int) -> Any:
        self.values += 1
        if self.values > MAX_VALUES or depth > MAX_DEPTH:
            limits = f"{MAX_VALUES:,} values or {MAX_DEPTH} levels"
            raise _at(self.shown, node, f"Its aliases expand to more than {limits}.")
        if isinstance(node, yaml.ScalarNode):
            if "\0" in node.value:
                raise _at(self.shown, node, "A value cannot hold a NUL character.")
            return node.value if node.style else Bare(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, depth + 1) for item in node.value]
        return self._mapping(node, depth)

    def _mapping(self, node: yaml.Node, depth: int) -> Tree:
        own: Tree = {}
        inherited: Tree = {}
        for key, item in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _at(self.shown, key, "A key must be a plain name.")
            value = self.build(item, depth + 1)
            if key.tag == _STANDARD_TAG + "merge":
                for base in value if isinstance(value, list) else [value]:
                    if not isinstance(base, dict):
                        raise _at(self.shown, key, "`<<` merges only mappings.")
                    inherited = base | inherited
            elif key.value in own:
                raise _at(self.shown, key, f'"{key.value}" is given twice. Keep one, or join them.')
            else:
                own[key.value] = value
        return inherited | own
