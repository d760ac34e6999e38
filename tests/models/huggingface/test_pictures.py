"""Pretrained models of pictures: their own processing, their rates, and their layers' modes."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import trainer
from tests.generation.models import tuned
from tests.launcher import train
from tests.models.huggingface import pictures
from tests.models.huggingface.pictures import LISTED, MODELS, opened, pixels_of
from tests.models.text.samples import plan_of, trained
from tests.support import rows, shared
from trainer.data.formats.pictures.framing import Framing
from trainer.errors import InputError
from trainer.models import advise, build_model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    pictures.save_models(folder)
    pictures.save_pictures(folder)
    return folder


@pytest.fixture(autouse=True)
def files(home, saved):
    shutil.copytree(saved, home, dirs_exist_ok=True)


def fed_to_network(plan, monkeypatch):
    seen, network = [], plan.model.network
    forward = network.forward

    def spy(self, pixel_values, **others):
        seen.append(pixel_values)
        return forward(self, pixel_values, **others)

    monkeypatch.setattr(network, "forward", spy)
    plan.model.eval()(pixels_of(plan))
    return seen[0]


@pytest.mark.parametrize(("name", "grey"), [*((name, False) for name in MODELS), ("resnet", True)])
def test_the_network_gets_what_its_own_processor_makes_of_the_files(name, grey, home, monkeypatch):
    pictures.save_pictures(home, grey)
    plan = plan_of(*LISTED, f"model.name={name}")
    assert plan.dataset.preprocessing.signature.inputs.shape == (1 if grey else 3, 16, 16)
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    expected = processor(opened(), return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(fed_to_network(plan, monkeypatch), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "words",
    [
        *((f"model.name={name}",) for name in MODELS),
        ("model.name=dinov2", "data.size=24", "model.lora.rank=2"),
        ("model.name=resnet", "data.size=[12,20]", "model.lora.rank=2"),
        ("model.name=resnet", "data.resize=stretch"),
    ],
)
def test_an_export_gives_the_run_s_answers_from_the_same_files(words):
    plan = tuned(*LISTED, *words)
    assert pictures.export(plan) == []
    expected = plan.model(pixels_of(plan))
    assert expected.std(dim=0).min() > 1e-3
    torch.testing.assert_close(pictures.logits_in_transformers("out"), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("name", "side"), [("dinov2", 8), ("resnet", 8), ("vit", 16)])
def test_another_size_is_resized_again_only_for_a_network_that_needs_it(name, side, monkeypatch):
    plan = plan_of(*LISTED, f"model.name={name}", "data.size=8")
    assert fed_to_network(plan, monkeypatch).shape[2:] == (side, side)


def test_a_model_without_a_processor_takes_the_size_of_its_config():
    Path("dinov2/preprocessor_config.json").unlink()
    assert pixels_of(plan_of(*LISTED, "model.name=dinov2")).shape[1:] == (3, 32, 32)


def test_stretching_cuts_nothing_off():
    plan = plan_of(*LISTED, "model.name=dinov2", "data.resize=stretch")
    whole = [np.asarray(each.resize((16, 16), Image.Resampling.BICUBIC)) for each in opened()]
    assert np.array_equal(pixels_of(plan).permute(0, 2, 3, 1), whole)


def test_a_thin_strip_is_cropped_without_being_scaled_whole():
    strip = np.zeros((1, 3_000_000), np.uint8)  # scaled whole, it would take 196 GB
    strip[:, 1_499_990:1_500_010] = 200
    framing = Framing(share=0.875, keeps_aspect=True)
    assert np.array_equal(framing.apply(Image.fromarray(strip), 224, 224), np.full((224, 224), 200))


def test_a_new_head_starts_at_zero_and_outruns_the_body():
    start = plan_of(*LISTED, "model.name=dinov2").model.state_dict()
    assert not start["classifier.weight"].any()
    end = trained(*LISTED, "model.name=dinov2", steps=2)[0].current
    moved = {name: (end[name] - tensor).abs().max() for name, tensor in start.items()}
    in_body = max(far for name, far in moved.items() if name.startswith("dinov2."))
    assert 0 < 20 * in_body < moved["classifier.weight"]


def test_the_body_s_rate_follows_the_size_of_its_weights():
    rates = []
    for size in (0.02, 0.25):
        tensors = load_file("resnet/model.safetensors")
        tensors |= {name: size * t.sign() for name, t in tensors.items() if t.ndim > 1}
        save_file(tensors, "resnet/model.safetensors", {"format": "pt"})
        optimizer = plan_of(
            *LISTED, "model.name=resnet", "model.freeze=[classifier.*]"
        ).spec.optimizer
        assert optimizer.groups == []
        rates.append(optimizer.lr)
    assert rates == [2e-5, 2.5e-4]


def test_a_head_that_fits_is_kept():
    plan = tuned(*LISTED, "model.name=resnet")
    pictures.export(plan)
    again = plan_of(*LISTED, "model.name=out")
    torch.testing.assert_close(again.model.eval()(pixels_of(again)), plan.model(pixels_of(plan)))


@pytest.mark.parametrize(
    ("word", "lr", "groups"),
    [
        ("optimizer.lr=1e-6", 1e-6, ["classifier.*"]),
        ("model.lora.rank=2", 5e-4, ["classifier.*"]),
        ("model.freeze=[resnet.*]", 1e-2, []),  # so that `optimizer.lr` is not idle
        ("model.pretrained=false", 3e-4, []),
    ],
)
def test_the_head_has_a_group_only_beside_a_pretrained_body_that_trains(word, lr, groups):
    optimizer = plan_of(*LISTED, "model.name=resnet", word).spec.optimizer
    assert (optimizer.lr, [group.match for group in optimizer.groups]) == (lr, groups)


@pytest.mark.parametrize("name", ["resnet", "dinov2"])
def test_steps_do_not_depend_on_passes_padding_or_tracing(name, graphs):
    """One has batch normalization, and the other stochastic depth."""
    words = (*LISTED, f"model.name={name}", "batch_size=7", "optimizer=sgd", "optimizer.lr=0.1")
    whole, _ = trained(*words, steps=4)
    parted, _ = trained(*words, "micro_batch_size=3", steps=4, compiled=True)
    assert graphs
    torch.testing.assert_close(parted.current, whole.current)


def test_stochastic_depth_still_drops_whole_examples():
    plan = tuned(*LISTED, "model.name=dinov2")
    layer = next(each for each in plan.model.modules() if getattr(each, "drop_prob", 0))
    ones = torch.ones(200, 3, 2)
    assert torch.equal(layer(ones), ones)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        kept = layer.train()(ones).flatten(1)
    assert {tuple(row) for row in kept.tolist()} == {(0,) * 6, (2,) * 6}


@pytest.mark.parametrize(
    ("word", "moves"),
    [("seed=0", False), ("model.batch_norm=batch", True), ("model.pretrained=false", True)],
)
def test_batch_statistics_move_only_if_asked_or_not_pretrained(word, moves):
    weights = trained(*LISTED, "model.name=resnet", word, steps=1)[0].current
    assert {bool(t.any()) for name, t in weights.items() if "running_mean" in name} == {moves}


def test_a_stored_blueprint_keeps_its_size_its_statistics_and_its_rates():
    for name, side in (("resnet", 16), ("dinov2", 32)):
        plan = plan_of(*LISTED, f"model.name={name}")
        spec, fitted = plan.spec.model, plan.dataset.preprocessing
        stored = {key: fitted.blueprint[key] for key in ("config", "pixels", "lean")}
        model, sizes = build_model(spec, fitted.signature, stored, seed=0), []
        assert all(layer.training for layer in model.modules())
        first = next(layer for layer in model.modules() if isinstance(layer, torch.nn.Conv2d))
        first.register_forward_pre_hook(lambda _, args, sizes=sizes: sizes.append(args[0].shape[3]))
        model(pixels_of(plan))
        assert sizes == [side]
        advice = advise(spec, fitted.signature, stored)
        assert advice.most_epochs is None
        assert advice.config["optimizer"] == {"lr": 5e-5, "clip_norm": 1.0}


def test_batch_norm_is_refused_where_it_would_do_nothing():
    with pytest.raises(InputError, match="has no batch normalization"):
        plan_of(*LISTED, "model.name=vit", "model.batch_norm=frozen")
    with pytest.raises(InputError, match="for models of pictures"):
        plan_of("data.path=story.txt", "model.name=vit", "model.batch_norm=frozen")


@pytest.mark.parametrize("broken", [False, True])
def test_a_missing_or_broken_timm_is_named(broken, home, monkeypatch):
    Path("net").mkdir()
    Path("net/config.json").write_text(json.dumps({"architecture": "x", "pretrained_cfg": {}}))
    monkeypatch.setattr("trainer.extras.find_spec", lambda n: broken or n == "transformers" or None)
    Path("site").mkdir()
    Path("site/timm.py").write_text(
        "raise RuntimeError('operator torchvision::nms does not exist')"
    )
    monkeypatch.syspath_prepend(home / "site")
    monkeypatch.delitem(sys.modules, "timm", raising=False)
    wanted = r"nms does not exist\s+Usually torchvision" if broken else r"'\.\[timm\]'"
    with pytest.raises(InputError, match=wanted):
        plan_of(*LISTED, "model.name=net")


@pytest.mark.slow
def test_dinov2_learns_flowers_in_a_few_steps_and_answers_alike_elsewhere(real_models, home):
    photos = shared("flowers/photos")
    words = "model.name=facebook/dinov2-small", "data.size=112", "data.valid=0.1", "steps=25"
    train(f"data.path={photos}", *words, "run_dir=run", cwd=home, env={})
    assert rows(home / "run" / "metrics.jsonl")[-1]["valid/accuracy"] > 0.85
    train("mode=export", "run_dir=run", "output=out", "export.format=huggingface", cwd=home)
    answers = trainer.load("run").predict(pictures.FILES)
    found = [[value for key, value in row.items() if key.startswith("prob")] for row in answers]
    expected = pictures.logits_in_transformers("out").softmax(dim=1)
    torch.testing.assert_close(torch.tensor(found), expected, atol=1e-4, rtol=0)
