"""Recognizes data that would pass for a table or a text, and is for another task."""

import re
from collections.abc import Sequence
from pathlib import Path

from trainer.data.cells import Column, Table
from trainer.data.formats.chat_columns import names_chats
from trainer.data.formats.unpack import unpacked_name
from trainer.errors import refuse
from trainer.wording import quoted

_MESSAGES = r"(?s)\[\s*\{.*"
# Two words, or a run of a script that is written without spaces. A list of classes is none.
_SENTENCE = (
    r"(?s)(?:[^\[].*)?(?:\pL{2}\S*\s.*\pL{2}|[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]{5}).*"
)
_FEWEST_SENTENCES = 20
_ENTITY_TAGS = r"(?:(?:O|[BIESLU]-\S+)(?: +|$))+"
_TAGGED_WORD = re.compile(
    r"\S+(?:[ \t]\S+){0,8}[ \t](?:O|[BIESLU]-\S+|[A-Z]{2,6}\$?|[.,:])|\d+(?:\t[^\t]+){9}"
)
_SAMPLE_BYTES = 2**14


def refuse_generation(table: Table, labels: Sequence[str], task_type: str) -> None:
    """Refuses a table whose label is a text to write, or that has no label and holds chats."""
    if not labels and names_chats(table.columns):
        raise refuse(
            "data.type",
            f"{table.path.name} holds conversations. To train on them, set data=chat. To predict a "
            "class or a number from them, set data.label.",
        )
    for column in filter(None, map(table.find, labels)):
        if _is_mostly(column, _MESSAGES) or (task_type == "auto" and _is_free_text(column)):
            raise refuse(
                "data.label",
                f"Column {quoted(column.name)} holds free text or messages, such as "
                f"{quoted(column.text(int(column.present().argmax())))}. To learn to write "
                "it, set data=chat, with data.prompt and data.response in place of data.label. If "
                "each cell is a class or lists classes, set task=classification or multilabel.",
            )


def _is_mostly(column: Column, pattern: str) -> bool:
    sample = column.sample()
    return bool(2 * sample.matches(pattern).sum() > sample.present().sum())


def _is_free_text(column: Column) -> bool:
    """Whether the cells are sentences, and most of them differ."""
    sample = column.sample()
    different = len(sample.cells.unique())
    varied = different >= _FEWEST_SENTENCES and 2 * different > sample.present().sum()
    return varied and _is_mostly(column, _SENTENCE) and not _is_mostly(column, _ENTITY_TAGS)


def refuse_tagged_words(text: bytes, path: Path, key: str) -> None:
    """Refuses CoNLL: a word and its tags on each line, and an empty line after each sentence."""
    lines = [line.strip() for line in text[:_SAMPLE_BYTES].decode(errors="ignore").split("\n")[:-1]]
    filled = [line for line in lines if line and not line.startswith("# ")]
    sentences = len(re.findall(r"[^\n]\n\n", "\n".join([*lines, ""])))
    tagged = [line for line in filled if _TAGGED_WORD.fullmatch(line)]
    if unpacked_name(path.name).lower().endswith((".conll", ".conllu")) or (
        2 <= sentences <= len(filled) / 3
        and tagged[:1] == filled[:1]
        and len(tagged) >= 0.9 * len(filled)
        and len({len(line.split("\t" if "\t" in line else " ")) for line in tagged}) == 1
    ):
        raise refuse(
            key,
            f"{path.name} has a word and its tag on each line, as in CoNLL. Training a tagger is "
            "not supported yet.",
        )
