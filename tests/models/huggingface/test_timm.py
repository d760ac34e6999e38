"""timm's models, tiny and with random weights."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.generation.models import tuned
from tests.models.huggingface import pictures
from tests.models.huggingface.pictures import LISTED, opened, pixels_of
from tests.models.text.samples import plan_of, trained
from trainer.errors import InputError

timm = pytest.importorskip(
    "timm", reason="needs the extra `timm`, with a torchvision for this torch"
)

_VIT = {"img_size": 32, "embed_dim": 8, "depth": 2, "num_heads": 1, "drop_path_rate": 0.5}
MODELS = {
    "test_resnet": ({"drop_path_rate": 0.5}, {"crop_pct": 0.95}),
    "test_efficientnet": ({}, {"crop_pct": 0.9, "crop_mode": "squash"}),
    "deit_tiny_distilled_patch16_224": (_VIT, {"crop_pct": 0.875, "interpolation": "bilinear"}),
}


@pytest.fixture(autouse=True)
def files(home):
    pictures.save_pictures(home)


def save(architecture):
    arguments, settings = MODELS[architecture]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = timm.create_model(architecture, num_classes=7, **arguments)
    config = {
        "architecture": architecture,
        "num_classes": 7,
        "label_names": [*"tuvwxyz"],
        "model_args": arguments,
        "pretrained_cfg": model.pretrained_cfg | settings | {"input_size": [3, 32, 32]},
    }
    Path("net").mkdir()
    Path("net/config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), "net/model.safetensors")


def in_timm(folder):
    """The model, and its own transform of the files."""
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return model, torch.stack([*map(transform, opened())])


@pytest.mark.parametrize("architecture", MODELS)
def test_a_run_starts_from_timm_s_features_of_the_same_files(architecture):
    save(architecture)
    plan, found = plan_of(*LISTED, "model.name=net"), []
    original, batch = in_timm("net")
    for model, inputs in ((plan.model.eval(), pixels_of(plan)), (original, batch)):
        head = getattr(model, "timm_model", model).get_classifier()
        head = head[0] if isinstance(head, tuple) else head
        head.register_forward_pre_hook(lambda _, args: found.append(args[0]))
        model(inputs)
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
    assert plan.spec.optimizer.groups[0].match.startswith("timm_model.")


@pytest.mark.parametrize("architecture", MODELS)
@pytest.mark.parametrize("word", ["seed=0", "model.lora.rank=2", "data.resize=stretch"])
def test_an_export_gives_the_run_s_answers_in_timm_and_in_transformers(architecture, word):
    save(architecture)
    plan = tuned(*LISTED, "model.name=net", word)
    assert pictures.export(plan) == []
    expected, (model, batch) = plan.model(pixels_of(plan)), in_timm("out")
    assert expected.std(dim=0).min() > 1e-4
    assert model.pretrained_cfg["label_names"] == [*"abc"]
    for found in (model(batch), pictures.logits_in_transformers("out")):
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


def test_an_exported_regression_answers_in_the_label_s_units():
    save("test_resnet")
    plan = tuned(*LISTED, "data.label=price", "model.name=net")
    pictures.export(plan)
    target, (model, batch) = plan.task.data.target, in_timm("out")
    expected = plan.model(pixels_of(plan)) * target.scale + target.mean
    torch.testing.assert_close(model(batch), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("architecture", MODELS)
def test_steps_do_not_depend_on_passes_padding_or_tracing(architecture, graphs):
    save(architecture)
    words = (*LISTED, "model.name=net", "batch_size=7", "optimizer=sgd")
    whole, _ = trained(*words, steps=4)
    parted, _ = trained(*words, "micro_batch_size=3", steps=4, compiled=True)
    torch.testing.assert_close(parted.current, whole.current)


@pytest.mark.parametrize(
    ("entries", "reason"),
    [
        ({"architecture": "local-dir:net"}, "timm has no"),
        ({"architecture": "resnet_of_tomorrow"}, "timm has no"),
        ({"model_args": {"checkpoint_path": "weights.pth"}}, "checkpoint_path"),
    ],
)
def test_a_config_that_names_something_else_is_refused(entries, reason):
    save("test_resnet")
    path = Path("net/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))
    with pytest.raises(InputError, match=reason):
        plan_of(*LISTED, "model.name=net")
