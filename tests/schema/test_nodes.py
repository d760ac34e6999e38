"""Unions, options and the reference all follow from the schema's nodes."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT
from trainer.config.library import GROUPS, SHIPPED, builtin_options
from trainer.schema.reference import reference
from trainer.schema.shape import all_keys, dotted, shape_at

NODE = '''
from typing import Literal

from trainer.schema.base import Conflict, Suitability
from trainer.schema.model.base import BaseModelSpec


class ForestSpec(BaseModelSpec):
    """Many trees."""

    type: Literal["forest"] = "forest"

    trees: int = 3
    """How many."""

    @classmethod
    def suitability(cls, data):
        return Suitability.BEST if data.type == "arrays" else Suitability.NONE

    def conflicts(self, run):
        return [Conflict("model.trees", "Set a length.")] * run.open_ended
'''
PROBE = """
from trainer.config.request import load_request
from trainer.errors import InputError
from trainer.schema.reference import reference

print(load_request("data.path=t.csv model=forest model.trees=5 epochs=1".split()).spec.model.trees)
print(load_request(["data.path=x.npy", "epochs=1"]).spec.model.type)
print("`model.trees=3`" in reference())
try:
    load_request(["data.path=x.npy"])
except InputError as error:
    print(error.problems[0].reason)
"""


def test_a_new_file_with_a_node_is_a_type_an_option_and_a_part_of_the_reference(tmp_path):
    shutil.copytree(ROOT / "trainer", tmp_path / "trainer")
    (tmp_path / "trainer/schema/model/forest.py").write_text(NODE)
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    command = [sys.executable, "-c", PROBE]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["5", "forest", "True", "Set a length."], done.stderr


def test_no_shipped_file_repeats_a_built_in_option():
    for group in GROUPS:
        files = {file.stem for file in (SHIPPED / "conf" / group).glob("*.yaml")}
        assert not files & builtin_options(group).keys()


@pytest.mark.parametrize(
    ("defaults", "words"),
    [
        ("[]", "model=mlp callbacks=history"),
        ("[]", "model=mlp.yaml +callbacks=history"),
        ("[{override /model: mlp}, {override /callbacks: [history]}]", ""),
        ("[/model/mlp, /callbacks/history]", ""),
        ("[{override /model: mine}, {override /callbacks: mine}]", ""),
        ("[]", "model=mine callbacks=mine"),
    ],
)
def test_a_built_in_option_is_chosen_and_included_like_a_file(project, defaults, words):
    project.write("conf/model/mine.yaml", "defaults: [mlp]")
    project.write("conf/callbacks/mine.yaml", "defaults: [history]")
    project.recipe(f"defaults: {defaults}\nepochs: 1")
    spec = project.request(f"+experiment=r {words}").spec
    assert spec.model.type == "mlp"
    assert spec.callbacks.history is not None


def test_the_reference_has_every_key():
    named = set(re.findall(r"^(?:- |#+ )?`([\w.]+)[`=]", reference(), re.MULTILINE))
    keys = [key for key in all_keys() if key[-1] not in ("target", "args")]
    assert {dotted(key) for key in keys} <= named
    for group in GROUPS:
        assert all(f"`{name}`" in reference() for name in shape_at((group,)).types)
