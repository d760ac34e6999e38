"""Chooses the column of a file's records that holds the documents."""

from collections.abc import Sequence
from pathlib import Path

from trainer.data.formats.chat_columns import names_chats
from trainer.data.spelling import name_key
from trainer.errors import did_you_mean, refuse
from trainer.wording import listing, quoted

_USUAL = ("text", "content", "rawcontent", "document", "body", "article", "story", "code")
_LABELS = {"label", "labels", "labeltext", "target", "class", "sentiment", "rating", "y"}


def choose_column(
    names: Sequence[str], wanted: str | None, path: Path, key: str, *, usual_names: bool = True
) -> str:
    """The column that `data.text` names, or else the only one, or one with a usual name.

    Without `usual_names`, as for CSV, in which labelled texts are the rule, no name is guessed.
    """
    by_key = {name_key(name): name for name in reversed(names)}
    columns = f"\nIts columns: {listing(names, most=30)}"
    if wanted is not None:
        if wanted in names or name_key(wanted) in by_key:
            return wanted if wanted in names else by_key[name_key(wanted)]
        reason = f"{path} has no column {quoted(wanted)}.{did_you_mean(wanted, names)}{columns}"
        raise refuse("data.text", reason)
    to_name_it = "To train a language model on one column, name it: data.text=COLUMN."
    if names_chats(names):
        reason = f"{path} holds conversations or prompts and responses. Use data=chat."
        raise refuse(key, f"{reason} {to_name_it}{columns}")
    if len(names) == 1:
        return names[0]
    usual = next((by_key[name] for name in _USUAL if name in by_key), None)
    if usual is None or not usual_names or _LABELS & by_key.keys():
        reason = f"{path} is a table. To classify its rows, set data.label."
        raise refuse(key, f"{reason} {to_name_it}{columns}")
    return usual
