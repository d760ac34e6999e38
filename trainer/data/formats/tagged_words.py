"""Tells whether a file holds words with their tags, and turns cells into lists of them."""

import ast
import json
import re
import unicodedata
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from trainer.data.formats.unpack import unpacked_name
from trainer.data.spelling import name_key

# In each list, the first that a table has is taken.
TOKENS = ("tokens", "words", "form", "token", "word")
TAGS = (
    *("ner_tags", "tags", "labels", "ner", "ner_labels", "ner_tag", "tag", "label"),
    *("upos", "pos_tags", "pos", "chunk_tags"),
)
TEXT = "text"
"""The column of sentences that are not yet cut into words."""

_CONLL_ENDINGS = (".conll", ".conllu", ".conllup", ".iob", ".iob2", ".bio")
_SAMPLE_BYTES = 2**14
_TAG = r"(?:O|[BIESLUM]-\S+|[A-Z]{2,6}\$?|[.,:])"
_TAGGED_WORD = re.compile(rf"\S+(?:[ \t]\S+){{0,8}}[ \t]{_TAG}|\d+(?:\t[^\t]+){{9}}")
_STRING = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_PYTHON_LIST = re.compile(rf"\[(?:\s*(?:{_STRING.pattern})\s*,?)*+\s*\]")
_NUMBERS = re.compile(r"\[[-\d\s]*\]")
_UNSPACED = re.compile(r"([\u3040-\u30ff\u3400-\u9fff])")


def is_one_of(name: str, names: Iterable[str]) -> bool:
    return name_key(name) in map(name_key, names)


def is_conll(text: bytes, path: Path) -> bool:
    """Whether a file's name or its first lines show a word and its tags on each line."""
    if unpacked_name(path.name).lower().endswith(_CONLL_ENDINGS):
        return True
    lines = [line.strip() for line in text[:_SAMPLE_BYTES].decode(errors="ignore").split("\n")[:-1]]
    lines = [line for line in lines if not line.startswith(("# ", "-DOCSTART-"))]
    filled = list(filter(None, lines))
    sentences = len(re.findall(r"[^\n]\n\n", "\n".join([*lines, ""])))
    tagged = [line for line in filled if _TAGGED_WORD.fullmatch(line)]
    return (
        2 <= sentences <= len(filled) / 3
        and tagged[:1] == filled[:1]
        and len(tagged) >= 0.9 * len(filled)
        and len({len(line.split("\t" if "\t" in line else " ")) for line in tagged}) == 1
    )


def items_of(cell: str) -> list[str | None]:
    """The items of a list as JSON, Python or NumPy writes it, or else those between spaces."""
    if cell.startswith("[") and cell.endswith("]"):
        with suppress(ValueError, RecursionError):
            return [None if item is None else _spelled(item) for item in json.loads(cell)]
        if _NUMBERS.fullmatch(cell):
            return [*cell[1:-1].split()]
        if _PYTHON_LIST.fullmatch(cell):
            with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
                return [ast.literal_eval(item) for item in _STRING.findall(cell)]
    return [item for item in re.split(r"[ \t\r\n]+", cell) if item]


def _spelled(item: object) -> str:
    return item if isinstance(item, str) else json.dumps(item, ensure_ascii=False)


def is_list_of_words(cell: str) -> bool:
    return bool(_PYTHON_LIST.fullmatch(cell))


def words_of(text: str) -> list[str]:
    """Cut plain text at spaces, and around the punctuation at either end of a word."""
    words: list[str] = []
    for chunk in _UNSPACED.sub(r" \1 ", text).split():
        inner = [at for at, char in enumerate(chunk) if not _is_punctuation(char)]
        start, end = (inner[0], inner[-1] + 1) if inner else (0, len(chunk))
        start -= chunk[:start].endswith(("#", "@"))
        words += [*chunk[:start], chunk[start:end], *chunk[end:]]
    return words


def _is_punctuation(char: str) -> bool:
    return unicodedata.category(char).startswith("P")
