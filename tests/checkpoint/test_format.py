"""Format version 1, against files that were stored once and must never be regenerated."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from tests.checkpoint.stores import Bench, same, same_tensors
from tests.launcher import train
from tests.support import events
from trainer.checkpoint.format.encryption import Key
from trainer.checkpoint.format.weights_file import read_safetensors
from trainer.checkpoint.reader import read_checkpoint
from trainer.state import Snapshot

STORED = Path(__file__).parent / "version-1"
KEY = Key(bytes(range(32)))


def stored_state():
    table = torch.arange(48.0).view(12, 4) / 8
    tensors = {
        "model/table": table,
        "model/head": table,
        "optimizer/exp_avg/table": -table.bfloat16(),
        "cursor": torch.tensor(7),
    }
    return Snapshot(7, tensors, {"step": 7, "position": 224})


@pytest.mark.parametrize("name", ["plain", "encrypted-in-blocks"])
def test_what_version_1_stored_is_still_read(name):
    assert same(read_checkpoint(STORED / name / "checkpoints/step-7", KEY)[0], stored_state())
    (result,) = (STORED / name).glob("model.safetensors*")
    assert same_tensors(read_safetensors(result, KEY)[0], stored_state().under("model/"))


def test_a_run_that_version_1_left_in_mid_epoch_resumes_to_its_result(tmp_path):
    run_dir = shutil.copytree(STORED / "run", tmp_path / "run")
    train("run_dir=run", "device=cpu", cwd=tmp_path)
    assert [row["step"] for row in events(run_dir, "resumed")] == [20]
    # Not bit for bit: the run was stored on another machine.
    torch.testing.assert_close(
        read_safetensors(run_dir / "model.safetensors")[0],
        read_safetensors(STORED / "run-result.safetensors")[0],
        rtol=0,
        atol=1e-4,
    )


def test_the_documented_format_is_enough_to_read_an_encrypted_checkpoint(tmp_path):
    (tmp_path / "key").write_bytes(KEY.secret)
    weights = torch.arange(300_000.0)
    bench = Bench(tmp_path / "run", key_file=str(tmp_path / "key"))
    bench.save(Snapshot(1, {"model/w": weights}, {}))

    text = bench.file(1, "manifest").read_bytes()
    manifest = json.loads(text)
    assert manifest["sha256"] == hashlib.sha256(text.partition(b"\n")[2]).hexdigest()
    (piece,) = manifest["tensors"]["model/w"]["pieces"]
    ciphertext = (bench.directory(1) / piece["file"]).read_bytes()
    assert manifest["files"][piece["file"]]["sha256"] == hashlib.sha256(ciphertext).hexdigest()
    header, first, last = ciphertext[:64], ciphertext[64 : 80 + 2**20], ciphertext[80 + 2**20 :]
    cipher = AESGCM(HKDF(SHA256(), 32, salt=header[24:56], info=b"file").derive(KEY.secret))
    plain = cipher.decrypt(bytes(12), first, header)
    plain += cipher.decrypt(bytes(10) + b"\1\1", last, header)
    assert torch.equal(safetensors.torch.load(plain)[piece["key"]], weights)
