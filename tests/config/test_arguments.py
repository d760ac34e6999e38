"""Values on the command line."""

import random
from contextlib import suppress

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from trainer.config.flow import parse_flow
from trainer.config.values import interpret
from trainer.errors import InputError
from trainer.schema.shape import Shape, all_keys, dotted

TEXTS = [
    *("Body Mass (g)", "4812_3", "données", "lr=0.1.ckpt", "no", "2020", "007", "nan", "1e5"),
    *("a,b", "[x]", "{x}", "it's", "3:50:00", "a\\b", "cost $ {usd}", "??", "true", " x "),
]


@pytest.mark.parametrize("text", TEXTS)
def test_text_and_paths_arrive_as_typed(project, text):
    spec = project.spec("", f"data.label={text}", f"run_dir={text}", f"model.init_from={text}.ckpt")
    assert spec.data.label == text
    assert spec.run_dir == f"{project.home}/{text}"
    assert spec.model.init_from.path == f"{project.home}/{text}.ckpt"


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("[Body Mass (g),id]", ["Body Mass (g)", "id"]),
        ("id", ["id"]),
        ("2020", ["2020"]),
        ("[ 01 , no, null, 1_0 ]", ["01", "no", "null", "1_0"]),
        ("['a,b',\"c]\",owner's,size (w, h)]", ["a,b", "c]", "owner's", "size (w, h)"]),
        ("[]", []),
    ],
)
def test_lists_of_text(project, text, columns):
    assert project.spec("", f"data.ignore={text}").data.ignore == columns


def test_free_names_keep_their_dots_and_spaces(project):
    spec = project.spec(
        "'data.columns.Sepal.Length (cm)=number' 'data.columns={zip code: category}'"
    )
    assert spec.data.columns == {"Sepal.Length (cm)": "number", "zip code": "category"}


def test_a_value_that_may_be_text_or_a_number_loses_nothing(project):
    spec = project.spec("checkpoint.metadata={a:1.10,b:007,c:no,d:3,e:0.5,f:true}")
    expected = {"a": "1.10", "b": "007", "c": "no", "d": 3, "e": 0.5, "f": True}
    assert repr(spec.checkpoint.metadata) == repr(expected)


def test_numbers_switches_and_intervals(project):
    spec = project.spec("steps=1e5 +seed=1_000 ++optimizer.lr=3e-3 sink.compile=no log_every=7")
    assert (spec.steps, spec.seed, spec.optimizer.lr) == (100_000, 1000, 0.003)
    assert spec.sink.compile is False
    assert spec.log_every.steps(1) == 7


def test_a_fraction_or_a_path(project):
    data = project.spec("data.valid=0.10 data.test=2_0").data
    assert (data.valid, data.test) == (0.1, f"{project.home}/2_0")


def test_paths_are_anchored_and_urls_are_not(project, monkeypatch):
    monkeypatch.setenv("HOME", "/somewhere")
    spec = project.spec("run_dir=~/données data.path=../up.csv model.init_from=s3://bucket/a")
    assert spec.run_dir == "/somewhere/données"
    assert spec.data.path == str(project.home.parent / "up.csv")
    assert spec.model.init_from.path == "s3://bucket/a"


def test_a_path_stands_for_its_node_in_any_order(project):
    for line in (
        "model.init_from=a model.init_from.strict=no",
        "model.init_from={strict:no,path:a}",
    ):
        source = project.spec(line).model.init_from
        assert (source.path, source.strict) == (f"{project.home}/a", False)


@pytest.mark.parametrize(
    "text", ["[{kind: kill, step: 40, rank: 1}]", "[{kind:kill,step:40,rank:1}]"]
)
def test_lists_of_nodes(project, text):
    spec = project.spec("parallel.workers=2", f"fault_tolerance.inject={text}")
    assert spec.fault_tolerance.inject[0].model_dump() == {"kind": "kill", "step": 40, "rank": 1}


def test_one_item_of_a_list(project):
    project.recipe("optimizer: {groups: [{match: '*.bias', lr: 1}]}")
    spec = project.spec("+experiment=r optimizer.groups.0.lr=2 model.hidden[1]=7")
    assert (spec.optimizer.groups[0].match, spec.optimizer.groups[0].lr) == ("*.bias", 2)
    assert spec.model.hidden == [256, 7]
    assert "no such item" in project.problems("+experiment=r model.hidden.2=1").popitem()[1]


@pytest.mark.parametrize(
    ("line", "on"),
    [
        ("", {"progress"}),
        ("~callbacks.progress", set()),
        ("callbacks.progress=false", set()),
        ("~callbacks", set()),
        ("callbacks=none", set()),
        ("callbacks=[none,history]", {"history"}),
        ("~callbacks callbacks=history", {"history"}),
        ("callbacks=history ~callbacks", set()),
        ("callbacks.history={}", {"progress", "history"}),
        ("callbacks.history=true", {"progress", "history"}),
        ("+callbacks=history", {"progress", "history"}),
        ("callbacks=[history,loss_monitor]", {"progress", "history", "loss_monitor"}),
        ("callbacks.early_stopping.patience=3", {"progress", "early_stopping"}),
    ],
)
def test_callbacks_go_on_and_off(project, line, on):
    callbacks = project.spec(f"epochs=1 {line}").callbacks
    assert {name for name, value in callbacks if value} - {"sample_answers"} == on


def test_tilde_restores_a_default(project):
    project.recipe("optimizer: {lr: 5}\nepochs: 3")
    spec = project.spec("+experiment=r ~optimizer.lr ~epochs")
    assert (spec.optimizer.lr, spec.epochs) == (1e-3, None)


def test_ordinary_values_mean_what_they_do_to_hydra():
    rng, hydra = random.Random(0), OverridesParser.create()
    scalars = [
        "1",
        "-2",
        "1e-3",
        "0.5",
        "abc",
        "a/b.c",
        "null",
        "'x, y'",
        '"[z"',
        r"'it\'s'",
        r"a\,b",
    ]

    def value(depth):
        kind = rng.randrange(3 if depth else 2) if depth < 3 else 2
        if kind == 2:
            return rng.choice(scalars)
        items = [value(depth + 1) for _ in range(rng.randrange(4))]
        if kind == 0:
            return f"[{rng.choice([',', ', ']).join(items)}]"
        return "{" + ",".join(f"k{i}:{item}" for i, item in enumerate(items)) + "}"

    for _ in range(150):
        text = value(0)
        assert interpret(parse_flow(text), Shape()) == hydra.parse_override(f"k={text}").value()


def test_no_argument_ends_in_a_traceback(project):
    rng = random.Random(1)
    keys = [
        *map(dotted, all_keys()),
        "",
        "a..b",
        "model.hidden.0",
        "epochs.x",
        "experiment",
        "\udcff",
    ]
    values = [
        *TEXTS,
        *(
            "",
            "null",
            "0",
            "-1",
            "1e999",
            "9" * 5000,
            "[",
            "[[1]]",
            "{}",
            "{type: 1}",
            "{0: 1}",
            "[null]",
        ),
        *(
            "{type: [a]}",
            "[{}]",
            "[{a: 1}]",
            "${seed}",
            "${model}",
            "${.x}",
            "${oc.env:}",
            "${x:y}",
            "sgd",
        ),
        *(
            "${model.hidden}",
            "${oc.decode:'{a: 1}'}",
            "${oc.decode:'[1]'}",
            "auto",
            "..",
            "/",
            "~",
            "[" * 99,
        ),
    ]
    accepted = 0
    for _ in range(800):
        words = [
            f"{rng.choice(['', '', '', '+', '~'])}{rng.choice(keys)}={rng.choice(values)}"
            for _ in range(rng.randint(1, 3))
        ]
        with suppress(InputError):
            project.spec("", *words)
            accepted += 1
    assert 0 < accepted < 400
