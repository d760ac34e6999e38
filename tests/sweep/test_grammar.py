"""From arguments to points, and their names."""

import random
import re
import time

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from trainer.config.library import Library
from trainer.config.request import load_request
from trainer.errors import InputError
from trainer.sweep.point import Point
from trainer.sweep.point_command import run_dir_word
from trainer.sweep.space import parse_space


@pytest.fixture
def grid(tmp_path):
    return lambda *words: parse_space(words, Library(tmp_path)).grid()


@pytest.mark.parametrize(
    ("word", "texts"),
    [
        ("optimizer.lr=1e-3, 1e-2", ["1e-3", "1e-2"]),
        ("++seed=choice(3,1)", ["3", "1"]),
        ("seed=4,", ["4"]),
        ("seed=range(3)", ["0", "1", "2"]),
        ("seed=range(20,0,-10)", ["20", "10"]),
        ("seed=sort(3,1,2)", ["1", "2", "3"]),
        ("model.dropout=range(0.1,0.4,0.1)", ["0.1", "0.2", "0.3"]),
        ("model.hidden=[8,8],[],[16]", ["[8,8]", "[]", "[16]"]),
        ("optimizer=glob(ada*,exclude=adagrad)", ["adam", "adamw"]),
        ("optimizer.type=glob([sgd,rms*])", ["rmsprop", "sgd"]),
        ("+experiment=glob(digit*)", ["digits"]),
        ("optimizer={type: sgd, lr: 1},adam", ["{type: sgd, lr: 1}", "adam"]),
    ],
)
def test_values(grid, word, texts):
    assert [text for point in grid(word) for _, text in point.values] == texts


@pytest.mark.parametrize(
    "word",
    [
        *("model.hidden=[8,8]", "data.label='a,b'", "data.label=Mass (g, dry)", "data.label=a)"),
        *("data.decimal=,", "data.path=${oc.env:DATA,x.csv}", "~callbacks.progress"),
    ],
)
def test_one_value_is_passed_on_as_it_is(grid, word):
    assert grid(word) == [Point((), (word,))]


@pytest.mark.parametrize("form", ["{}", "choice({})"])
def test_text_arrives_as_typed(grid, tmp_path, form):
    typed = r"Body Mass (g),4812_3,007,7,données,no,it's,'a,b',c\,d,range(km)"
    points = grid("data.path=t.csv", "data.label=" + form.format(typed))
    labels = [load_request(point.words, tmp_path).spec.data.label for point in points]
    assert labels == [
        *("Body Mass (g)", "4812_3", "007", "7", "données", "no", "it's", "a,b", "c,d", "range(km)")
    ]


def test_whole_ranges_are_hydras(grid):
    rng, hydra = random.Random(0), OverridesParser.create()
    for _ in range(30):
        start, length, step = rng.randint(-99, 99), rng.randint(1, 40), rng.choice([1, 7, -3, -10])
        word = f"seed=range({start},{start + (length if step > 0 else -length)},{step})"
        expected = list(hydra.parse_override(word).sweep_string_iterator())
        assert [point.shown["seed"] for point in grid(word)] == expected


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("seed=0,,1", "empty"),
        ("optimizer.lr=1e-3,0.001", "0.001 twice"),
        ("seed=0,1 seed=2", "given twice"),
        ("seed=0,1 ~seed", "given twice"),
        ("seed=range(3,0)", "no value"),
        ("seed=range(0,3,0)", "step"),
        ("seed=range(a)", "Hydra cannot read it"),
        ("seed=glob(*)", "glob chooses"),
        ("optimizer=glob(x*)", "matches none of adagrad"),
        ("data.label=sort(4812_3,7)", "respell"),
        ("model.hidden=[8,8],[4", "brackets"),
        ("optimizer.lr=interval(0.1,1)", "hydra/sweeper=optuna"),
        ("optimizer.lr=interval(1,0.1)", "lower one first"),
        ("optimizer.lr=tag(log,interval(0,1))", "above 0"),
        ("optimizer.lr=tag(lg,interval(1,2))", 'no tag "lg"'),
        ("run_dir=a,b", "one run_dir"),
        ("seed=shuffle(range(1000000000000))", "at most 1,000 points"),
        ("seed=range(1000) steps=range(1,1001) batch_size=1,2", "2,000,000 points"),
    ],
)
def test_refused_quickly(grid, line, reason):
    began = time.process_time()
    with pytest.raises(InputError, match=re.escape(reason)):
        grid(*line.split())
    assert time.process_time() - began < 2


def test_a_name_goes_by_the_values_alone(grid):
    names = [point.name for point in grid("seed=0,1", "steps=5", "optimizer.lr=1e-3,")]
    assert names == ["optimizer.lr=1e-3,seed=0", "optimizer.lr=1e-3,seed=1"]
    assert [point.name for point in grid("optimizer.lr=1e-3,", "seed=0,1")] == names
    assert grid("data.label=../Mass (g),")[0].name == "data.label=.._Mass_g@74e5dd9c7b4d"


def test_names_are_safe_and_unique_for_any_text():
    rng = random.Random(0)
    pieces = [*"aA_.,=@/\\ \n'é€-", "..", "x" * 130]
    texts = {"".join(rng.choices(pieces, k=rng.randint(1, 4))) for _ in range(3000)}
    names = {Point((("data.label", text),), ()).name.casefold() for text in texts}
    assert len(names) == len(texts)
    assert all(re.fullmatch(r"[a-z][a-z0-9_.,=@+-]{1,140}", name) for name in names)


@pytest.mark.parametrize("name", ["it's, here", "${seed}", "a\\", "\\${oc.env:HOME}", "[x]"])
def test_a_directory_arrives_whatever_its_name(tmp_path, name):
    words = ["+experiment=digits", run_dir_word(tmp_path / name)]
    assert load_request(words, tmp_path).spec.run_dir == str(tmp_path / name)
