"""A class that takes any argument gets only those that were meant for it."""

import pytest

from trainer.plugins import Plugin

ANYTHING = "_target_: types.SimpleNamespace, size: 3"


@pytest.mark.parametrize(
    ("group", "more"),
    [
        ("model", "_partial_: false, _recursive_: true, _convert_: all, _args_: []"),
        ("optimizer", "_partial_: true"),
    ],
)
def test_hydras_keys_that_change_nothing_are_no_arguments(project, group, more):
    project.recipe(f"{group}: {{{ANYTHING}, {more}}}")
    node = getattr(project.request("+experiment=r").spec, group)
    assert vars(Plugin(group, node).create()) == {"size": 3}


@pytest.mark.parametrize("node", ["model: {%s}", "data: {%s}", "callbacks: {mine: {%s}}"])
@pytest.mark.parametrize(
    ("more", "reason"),
    [
        ("_partial_: true", "Only an optimizer"),
        ("args: {_partial_: true}", "Only an optimizer"),
        ("_args_: 1", "a list"),
        ("_convert_: none", "plain lists"),
        ("inner: {_target_: B}", "import path"),
        ("inner: [{deep: {_target_: a.B, _partial_: maybe}}]", "true or false"),
        ("inner: {_target_: a.B, flag: no}", "in quotes"),
        *((f"flag: {text}", "in quotes") for text in ("no", "Off", "010", "1:30", "[0x1F]")),
    ],
)
def test_what_would_not_arrive_as_meant_is_refused(project, node, more, reason):
    project.recipe(node % f"{ANYTHING}, {more}")
    (found,) = project.problems("+experiment=r").values()
    assert reason in found


def test_plain_values_arrive_with_their_kinds_and_survive_a_resume(project):
    more = "a: 'no', b: false, c: 1e-3, d: '010', e: {_target_: a.B}, _recursive_: false"
    project.recipe(f"model: {{{ANYTHING}, {more}}}")
    project.start("+experiment=r run_dir=a")
    made = Plugin("model", project.request("run_dir=a trust_code=true").spec.model).create()
    expected = {"size": 3, "a": "no", "b": False, "c": 1e-3, "d": "010", "e": {"_target_": "a.B"}}
    assert vars(made) == expected


def test_an_argument_named_like_a_built_in_key_is_not_read_as_that_key(project):
    project.recipe(f"model: {{{ANYTHING}, layers: [2, relu], lora: true, hidden: 4, norm: false}}")
    arguments = project.request("+experiment=r").spec.model.args
    assert arguments == {"size": 3, "layers": [2, "relu"], "lora": True, "hidden": 4, "norm": False}
