"""The files of frozen tensors, on storage that has no hard links."""

import shutil
from pathlib import Path

import pytest
import torch

from tests.checkpoint.stores import Bench, flip_bit, same_tensors, state, write_key
from trainer.checkpoint import mirror
from trainer.checkpoint.format import packing
from trainer.checkpoint.format.weights_file import WholeWeights
from trainer.checkpoint.frozen import FrozenFiles
from trainer.errors import RunError

TABLE = torch.arange(40.0).view(8, 5).bfloat16()
FROZEN = {"table": TABLE, "tied": TABLE, "scale": torch.tensor(3.0), "none": torch.empty(0, 2)}


def refuse(*_):
    raise PermissionError("not supported")


def no_source():
    raise RunError("it is gone")


@pytest.mark.parametrize("url", ["s3_url", "sftp_url"])
def test_they_are_stored_and_mirrored_once_and_come_back(tmp_path, monkeypatch, request, url):
    monkeypatch.setattr(Path, "hardlink_to", refuse)
    monkeypatch.setattr(packing, "FILE_BYTES", 50)
    settings = {"key_file": write_key(tmp_path / "key"), "keep": 2}
    bench = Bench(tmp_path / "run", mirror=request.getfixturevalue(url), **settings)
    bench.run.config.write_text("{}")
    files = FrozenFiles(bench.store(), FROZEN)
    assert not files.are_stored()
    files.store(WholeWeights.of(FROZEN))
    bench.save(1, 2, 3, frozen=files.index.also_under(["best/"]))
    mirror.update(bench.run, bench.spec, bench.emit)
    assert FrozenFiles(bench.store(), FROZEN).are_stored(hashed=True)
    assert [path.parent.name for path in bench.run.path.rglob("frozen-*")] == ["frozen"] * 2
    assert len(list((tmp_path / "served").rglob("frozen-*"))) == 2 * (url == "sftp_url")

    shutil.rmtree(bench.run.checkpoints)
    expected = state(3).tensors | {p + n: t for p in ("model/", "best/") for n, t in FROZEN.items()}
    assert same_tensors(bench.restore().tensors, expected)
    flip_bit(next(bench.run.path.rglob("frozen-1*")))
    files.repair(3, no_source)
    assert [row["origin"] for row in bench.events("frozen_repaired")] == ["the mirror"]
    assert same_tensors(bench.restore().tensors, expected)
