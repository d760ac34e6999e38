"""`load(run).predict` gives the answers of `mode=predict`, for each kind of data."""

import csv
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from PIL import Image

import trainer
from tests.data import pictures
from tests.launcher import train
from tests.models.text import tiny
from tests.support import ROOT, shared

QUICK = ("steps=6", "device=cpu", "sink.compile=false", "run_dir=run")
DATASET = """
import torch
class Pairs(torch.utils.data.Dataset):
    def __len__(self): return 40
    def __getitem__(self, at):
        return {"a": torch.tensor([at / 9, 1.0]), "b": torch.tensor([at % 3.0]), "y": at % 2}
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 2)
    def forward(self, a, b): return self.layer(torch.cat([a, b], 1))
"""


def written(command, name, *words):
    command("mode=predict", "run_dir=run", f"input={name}", "output=out.csv", *words)
    return pd.read_csv("out.csv", keep_default_na=False)


def assert_same(found, expected):
    found = pd.DataFrame(found.to_pydict() if isinstance(found, pa.Table) else found)
    assert list(found.columns) == list(expected.columns)
    for name, column in expected.items():
        if column.dtype.kind == "f":
            np.testing.assert_allclose(found[name], column, rtol=2e-5, atol=1e-7)
        else:
            assert found[name].tolist() == column.tolist()


def test_importing_imports_no_torch():
    code = "import sys, trainer; trainer.fit, trainer.Run; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


@pytest.mark.parametrize(
    "words", [["model=mlp"], ["data.fold=all", "data.columns.town=embedding"]], ids=str
)
def test_a_table_in_every_form(home, command, frame, words):
    frame.to_csv("table.csv", index=False)
    train("data.path=table.csv", "data.label=kind", *words, *QUICK, cwd=home)
    expected, run = written(command, "table.csv"), trainer.load("run")
    assert list(expected.columns) == ["id", "prediction", "probability_0", "probability_1"]
    assert run.metrics["valid/accuracy"] >= 0 and "finished" in repr(run)

    assert_same(found := run.predict(frame), expected)
    assert found.index.equals(frame.index)
    assert_same(run.predict(frame.convert_dtypes()), expected)
    assert_same(run.predict(frame.set_index("id")).reset_index(), expected)
    assert_same(run.predict(pa.table(frame.reset_index(drop=True))), expected)
    assert_same(run.predict(pl.from_pandas(frame)).to_arrow(), expected)
    assert_same(run.predict(pl.from_pandas(frame).lazy()).collect().to_arrow(), expected)
    assert_same(run.predict("table.csv"), expected)
    with Path("table.csv").open() as file:
        texts = list(csv.DictReader(file))
    for records in (frame.to_dict("records"), texts):
        assert_same(run.predict(records), expected)
        with ThreadPoolExecutor(4) as pool:
            assert_same(list(pool.map(run.predict, records)), expected)
    assert_same(pd.concat(run.predict(frame[at : at + 2]) for at in range(0, 20, 2)), expected[:20])
    assert_same(run.predict(pl.from_pandas(frame[:3])).to_arrow(), expected[:3])

    assert_same(run.predict(frame.to_dict("list")), expected)
    assert_same(run.predict({name: frame[name].to_numpy() for name in frame}), expected)
    assert_same(frame[:3].apply(run.predict, axis=1), expected[:3])
    assert_same(pickle.loads(pickle.dumps(run)).predict(frame), expected)
    with pytest.raises(trainer.InputError, match="input: load only opens"):
        trainer.load("run", input="table.csv")

    # A row with no value keeps its place.
    gaps = run.predict(frame.reindex([*frame.index[:9], -1, *frame.index[9:]]))
    assert_same(gaps.drop(index=-1), expected)
    with pytest.raises(trainer.InputError, match='row 2, column "size": "big"'):
        run.predict([texts[0], texts[1] | {"size": "big"}])
    with pytest.raises(trainer.InputError, match="lacks: size"):
        run.predict(frame.drop(columns="size"))


def test_adult_read_by_pandas_and_by_polars(home, command):
    path = shared("data/adult.csv")
    train(f"data.path={path}", "data.label=income", "model=mlp", *QUICK, cwd=home)
    expected, run = written(command, path), trainer.load("run")
    assert_same(run.predict(frame := pd.read_csv(path)), expected)
    assert_same(run.predict(pd.read_csv(path, skipinitialspace=True, na_values="?")), expected)
    # To polars, the blank line at the file's end is a row.
    assert_same(run.predict(pl.read_csv(path))[:-1].to_arrow(), expected)
    assert_same(list(map(run.predict, frame[:300].to_dict("records"))), expected[:300])


def test_loading_leaves_the_callers_settings_alone(home, frame):
    frame.to_csv("table.csv", index=False)
    train("data.path=table.csv", "data.label=kind", "model=mlp", *QUICK, cwd=home)
    threads, state = torch.get_num_threads(), torch.get_rng_state()
    torch.set_num_threads(3)
    torch.set_default_dtype(torch.float64)
    try:
        assert len(trainer.load("run").predict(pd.concat([frame] * 5))) == 600
        assert (torch.get_num_threads(), torch.get_default_dtype()) == (3, torch.float64)
        assert torch.equal(torch.get_rng_state(), state)
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_num_threads(threads)
    for settings, message in [({"threads": 2}, "set_num_threads"), ({"epochs": 3}, "ignore")]:
        with pytest.raises(trainer.InputError, match=message):
            trainer.load("run", **settings)
    with pytest.raises(trainer.InputError, match='Did you mean "run"'):
        trainer.load("rum")


def test_arrays(home, command):
    inputs = np.random.default_rng(0).normal(size=(40, 5))
    np.savez("data.npz", x=inputs, y=inputs[:, 0])
    train("data.path=data.npz", "model=mlp", *QUICK, cwd=home)
    expected, run = written(command, "data.npz"), trainer.load("run")
    for given in (inputs, torch.tensor(inputs), {"x": inputs, "y": inputs[:, 0]}):
        assert_same(run.predict(given), expected[["prediction"]])
    for given in (inputs.tolist(), [{"x": row} for row in inputs], "data.npz"):
        assert_same(run.predict(given), expected)
    with pytest.raises(trainer.InputError, match="shape"):
        run.predict(inputs[:, :4])


def test_a_users_dataset_and_model(home, command):
    Path("own_pairs.py").write_text(DATASET)
    code = "data._target_=own_pairs.Pairs", "data.label=y", "model._target_=own_pairs.Net"
    train(*code, *QUICK, cwd=home)
    arrays = {"a": np.eye(2, dtype=np.float32), "b": np.ones((2, 1), np.float32)}
    np.savez("new.npz", **arrays)
    expected = written(command, "new.npz", "trust_code=true")
    with pytest.raises(trainer.InputError, match="trust_code"):
        trainer.load("run")
    run = trainer.load("run", trust_code=True)
    assert_same(run.predict(arrays), expected.drop(columns="index"))
    assert_same([run.predict({"a": [1, 0], "b": [1]})], expected[:1])


def test_pictures(home, command):
    pictures.classes(home / "pets")
    train("data.path=pets", *QUICK, cwd=home)
    expected, run = written(command, "pets"), trainer.load("run")
    assert_same(run.predict("pets"), expected)
    paths, answers = sorted(Path("pets").glob("*/*")), expected.iloc[:, -3:]
    assert_same(pd.DataFrame(run.predict(paths)).iloc[:, -3:], answers)
    opened = [Image.open(path).copy() for path in paths]
    assert_same(run.predict(opened), answers)
    assert_same(run.predict(np.stack(opened)), answers)
    with pytest.raises(trainer.InputError, match="one picture"):
        run.predict(np.asarray(opened[0].convert("RGB")))


def test_texts(home, command):
    texts = [f"a {word} film, number {at}" for at in range(20) for word in ("fine", "dull")]
    table = pd.DataFrame({"review": texts, "mood": ["good", "bad"] * 20})
    table.to_csv("reviews.csv", index=False)
    train("data=text", "data.path=reviews.csv", "data.label=mood", *QUICK, cwd=home)
    expected, run = written(command, "reviews.csv"), trainer.load("run")
    for given in (table, texts, table["review"].rename("other"), {"review": texts}):
        assert_same(run.predict(given), expected)
    assert_same([run.predict(table.iloc[0])], expected[:1])
    with pytest.raises(trainer.InputError, match=r"Give \[text\]"):
        run.predict("reviews.csv")
    with pytest.raises(trainer.InputError, match="language model"):
        run.generate("a fine")


def test_conversations(home, command):
    tiny.save_llama(home / "llama")
    tiny.write_lines(home / "chats.jsonl", chats := tiny.conversations())
    train("data.path=chats.jsonl", "model=huggingface", "model.name=llama", *QUICK, cwd=home)
    asked = [{"messages": chat["messages"][:-1]} for chat in chats[:3]]
    tiny.write_lines(home / "asked.jsonl", asked)
    command(
        "mode=predict", "run_dir=run", "input=asked.jsonl", "output=out.jsonl", "generate.tokens=6"
    )
    expected = pd.read_json("out.jsonl", lines=True, dtype=False)["prediction"].tolist()
    run = trainer.load("run", generate={"tokens": 6})
    assert [row["prediction"] for row in run.predict(asked)] == expected
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run.generate, (row["messages"] for row in asked))) == expected
    assert run.generate("hello") == run.predict(["hello"])[0]["prediction"]
    assert run.predict(asked[0])["prediction"] == expected[0]
    assert run.predict({"prompt": ["a", "hello"]})["prediction"][1] == run.generate("hello")
    for prompt, reason in ((chats[0]["messages"], "assistant's"), (asked[0], "not a dict")):
        with pytest.raises(trainer.InputError, match=reason):
            run.generate(prompt)
    assert len(list(run.stream("hello", tokens=2))) <= 2
    with pytest.raises(trainer.InputError, match='Did you mean "tokens"'):
        run.generate("hello", token=2)


def test_a_vector_is_one_value_and_a_text_is_no_file(home):
    rows = [{"v": [at, at % 3], "t": f"the word {at} here", "y": at % 2} for at in range(40)]
    tiny.write_lines(home / "t.jsonl", rows)
    for name, other in ("vt", "tv"):
        words = "data.path=t.jsonl", "data.label=y", "model=mlp", f"data.ignore={other}"
        train(*words, *QUICK[:-1], f"run_dir={name}", cwd=home)
    run = trainer.load("v")
    assert run.predict({"v": [[1, 2]]})["prediction"] == [run.predict({"v": [1, 2]})["prediction"]]
    with pytest.raises(trainer.InputError, match=r"Give \[text\]"):
        trainer.load("t").predict("t.jsonl")
