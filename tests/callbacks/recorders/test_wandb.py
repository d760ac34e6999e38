"""Weights & Biases, through its own client in offline mode."""

import json
import struct

import pytest

from tests.launcher import train
from tests.support import SMALL, logged, summary

protocol = pytest.importorskip("wandb.proto.wandb_internal_pb2")

_BLOCK, _HEADER, _LAST_PARTS = 32768, 7, (1, 4)


def records(path):
    """The records of a `.wandb` file, which is a LevelDB log after a header of its own."""
    content, at, joined = path.read_bytes(), _HEADER, b""
    while at + _HEADER <= len(content):
        if (left := _BLOCK - at % _BLOCK) < _HEADER:
            at += left
            continue
        _, size, kind = struct.unpack_from("<IHB", content, at)
        joined += content[at + _HEADER : (at := at + _HEADER + size)]
        if kind in _LAST_PARTS:
            yield protocol.Record.FromString(joined)
            joined = b""


def values(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_a_resumed_run_is_one_run_with_its_config_history_and_result(tmp_path):
    home = {name: str(tmp_path / "home") for name in ("HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME")}
    words = *SMALL, "callbacks.wandb.mode=offline", "callbacks.wandb.tags.note=${oc.env:NOTE}"
    for steps in (3, 6):
        train(*words, f"steps={steps}", "run_dir=a", cwd=tmp_path, env=home | {"NOTE": "hush-hush"})
    first, second = sorted((tmp_path / "a").glob("wandb/offline-run-*/*.wandb"))
    assert first.name == second.name

    found = list(records(second))
    config = values(next(each.run for each in found if each.HasField("run")).config.update)
    assert (config["optimizer.lr"], config["steps"]) == (3e-3, 6) and "hash.data.path" in config
    history = [values(each.history.item) for each in found if each.HasField("history")]
    assert [(row["_step"], row["train/loss"]) for row in history] == logged(tmp_path / "a")
    result = values(item for each in found for item in each.summary.update)
    assert result["result/valid/loss"] == summary(tmp_path / "a")["metrics"]["valid/loss"]
    written = (path.read_bytes() for path in (tmp_path / "a").rglob("*") if path.is_file())
    assert not any(b"hush-hush" in content for content in written)
