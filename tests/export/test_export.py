import csv
import errno
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import trainer
from tests import support
from trainer.data import Preprocessing, open_rows
from trainer.errors import InputError
from trainer.export.onnx_runtime import open_onnx
from trainer.schema.data import TableSpec


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def numbers(rows):
    names = [name for name in rows[0] if name.startswith("probability_")] or ["prediction"]
    return np.array([[float(row[name]) for name in names] for row in rows])


def test_weights_survive_a_chain_of_conversions(command, home):
    assert "encrypted" not in command("mode=export", "run_dir=run", "output=new/a.ckpt")
    command("mode=export", "input=new/a.ckpt", "output=b.safetensors")
    assert_same(load_file(home / "b.safetensors"), load_file(home / "run/model.safetensors"))
    with safe_open(home / "b.safetensors", "pt") as file:
        assert file.metadata()["owner"] == "orchard"
    command("mode=export", "run_dir=run", "weights=20", "output=b.safetensors")
    (stored,) = (home / "run/checkpoints/step-20").glob("model.*")
    assert_same(load_file(home / "b.safetensors"), load_file(stored))


def test_decrypting_is_announced(command, home):
    printed = command("mode=export", "run_dir=secret", "output=clear.safetensors")
    assert "the source is encrypted, but clear.safetensors is not" in printed
    assert load_file(home / "clear.safetensors")["fc2.bias"].shape == (1,)


@pytest.mark.parametrize("run", ["run", "secret"])
def test_onnx_runtime_agrees_with_predict(command, home, run):
    command("mode=export", f"run_dir={run}", "output=model.onnx")
    onnx.checker.check_model(home / "model.onnx", full_check=True)
    assert sys.prefix.encode() not in (home / "model.onnx").read_bytes()
    predict = ["mode=predict", f"run_dir={run}", "input=fruit.csv"]
    command(*predict, "output=torch.csv")
    command(*predict, "output=onnx.csv", "weights=model.onnx")
    expected = numbers(table(home / "torch.csv"))
    assert expected.std() > 0.05
    assert np.abs(numbers(table(home / "onnx.csv")) - expected).max() < 1e-5

    session = onnxruntime.InferenceSession(home / "model.onnx")
    fitted = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    if run == "secret":
        assert fitted.keys() == {"encrypted"}
        command("mode=export", f"run_dir={run}", "output=fitted.json")
        fitted = json.loads((home / "fitted.json").read_text())
    else:
        answers = trainer.load("model.onnx").predict(table(home / "fruit.csv"))
        assert np.abs(numbers(answers) - expected).max() < 1e-5
    parsed = Preprocessing.parse(json.dumps(fitted), "model.onnx")
    rows = open_rows(TableSpec(), home / "fruit.csv", "input", parsed, [])
    inputs = rows.take(slice(None))["inputs"]
    for size in (1, 2, 200):
        outputs = torch.from_numpy(session.run(["outputs"], {"inputs": inputs[:size]})[0])
        label = fitted["label"]
        decoded = outputs.softmax(1) if run == "run" else outputs * label["scale"] + label["mean"]
        assert np.abs(decoded.numpy() - expected[:size]).max() < 1e-5


def test_a_program_takes_any_batch_and_holds_no_pickle(command, home):
    weights = load_file(home / "run/model.safetensors")
    weights["fc2.bias"] += 1
    save_file(weights, home / "other.safetensors")
    command("mode=export", "run_dir=run", "input=other.safetensors", "output=model.pt2")
    extra = {"preprocessing.json": ""}
    program = torch.export.load(home / "model.pt2", extra_files=extra).module()
    fitted = Preprocessing.parse(extra["preprocessing.json"], "model.pt2")
    assert fitted == Preprocessing.load(home / "run/preprocessing.json")
    model = support.mlp(*fitted.signature.inputs.shape, 3, hidden=[16], norm="batch").eval()
    model.load_state_dict(weights)
    for size in (1, 2, 1000):
        inputs = torch.randn(size, *fitted.signature.inputs.shape)
        assert_same(program(inputs), model(inputs))
    with zipfile.ZipFile(home / "model.pt2") as archive:
        members = [archive.read(name) for name in archive.namelist()]
    assert not any(b"data.pkl" in member or sys.prefix.encode() in member for member in members)


def test_a_graph_from_a_file_and_a_recipe(command, home):
    recipe = ["data.path=fruit.csv", "data.label=kind", "model.norm=batch"]
    words = ["mode=export", "input=run/model.safetensors", "output=model.pt2"]
    assert "run_dir=" in command(*words, status=2)
    assert "fc1.weight ([16," in command(*words, *recipe, "model.hidden=[8]", status=2)
    assert not (home / "model.pt2").exists()
    command(*words, *recipe, "model.hidden=[16]")
    state = torch.export.load(home / "model.pt2").state_dict
    assert_same(dict(state), load_file(home / "run/model.safetensors"))


def test_sources_and_runs_are_never_written_over(command, home):
    command("mode=export", "run_dir=run", "output=a.ckpt")
    (home / "link.ckpt").symlink_to("a.ckpt")
    (home / "elsewhere").symlink_to("run")
    (home / "folder.ckpt").mkdir()
    (stored,) = (home / "run/checkpoints/step-20").glob("model.*")
    before = {path: path.read_bytes() for path in home.rglob("*") if path.is_file()}
    for source, output in [
        ("input=a.ckpt", "a.ckpt"),
        ("input=link.ckpt", "a.ckpt"),
        ("run_dir=run", "run/model.safetensors"),
        ("input=a.ckpt", "elsewhere/model.safetensors"),
        ("run_dir=run", "secret/model.safetensors"),
        ("run_dir=run", stored),
        ("run_dir=run", "run/checkpoints/step-40/a.ckpt"),
        ("run_dir=run", "folder.ckpt"),
        ("run_dir=run", "fruit.csv/a.ckpt"),
        ("run_dir=run", "model.onx"),
    ]:
        assert "  output=" in command("mode=export", source, f"output={output}", status=2)
    assert {path: path.read_bytes() for path in home.rglob("*") if path.is_file()} == before
    command("mode=export", "run_dir=run", "output=run/model.ckpt")


def test_a_failed_write_keeps_the_earlier_export(command, home, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (home / "out").mkdir()
    (home / "out/a.ckpt").write_text("earlier")
    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in command("mode=export", "run_dir=run", "output=out/a.ckpt", status=1)
    assert [path.read_text() for path in (home / "out").iterdir()] == ["earlier"]


def test_the_missing_extra_is_named(command, home, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "extra `onnx`" in command("mode=export", "run_dir=run", "output=a.onnx", status=2)
    with pytest.raises(InputError, match="extra `onnx`"):
        open_onnx("a.onnx")


def test_other_onnx_files_are_refused(tmp_path):
    text = '<ir_version: 10, opset_import: ["": 20]> g (float[n] x) => (float[n] y) {y = Relu(x)}'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "foreign.onnx")
    (tmp_path / "junk.onnx").write_bytes(b"junk")
    for name, reason in {
        "foreign": "no preprocessing",
        "junk": "cannot load",
        "x": "no file",
    }.items():
        with pytest.raises(InputError, match=reason):
            open_onnx(tmp_path / f"{name}.onnx")


RUN_IN_MINDSPORE = """
import json
import mindspore, numpy
from mindspore import nn

class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Dense(4, 8), nn.Dense(8, 3)

    def construct(self, x):
        return self.fc2(mindspore.ops.relu(self.fc1(x)))

net = Net()
weights = mindspore.load_checkpoint("model.ckpt", crc_check=True)
missing, _ = mindspore.load_param_into_net(net, weights, strict_load=True)
assert not missing, missing
print(json.dumps(net(mindspore.Tensor(numpy.eye(4, dtype="float32"))).asnumpy().tolist()))
"""


def test_real_mindspore_runs_an_export(command, mindspore_python):
    model = support.mlp(4, 3, hidden=[8])
    save_file(model.state_dict(), Path("model.safetensors"), {"note": "a string entry"})
    command("mode=export", "input=model.safetensors", "output=model.ckpt")
    arguments = [mindspore_python, "-c", RUN_IN_MINDSPORE]
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    outputs = torch.tensor(json.loads(done.stdout.splitlines()[-1]))
    torch.testing.assert_close(outputs, model(torch.eye(4)), rtol=0, atol=1e-6)
