"""Data for another task is refused, and is not trained as a table or a text."""

import json

import pytest

from tests.data.tables import write
from trainer.data import prepare
from trainer.errors import InputError
from trainer.schema.data import TableSpec, TextSpec


def json_lines(record):
    return "".join(json.dumps(record(f"Tell me about item {at}")) + "\n" for at in range(40))


def turns(text):
    return [{"role": "user", "content": text}, {"role": "assistant", "content": text + " too"}]


FILES = {
    "chat.jsonl": (json_lines(lambda text: {"id": 1, "messages": turns(text)}), "messages"),
    "pairs.jsonl": (
        json_lines(lambda text: {"prompt": text, "chosen": text + " now", "rejected": "No"}),
        "chosen",
    ),
    "alpaca.txt": (json_lines(lambda text: {"instruction": text, "output": text + "!"}), "output"),
    "tags.txt": ("EU NNP B-ORG\nrejects VBZ O\nGerman JJ B-MISC\ncall NN O\n\n" * 20, "B-ORG"),
    "tags.tsv": ("Anna\tB-PER\nlives\tO\nin\tO\nRome\tB-LOC\n\n" * 20, "B-PER"),
    "tree.conllu": ("# text = Hi\n1\tHi\thi\tINTJ\tUH\t_\t0\troot\t_\t_\n\n" * 20, "INTJ"),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("kind", [TableSpec, TextSpec])
@pytest.mark.parametrize("labelled", [False, True])
def test_chats_preferences_and_tagged_words_are_refused(tmp_path, name, kind, labelled):
    content, label = FILES[name]
    spec = kind(path=str(write(tmp_path, content, name)), label=label if labelled else None)
    with pytest.raises(InputError, match="data=chat" if "{" in content else "data=tagged"):
        prepare(spec)


@pytest.mark.parametrize(
    "text",
    ["ROMEO:\nO Juliet, O\nwhere art thou.\n\n", "{ a brace opens this\nline }\n", "A\nB\nC\n\n"],
)
def test_running_text_is_not_taken_for_them(tmp_path, text):
    spec = TextSpec(path=str(write(tmp_path, text * 30, "book.txt")), context=8)
    assert prepare(spec).preprocessing.label_kind == "language_model"
