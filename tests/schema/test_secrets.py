"""Which values are passwords."""

import random
import string

import pytest

from trainer.schema.secrets import HIDDEN, concealed


@pytest.mark.parametrize(
    "spelling",
    [
        "sftp://me:{}@host:22/runs/a",
        "postgresql+psycopg://me:{}@db/mlflow",
        "https://host/a?x=1&access_token={}&y=2",
        "az://runs/a?sv=2022&sig={}",
        "Server=db;Uid=me;Pwd={};",
    ],
)
def test_a_password_is_hidden_and_the_rest_stays(spelling):
    chance = random.Random(spelling)
    marks = "%-_.~!*+=" + ("@:#?" if "me:" in spelling else "")
    for _ in range(200):
        password = "".join(chance.choices(string.ascii_letters + string.digits + marks, k=12))
        assert concealed(spelling.format(password)) == spelling.format(HIDDEN), password


@pytest.mark.parametrize(
    "config",
    [
        {"checkpoint": {"mirror": "sftp://me@host:22/runs/a@1"}},
        {"checkpoint": {"mirror": "sftp://me:${oc.env:WORD}@host/a", "key_file": "train.key"}},
        {"data": {"columns": {"password": "category"}, "label": "token"}},
        {"data": {"args": {"api_key": "${oc.env:KEY}", "pad_token": "<pad>", "max_token": 5}}},
    ],
)
def test_what_is_no_password_is_stored(config):
    assert concealed(config) == config


def test_an_argument_that_is_named_like_one_is_hidden():
    names = "password", "db_password", "api_key", "hf_token", "client_secret"
    found = concealed({"data": {"args": dict.fromkeys(names, "swordfish")}})
    assert found == {"data": {"args": dict.fromkeys(names, HIDDEN)}}
