"""`data=chat`: layouts, refusals, splits and rows. Characters keep the tokens readable."""

import csv
import gzip
import json
import random

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.models.text.tiny import conversations, pairs, turns, write_lines
from trainer.data import open_rows, prepare, read_examples
from trainer.data.formats.chat_columns import names_chats
from trainer.data.formats.tables.glimpse import likely_columns
from trainer.data.sources import packed
from trainer.errors import InputError
from trainer.schema.data import ChatSpec
from trainer.schema.task.base import LabelRequest

END = "<|endoftext|>"
HI = f"User:\nHi\n\nAssistant:\n[[Yo{END}]]"
NO = HI.replace("Yo", "No")
CALL = {"function": {"name": "add", "arguments": {"a": 1.5, "b": "2"}}}


def dataset_of(folder, rows, kind="auto", **keys):
    path = write_lines(folder / "rows.jsonl", rows)
    return prepare(ChatSpec(path=str(path), **{"valid": 0.0} | keys), LabelRequest(kind))


def texts_of(dataset, source=None):
    """Every sequence, with its trained tokens marked."""
    features, sequences = dataset.preprocessing.features, (source or dataset.train).sequences
    items = range(len(sequences.sizes))
    return [features.marked(*sequences.of(at, s)) for at in items for s in range(sequences.sides)]


def answer(text):
    return turns("", text)[1:]


LAYOUTS = {
    "messages": ({"messages": turns("Hi", "Yo"), "prompt": "Hi"}, [HI]),
    "sharegpt": (
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]},
        [HI],
    ),
    "alpaca": ({"instruction": "Hi", "input": "", "output": "Yo"}, [HI]),
    "alpaca with all": (
        {"system": "S", "history": [["A", "B"]], "instruction": "H", "input": "i", "output": "Yo"},
        [f"System:\nS\n\nUser:\nA\n\nAssistant:\n[[B{END}]]" + HI.replace("Hi", "H\n\ni")],
    ),
    "dolly": ({"instruction": "H", "context": "i", "response": "Yo"}, [HI.replace("Hi", "H\n\ni")]),
    "capitals and numbers": ({"Question": "Hi", "Answer": 12}, [HI.replace("Yo", "12")]),
    "spaces": ({"prompt": "Hi", "completion": "  Yo\n"}, [HI.replace("Yo", "  Yo\n")]),
    "an answer in JSON": (
        {"prompt": "Hi", "completion": '[{"role": "cook"}]'},
        [HI.replace("Yo", '[{"role": "cook"}]')],
    ),
    "lists": (
        {"prompt": turns("A", "B", "Hi"), "completion": answer("Yo")},
        [f"User:\nA\n\nAssistant:\nB{END}{HI}"],
    ),
    "messages that wait for the answer": (
        {"messages": turns("A", "B", "Hi"), "completion": "Yo"},
        [f"User:\nA\n\nAssistant:\nB{END}{HI}"],
    ),
    "messages with their answer again": ({"messages": turns("Hi", "Yo"), "response": "Yo"}, [HI]),
    "an empty cell from pandas": ({"prompt": "Hi", "input": float("nan"), "output": "Yo"}, [HI]),
    "parts": (
        {"messages": turns([{"type": "text", "text": "H"}, {"text": "i"}], "Yo", "Bye")},
        [HI],
    ),
    "weight": (
        {"messages": [*turns("A"), answer("B")[0] | {"weight": 0}, *turns("Hi", "Yo")]},
        [f"User:\nA\n\nAssistant:\nB{END}{HI}"],
    ),
    "tools": (
        {
            "tools": json.dumps([{"name": "add"}]),
            "messages": [
                *turns("Hi"),
                {"role": "assistant", "content": None, "tool_calls": [CALL]},
                {"role": "tool", "content": {"sum": 3.5}},
                *answer("Yo"),
            ],
        },
        [
            'Tools:\n[{"name": "add"}]\n\nUser:\nHi\n\nAssistant:\n[[<tool_call>'
            f'{json.dumps(CALL["function"])}</tool_call>{END}]]Tool:\n{{"sum": 3.5}}\n\n'
            f"Assistant:\n[[Yo{END}]]"
        ],
    ),
    "pair": ({"prompt": "Hi", "chosen": "Yo", "rejected": "No"}, [HI, NO]),
    "pair of lists": (
        {"prompt": turns("Hi"), "chosen": answer("Yo"), "rejected": answer("No")},
        [HI, NO],
    ),
    "whole pair": ({"chosen": turns("Hi", "Yo"), "rejected": turns("Hi", "No")}, [HI, NO]),
    "whole pair with its prompt": (
        {"prompt": "Hi", "chosen": turns("Hi", "Yo"), "rejected": turns("Hi", "No")}
        | {"messages": turns("Hi", "Yo")},
        [HI, NO],
    ),
    "pair of single messages": (
        {"messages": turns("Hi"), "chosen": answer("Yo")[0], "rejected": answer("No")[0]},
        [HI, NO],
    ),
    "transcripts": (
        {n: f"\n\nHuman: Hi\n\nAssistant: {t}" for n, t in [("chosen", "Yo"), ("rejected", "No")]},
        [HI, NO],
    ),
    "pair of texts": ({"chosen": "Hi Yo", "rejected": "Hi No"}, [HI, NO]),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_is_told_from_its_columns(tmp_path, name):
    row, expected = LAYOUTS[name]
    dataset = dataset_of(tmp_path, [row])
    assert texts_of(dataset) == expected
    assert dataset.label_kind == ("preference" if len(expected) == 2 else "language_model")
    assert names_chats(likely_columns(tmp_path / "rows.jsonl"))


def test_every_format_gives_the_same_tokens(tmp_path):
    calls = ({"function": {"name": "f", "arguments": {name: 1}}} for name in "ab")
    rows = [{"messages": [*turns("Hi"), answer("")[0] | {"tool_calls": [c]}]} for c in calls]
    rows += conversations(6)
    digests = dataset_of(tmp_path, rows).preprocessing.digests
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    (tmp_path / "rows.json").write_text(json.dumps(rows, indent=1), encoding="utf-16")
    (tmp_path / "rows.jsonl.gz").write_bytes(gzip.compress((tmp_path / "rows.jsonl").read_bytes()))
    for name, spell in [("json.csv", json.dumps), ("pandas.csv", repr)]:
        with (tmp_path / name).open("w", newline="") as file:
            cells = ([at, spell(row["messages"])] for at, row in enumerate(rows))
            csv.writer(file).writerows([["id", "messages"], *cells])
    (
        write_lines(tmp_path / "part-1.jsonl", rows[:3]),
        write_lines(tmp_path / "part-2.jsonl", rows[3:]),
    )
    for name in ("rows.parquet", "rows.json", "rows.jsonl.gz", "json.csv", "pandas.csv", "part-*"):
        assert names_chats(likely_columns(tmp_path / name)), name
        found = prepare(ChatSpec(path=str(tmp_path / name), valid=0.0))
        assert found.preprocessing.digests == digests, name


def test_an_object_is_read_as_its_json_unless_a_key_names_a_part_of_it(tmp_path):
    rows = [{"question": "Hi", "options": {"A": "x", "B": "y"}, "answer": {"pick": "A", "sure": 1}}]
    parquet.write_table(pa.Table.from_pylist(rows), path := tmp_path / "rows.parquet")
    whole = HI.replace("Hi", 'Hi\n\n{"A": "x", "B": "y"}').replace("Yo", '{"pick": "A", "sure": 1}')
    assert texts_of(dataset_of(tmp_path, rows)) == [whole]
    assert texts_of(prepare(ChatSpec(path=str(path), valid=0.0))) == [whole]
    parts = dataset_of(tmp_path, rows, prompt="{options.B}?", response="answer.pick")
    assert texts_of(parts) == [HI.replace("Hi", "y?").replace("Yo", "A")]


def test_answers_that_are_marked_bad_are_learnt_only_on_request(tmp_path):
    rows = [{"prompt": "Hi", "completion": text, "label": text == "Yo"} for text in ("Yo", "No")]
    with pytest.raises(InputError, match=r"(?s)bad ones.*data.response=completion"):
        dataset_of(tmp_path, rows)
    assert texts_of(dataset_of(tmp_path, rows, response="completion")) == [HI, NO]
    assert texts_of(dataset_of(tmp_path, rows[:1])) == [HI]


def test_copies_in_a_small_held_out_file_are_counted_where_all_begin_with_a_greeting(tmp_path):
    rows = [{"messages": turns("ab"[at % 2], "Yes?", f"{at}", "Yo")} for at in range(8)]
    held_out = write_lines(tmp_path / "held.jsonl", rows[:2])
    notices = dataset_of(tmp_path, rows, valid=str(held_out)).notices
    assert any(notice.startswith("2 of the 2 validation examples") for notice in notices)


def test_a_title_and_padding_in_a_csv_are_no_part_of_a_conversation(tmp_path):
    (path := tmp_path / "rows.csv").write_text("Greetings\n\nprompt, completion\nHi, Yo\nHi, No\n")
    dataset = prepare(ChatSpec(path=str(path), valid=0.0))
    assert names_chats(likely_columns(path)) and texts_of(dataset) == [HI, NO]
    features = dataset.preprocessing.features
    assert features.decode(dataset.train.sequences.of(0, 0)[0].tolist()).endswith(":\nYo")
    assert features.show(dataset.train.take(slice(1))) == [("text", [HI])]


def test_templates_name_columns_and_the_rest_are_reported(tmp_path):
    row = {"a": "H", "b": "i", "c": "Yo", "source": "web"}
    keys = {"prompt": r"{a}\n{{{b}}}", "response": "c", "system": 'It\'s "you".'}
    dataset = dataset_of(tmp_path, [row], **keys)
    assert texts_of(dataset) == ['System:\nIt\'s "you".\n\n' + HI.replace("Hi", "H\n{i}")]
    assert "does not see source" in dataset.notices[0]
    with pytest.raises(InputError, match=r'(?s)data.prompt.*no column "sorce".*"source"'):
        dataset_of(tmp_path, [row], prompt="{a} {sorce}", response="c")
    with pytest.raises(InputError, match=r"(?s)data.response.*Its columns: a, b"):
        dataset_of(tmp_path, [row], prompt="a")


MALFORMED = {
    "Message 2 has the role": [*turns("Hi"), {"role": "asistant", "content": "Yo"}],
    'Message 1 has no "role"': [{"content": "Hi"}, *answer("Yo")],
    'Message 2 has no "content"': [*turns("Hi"), {"role": "assistant"}],
    "Message 1 is not an object": ["Hi", "Yo"],
    "neither text nor": turns("Hi", 3),
    'type "image_url"': turns([{"type": "image_url"}], "Yo"),
    "tool call that is not JSON": [
        *turns("Hi"),
        {"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]},
    ],
    "no message of the assistant": turns("Hi"),
    "no prompt": [],
    "is not a list in JSON": "Hi there",
}


@pytest.mark.parametrize("reason", MALFORMED)
def test_a_malformed_conversation_is_refused_with_its_line(tmp_path, reason):
    rows = [*conversations(2), {"id": 1, "messages": MALFORMED[reason]}]
    with pytest.raises(InputError, match=rf"(?s)rows.jsonl, line 3.*{reason}"):
        dataset_of(tmp_path, rows)


def test_a_pair_must_share_its_prompt(tmp_path):
    with pytest.raises(InputError, match=r"(?s)line 1.*part at message 1"):
        dataset_of(tmp_path, [{"chosen": turns("A", "Yo"), "rejected": turns("B", "No")}])


def test_the_task_chooses_what_is_learnt_from_pairs(tmp_path):
    assert texts_of(dataset_of(tmp_path, [LAYOUTS["pair"][0]], "language_model")) == [HI]
    with pytest.raises(InputError, match="needs pairs"):
        dataset_of(tmp_path, conversations(2), "preference")


def test_what_is_cut_or_dropped_is_counted(tmp_path):
    texts = [("Hi", "Yo"), ("Hi", "Y" + "o" * 9), ("Hi" * 9, "Yo"), ("Hi", " ")]
    rows = [{"prompt": prompt, "completion": said} for prompt, said in texts]
    dataset = dataset_of(tmp_path, rows, context=25)
    assert texts_of(dataset) == [HI, "User:\nHi\n\nAssistant:\n[[Yooo]]"]
    notes = "\n".join(dataset.notices)
    assert "Skipped 1 conversation with an empty answer" in notes and "line 4" in notes
    assert "cut 1 to 25 tokens" in notes and "dropped 1" in notes and "10 of 17" in notes
    with pytest.raises(InputError, match=r"data\.context"):
        dataset_of(tmp_path, rows, context=8)


@pytest.mark.parametrize(("longest", "context"), [(20, 256), (700, 1024), (5000, 1024)])
def test_the_default_context_holds_all_but_a_rare_long_one(tmp_path, longest, context):
    rows = [*conversations(150), {"messages": turns("Hi", "o" * longest)}]
    assert dataset_of(tmp_path, rows).preprocessing.features.lengths == [context]


@pytest.mark.parametrize("keys", [{"valid": 0.3, "test": 0.2}, {"folds": 3, "valid": 0.2}])
def test_one_prompt_stays_in_one_split(tmp_path, keys):
    rows = [row | {"chosen": f"yes {at}"} for at in range(3) for row in pairs(20)]
    rows[0]["prompt"] = rows[0]["prompt"].upper()
    dataset = dataset_of(tmp_path, rows, **keys)
    lines = [set(s.origins % 20) for s in (dataset.train, dataset.valid, dataset.test) if s]
    assert all(not a & b for a in lines for b in lines if a is not b)
    prompts = [each.conversation.text.lower() for each in dataset.valid.prompts]
    assert prompts and all(prompts.count(prompt) == 3 for prompt in prompts)


def test_groups_and_weights_are_those_of_conversations(tmp_path):
    rows = [row | {"who": at % 5, "w": f" {1 + at % 2}"} for at, row in enumerate(conversations())]
    for pack in ("auto", True):
        dataset = dataset_of(tmp_path, rows, valid=0.2, group="who", weight="w", pack=pack)
        assert dataset.preprocessing.features.packed == (pack is True)
        held_out = {
            int(each.conversation.messages[0]["content"].split(":")[0]) % 5
            for each in dataset.valid.prompts
        }
        assert len(held_out) == 1
        taken = dataset.train.take(slice(None))
        assert taken["weight"].tolist() == (1 + (dataset.train.origins - 1) % 2).tolist()
        ends = (taken["target"] == 0).sum(axis=1) @ taken["weight"]
        kept = [at for at in range(40) if at % 5 not in held_out]
        assert ends == sum((1 + at % 2) * (1 + (at % 4 == 3)) for at in kept)


@pytest.mark.parametrize("seed", range(5))
def test_best_fit_places_each_item_once_and_leaves_no_two_rows_that_fit_in_one(seed):
    sizes = random.Random(seed).choices(range(1, 65), k=200)
    rows = packed.best_fit(sizes, 64, 64)
    assert sorted(item for row in rows for item in row) == [*range(200)]
    filled = sorted(sum(sizes[item] for item in row) for row in rows)
    assert filled[-1] <= 64 < filled[0] + filled[1]
    assert max(map(len, packed.best_fit(sizes, 640, 3))) == 3


@pytest.mark.parametrize("rows", [conversations(), pairs()], ids=["chats", "pairs"])
def test_a_packed_row_holds_whole_conversations_from_position_zero(tmp_path, rows, monkeypatch):
    def pieces(source):
        taken = source.take(np.arange(len(source)))
        for at, (tokens, targets) in enumerate(zip(taken["inputs"], taken["target"], strict=True)):
            places = taken["positions"][at] if "positions" in taken else np.arange(len(tokens))
            for own in np.split(np.arange(len(tokens)), np.flatnonzero(places == 0)[1:]):
                assert places[own].tolist() == [*range(len(own))]
                if (trained := np.nonzero(targets[own] >= 0)[0]).size:
                    yield (
                        tokens[own][: trained[-1] + 1].tolist(),
                        targets[own][: trained[-1] + 1].tolist(),
                    )

    alone = dataset_of(tmp_path, rows, pack=False).train
    monkeypatch.setattr(packed, "_MOST_WHOLE_TOKENS", 0)
    together = dataset_of(tmp_path, rows).train
    assert len(together) < len(alone) / 3 and not together.arrays
    assert sorted(pieces(together)) == sorted(pieces(alone))


def test_a_mix_draws_rows_by_weight_from_any_layouts(tmp_path):
    asked = [{"ask": f"Q{at}", "say": "QQ"} for at in range(30)]
    files = {"a": (conversations(30), 1.0), "b": (asked, 3.0)}
    mix = {
        name: {"path": str(write_lines(tmp_path / f"{name}.jsonl", rows)), "weight": weight}
        for name, (rows, weight) in files.items()
    }
    dataset = prepare(ChatSpec(mix=mix, prompt="ask", response="say", context=128))
    letter = dataset.preprocessing.features.tokenizer.numbers()[ord("Q")]
    drawn = dataset.train.take(dataset.train.order(0, np.arange(40)))["target"]
    assert (drawn == letter).any(axis=1).sum() == 30
    assert len(dataset.valid.prompts) == 12
    with pytest.raises(InputError, match=r"data\.system"):
        prepare(ChatSpec(mix=mix, prompt="ask", response="say", system="persona"))


def test_a_resume_refuses_other_conversations(tmp_path):
    fitted = dataset_of(tmp_path, conversations()).preprocessing
    spec = ChatSpec(path=str(tmp_path / "rows.jsonl"), valid=0.0)
    assert prepare(spec, fitted=type(fitted).parse(fitted.model_dump_json(), "saved"))
    write_lines(tmp_path / "rows.jsonl", conversations(seed=1))
    with pytest.raises(InputError, match="other conversations"):
        prepare(spec, fitted=fitted)


def test_later_files_may_have_another_layout_or_no_answers(tmp_path):
    dataset = dataset_of(tmp_path, [{"a": "Hi", "b": "Yo"}], prompt="a", response="b")
    spec, fitted = ChatSpec(prompt="a", response="b"), dataset.preprocessing
    later = write_lines(tmp_path / "later.jsonl", [{"messages": turns("Hi", "Yo")}])
    assert texts_of(dataset, read_examples(spec, later, "input", fitted, [])) == [HI]
    (tmp_path / "lines.txt").write_text("Hi\n\n")
    for given, reference in [
        (later, "Yo"),
        (tmp_path / "lines.txt", None),
        (pa.table({"a": ["Hi"]}), None),
    ]:
        (prompt,) = open_rows(spec, given, "input", fitted, []).prompts
        assert (prompt.conversation.messages, prompt.reference) == (turns("Hi"), reference)


def test_prompts_to_answer_may_be_in_a_column_text(tmp_path):
    fitted = dataset_of(tmp_path, conversations(4)).preprocessing
    path = write_lines(tmp_path / "asked.jsonl", [{"id": 1, "text": "tea?"}])
    (prompt,) = open_rows(ChatSpec(), path, "input", fitted, []).prompts
    assert prompt.conversation.messages == turns("tea?")
