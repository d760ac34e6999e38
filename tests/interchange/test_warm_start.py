import csv
import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests import support
from tests.launcher import train
from tests.support import shared
from trainer.config.request import load_request
from trainer.errors import InputError
from trainer.interchange.warm_start import warm_start
from trainer.schema.model import InitFromSpec


def network(seed=0, hidden=(4,), outputs=2, **options):
    return support.mlp(3, outputs, seed, hidden=list(hidden), **options)


def equal_names(first, second):
    return {name for name in first if name in second and torch.equal(first[name], second[name])}


@pytest.fixture
def start(tmp_path):
    def start(model, tensors, **options):
        save_file(tensors, tmp_path / "weights")
        return warm_start(model, InitFromSpec(path=str(tmp_path / "weights"), **options), None)

    return start


@pytest.mark.parametrize("file", ["digits.ckpt", "digits_train.ckpt"])
def test_mindspores_digits_network_gives_its_recorded_logits(file):
    folder = shared("mindspore/checkpoints")
    recorded = np.load(folder / "digits_io.npz")
    model = support.mlp(64, 10, hidden=[128])
    report = warm_start(model, InitFromSpec(path=str(folder / file)), None)
    logits = model(torch.from_numpy(recorded["inputs"])).detach().numpy()
    assert np.abs(logits - recorded["logits"]).max() < 5e-5
    assert ("moments.fc1.weight" in report.skipped) == (file == "digits_train.ckpt")


def test_the_digits_network_through_the_command_line(tmp_path, command):
    folder = shared("mindspore/checkpoints")
    recorded = np.load(folder / "digits_io.npz")
    with (tmp_path / "digits.csv").open("w", newline="") as file:
        csv.writer(file).writerow([*(f"p{index}" for index in range(64)), "digit"])
        for pixels, label in zip(recorded["inputs"], recorded["labels"], strict=True):
            csv.writer(file).writerow([*pixels.tolist(), label])
    data = ["data.path=digits.csv", "data.label=digit", "data.normalize=false"]
    model = ["model.hidden=[128]", f"model.init_from={folder / 'digits.ckpt'}"]
    # A step this small changes no weight that matters.
    train(*data, *model, "steps=1", "optimizer.lr=1e-30", "run_dir=run", cwd=tmp_path)
    command("mode=export", "run_dir=run", "output=run.pt2")
    program = torch.export.load(tmp_path / "run.pt2").module()
    logits = program(torch.from_numpy(recorded["inputs"])).detach().numpy()
    assert np.abs(logits - recorded["logits"]).max() < 5e-5
    command("mode=predict", "run_dir=run", "input=digits.csv", "output=out.csv")
    predicted = np.loadtxt(tmp_path / "out.csv", delimiter=",", skiprows=1)[:, 1:]
    assert np.abs(predicted - torch.from_numpy(recorded["logits"]).softmax(1).numpy()).max() < 5e-5


def test_the_short_form_takes_further_keys(tmp_path):
    words = ["data.path=a.csv", "data.label=y", "model.init_from=lr=0.1.ckpt"]
    words += ["model.init_from.strict=false", "model.init_from.rename=[{old: a.0, new: fc1}]"]
    assert load_request(words, tmp_path).spec.model.init_from == InitFromSpec(
        path=str(tmp_path / "lr=0.1.ckpt"), strict=False, rename=[{"old": "a.0", "new": "fc1"}]
    )


def mismatched():
    weights = network(seed=1, outputs=5).state_dict()
    del weights["fc1.bias"]
    return weights | {"extra": torch.ones(1)}


def test_strict_names_every_difference_and_changes_nothing(start):
    model = network()
    with pytest.raises(InputError) as error:
        start(model, mismatched())
    missing, unexpected, shapes = (problem.reason for problem in error.value.problems)
    assert "fc1.bias" in missing and "extra" in unexpected
    assert "fc2.weight ([5, 4], not [2, 4])" in shapes
    assert all("model.init_from.strict=false" in text for text in (missing, unexpected, shapes))
    assert len(equal_names(model.state_dict(), network().state_dict())) == 4


def test_lenient_loads_what_fits_and_reports_the_rest(start):
    model = network()
    report = start(model, mismatched(), strict=False)
    fields = json.loads(json.dumps(report.fields()))
    assert fields["loaded"] == ["fc1.weight"]
    assert fields["missing"] == ["fc1.bias"]
    assert fields["unexpected"] == ["extra"]
    assert fields["other_shape"] == ["fc2.weight", "fc2.bias"]
    assert len(report.lines()) == 4
    assert equal_names(model.state_dict(), mismatched()) == {"fc1.weight"}
    assert len(equal_names(model.state_dict(), network().state_dict())) == 3


def test_loading_nothing_is_an_error_even_if_lenient(start):
    with pytest.raises(InputError, match=r"(?s)net\.fc1\.bias.*strip_prefix"):
        start(network(), {"net.fc1.bias": torch.ones(4)}, strict=False)


def test_rules_apply_in_order_and_to_whole_parts(start):
    model, weights = nn.ModuleDict({"body": network()}), network(seed=1).state_dict()
    layers = {"fc1": "d1", "fc2": "d10"}
    stored = {f"net.{layers[name[:3]]}{name[3:]}": tensor for name, tensor in weights.items()}
    report = start(
        model,
        stored | {"net.head.bias": torch.ones(1), "teacher.bias": torch.ones(1)},
        include=["net.*"],
        exclude=["*.head.*"],
        strip_prefix="net.",
        rename=[{"old": "d1", "new": "fc1"}, {"old": "d10", "new": "fc2"}],
        add_prefix="body.",
    )
    assert equal_names(model["body"].state_dict(), weights) == set(weights)
    assert report.skipped == ["net.head.bias", "teacher.bias"]


def test_rules_that_match_nothing_or_collide_are_refused_together(start):
    rename = [{"old": "fc", "new": "x"}, {"old": "fc2", "new": "fc1"}]
    with pytest.raises(InputError) as error:
        start(network(), network().state_dict(), exclude=["fc3.*"], strip_prefix="a", rename=rename)
    subjects = [problem.subject.removeprefix("model.init_from") for problem in error.value.problems]
    assert subjects == [".exclude", ".strip_prefix", ".rename", "", ""]


def test_floats_convert_but_integers_do_not_become_floats(start):
    model, weights = network(), network(seed=1).state_dict()
    stored = {"fc1.weight": weights["fc1.weight"].bfloat16(), "fc1.bias": torch.ones(4).char()}
    report = start(model, stored, strict=False)
    assert (report.cast, list(report.other_shape)) == (["fc1.weight"], ["fc1.bias"])
    assert torch.equal(model.fc1.weight, stored["fc1.weight"].float())


def test_buffers_and_frozen_weights_load_and_the_batch_counter_is_optional(start):
    model, weights = network(norm="batch", freeze=["fc1.*"]), network(1, norm="batch").state_dict()
    weights["norm1.running_mean"] += 3
    del weights["norm1.num_batches_tracked"]
    start(model, weights)
    assert equal_names(model.state_dict(), weights) == set(weights)
    assert not model.fc1.weight.requires_grad


def test_a_tied_weight_needs_one_name_and_one_value(start):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    start(model, {"1.weight": torch.eye(2)})
    assert torch.equal(model[0].weight, torch.eye(2))
    with pytest.raises(InputError, match="ties"):
        start(model, {"0.weight": torch.eye(2), "1.weight": torch.ones(2, 2)})


def like(weights, **options):
    outputs, inputs = len(weights["fc2.bias"]), weights["fc1.weight"].shape[1]
    return support.mlp(inputs, outputs, seed=9, hidden=[16], **options)


def test_a_run_and_its_checkpoints(trained):
    result = load_file(trained / "run/model.safetensors")

    def loaded(path, **options):
        model = like(result, norm="batch")
        warm_start(model, InitFromSpec(path=str(trained / path), **options), None)
        return model.state_dict()

    (file,) = (trained / "run/checkpoints/step-20").glob("model.*")
    assert equal_names(loaded("run"), result) == set(result)
    assert equal_names(loaded("run", weights=20), load_file(file)) == set(result)
    assert equal_names(loaded("run/checkpoints/step-20"), load_file(file)) == set(result)
    assert not equal_names(load_file(file), result)
    with pytest.raises(InputError, match="no run"):
        loaded("run/model.safetensors", weights="best")


@pytest.mark.parametrize("path", ["", "checkpoints/step-30", "model.safetensors.enc"])
def test_an_encrypted_source_takes_its_own_key_or_the_runs(home, path):
    (home / "wrong").write_text("ab" * 32)
    right, wrong = str(home / "key"), str(home / "wrong")

    def start(key_file, default):
        spec = InitFromSpec(path=str(home / "secret" / path), key_file=key_file, strict=False)
        return warm_start(network(hidden=[16], outputs=1), spec, default)

    assert "fc2.weight" in start(right, wrong).loaded
    assert "fc2.weight" in start(None, right).loaded
    for keys, subject in [
        ((None, None), "model.init_from.key_file"),
        ((wrong, right), "model.init_from.key_file"),
        ((None, wrong), "checkpoint.key_file"),
    ]:
        with pytest.raises(InputError) as error:
            start(*keys)
        assert [problem.subject for problem in error.value.problems] == [subject]


def test_a_resume_does_not_need_the_file(home):
    source = (home / "run/model.safetensors").rename(home / "start.safetensors")
    words = ["data.path=fruit.csv", "data.label=kind", "model.hidden=[16]", "model.norm=batch"]
    words += ["model.init_from=start.safetensors", "model.freeze=[fc1.*]", "run_dir=next"]
    assert "Loaded 9 tensors" in train(*words, "steps=2", cwd=home).stdout
    before = {name: tensor.clone() for name, tensor in load_file(source).items()}
    source.unlink()
    train(*words, "steps=4", cwd=home)
    after = load_file(home / "next/model.safetensors")
    assert equal_names(after, before) == {"fc1.weight", "fc1.bias"}
