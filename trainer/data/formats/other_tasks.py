"""Recognizes data that would pass for a table or a text, and is for another task."""

from collections.abc import Sequence
from pathlib import Path

from trainer.data.cells import Column, Table
from trainer.data.formats.chat_columns import names_chats
from trainer.data.formats.tagged_words import is_conll
from trainer.errors import refuse
from trainer.wording import quoted

_MESSAGES = r"(?s)\[\s*\{.*"
# Two words, or a run of a script that is written without spaces. A list of classes is none.
_SENTENCE = (
    r"(?s)(?:[^\[].*)?(?:\pL{2}\S*\s.*\pL{2}|[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]{5}).*"
)
_FEWEST_SENTENCES = 20
_ENTITY_TAGS = r"(?:(?:O|[BIESLU]-\S+)(?: +|$))+"


def refuse_generation(table: Table, labels: Sequence[str], task_type: str) -> None:
    """Refuses a table whose label is a text to write, or that has no label and holds chats."""
    if not labels and names_chats(table.columns):
        raise refuse(
            "data.type",
            f"{table.path.name} holds conversations. To train on them, set data=chat. To predict a "
            "class or a number from them, set data.label.",
        )
    for column in filter(None, map(table.find, labels)):
        if column.mostly_matches(_MESSAGES) or (task_type == "auto" and is_free_text(column)):
            raise refuse(
                "data.label",
                f"Column {quoted(column.name)} holds free text or messages, such as "
                f"{quoted(column.text(int(column.present().argmax())))}. To learn to write "
                "it, name an encoder-decoder: model=huggingface model.name=google-t5/t5-small. "
                "Or set data=chat, with data.prompt and data.response in place of data.label. If "
                "each cell is a class or lists classes, set task=classification or multilabel.",
            )


def is_free_text(column: Column) -> bool:
    """Whether the cells are sentences, and most of them differ."""
    sample = column.sample()
    different = len(sample.cells.unique())
    varied = different >= _FEWEST_SENTENCES and 2 * different > sample.present().sum()
    return varied and column.mostly_matches(_SENTENCE) and not column.mostly_matches(_ENTITY_TAGS)


def refuse_tagged_words(text: bytes, path: Path, key: str) -> None:
    """Refuses CoNLL: a word and its tags on each line, and an empty line after each sentence."""
    if is_conll(text, path):
        reason = f"{path.name} has a word and its tag on each line, as in CoNLL."
        raise refuse(key, f"{reason} To train a tagger, set data=tagged.")
