"""`cnn`, `resnet`, `sequential`, and how they take pictures."""

import itertools

import numpy as np
import pytest
import torch
from pydantic import TypeAdapter
from torch import nn

from trainer.errors import InputError
from trainer.models import build_model, design_model
from trainer.models.image_input import take_images
from trainer.runtime.noise import PositionalNoise
from trainer.schema.model import ModelSpec
from trainer.schema.validation import validate
from trainer.signature import ArrayInputs, ImageInputs, Signature, TokenInputs

MODEL = TypeAdapter(ModelSpec)


def images(shape, **options):
    return ImageInputs(shape, (0.0,) * shape[0], (1 / 255,) * shape[0], **options)


def built(inputs, **keys):
    spec, signature = MODEL.validate_python(keys), Signature(inputs, "classification", 5, 100)
    return build_model(spec, signature, design_model(spec, signature), seed=0)


def seen(inputs, pixels, keys=None):
    model = nn.Identity().train(keys is not None)
    take_images(model, inputs)
    assert not model.state_dict()
    with PositionalNoise(keys):
        return model(pixels)


def test_pixels_are_scaled_and_only_training_augments():
    pixels = torch.arange(24, dtype=torch.uint8).view(1, 3, 2, 4)
    inputs = ImageInputs((3, 2, 4), (0.1, 0.2, 0.3), (1.0, 2.0, 4.0), crop=1, flip=True)
    found = seen(inputs, pixels)
    for channel, (mean, deviation) in enumerate(zip(inputs.mean, inputs.deviation, strict=True)):
        assert torch.allclose(found[0, channel], (pixels[0, channel] / 255 - mean) / deviation)


@pytest.mark.parametrize(("crop", "flip"), [(1, True), (2, False), (0, True)])
def test_every_shift_and_flip_occurs_by_position_alone(crop, flip):
    picture = np.arange(90, dtype=np.uint8).reshape(3, 5, 6)
    padded = np.pad(picture, [(0, 0), (crop, crop), (crop, crop)], mode="edge")
    shifts = itertools.product(range(2 * crop + 1), repeat=2)
    crops = [padded[:, top : top + 5, left : left + 6] for top, left in shifts]
    expected = {one.tobytes() for one in crops + [one[..., ::-1] for one in crops] * flip}

    inputs, keys = images((3, 5, 6), crop=crop, flip=flip), torch.arange(400) * 7919
    batch = torch.tensor(picture).expand(400, -1, -1, -1)
    found = seen(inputs, batch, keys)
    assert {one.round().byte().numpy().tobytes() for one in found} == expected
    assert torch.equal(seen(inputs, batch[:7], keys[30:37]), found[30:37])


@pytest.mark.parametrize("kind", ["cnn", "resnet"])
@pytest.mark.parametrize(
    "inputs",
    [
        *map(images, [(1, 1, 1), (1, 28, 28), (3, 7, 33), (3, 70, 65)]),
        *map(ArrayInputs, [(9, 9), (9, 8, 3), (6, 9, 9)]),
    ],
)
def test_any_size_works_and_an_example_stands_alone(kind, inputs):
    model = built(inputs, type=kind).eval()
    batch = torch.randint(256, (3, *inputs.shape), generator=torch.Generator().manual_seed(0))
    batch = batch.to(getattr(torch, inputs.dtype))
    assert model(batch).shape == (3, 5)
    assert torch.allclose(model(batch)[1:2], model(batch[1:2]), atol=1e-4)


def test_a_wide_resnet_is_resnet_18():
    model = built(images((3, 224, 224)), type="resnet", width=64)
    head = sum(parameter.numel() for parameter in model.fc.parameters())
    # ResNet-18 has 11,689,512 parameters, of which 513,000 are in its head.
    assert sum(parameter.numel() for parameter in model.parameters()) - head == 11_176_512


@pytest.mark.parametrize("kind", ["cnn", "resnet", "sequential"])
def test_text_is_refused(kind):
    with pytest.raises(InputError, match=r"model\.type"):
        built(TokenInputs(8, 20, None), type=kind)


def test_inferred_shapes_are_those_that_torch_gives():
    choices = [
        *(
            {"type": "conv", "channels": 4, "kernel": k, "stride": s}
            for k in (2, 3)
            for s in (1, 2)
        ),
        {"type": "conv", "channels": 8, "kernel": 4, "padding": 0},
        {"type": "max_pool", "kernel": 3, "stride": 2},
        {"type": "max_pool", "kernel": "all"},
        {"type": "avg_pool", "kernel": "all"},
        {"type": "reshape", "shape": [2, -1]},
        {"type": "permute", "axes": [2, 0, 1]},
        {"width": 8},
        *("avg_pool", "group_norm", "layer_norm", "dropout", "gelu", "flatten"),
    ]
    random, worked = np.random.default_rng(0), 0
    for shape in [(4, 9, 12), (4, 13)] * 60:
        layers = [
            *(choices[at] for at in random.integers(len(choices), size=3)),
            "flatten",
            "linear",
        ]
        try:
            model = built(ArrayInputs(shape), type="sequential", layers=layers)
        except InputError:
            continue
        assert model(torch.ones(2, *shape)).shape == (2, 5)
        worked += 1
    assert worked > 40


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (["relu", "linear"], r"layers\.1: linear gets examples of shape \[3, 8, 8\].*flatten"),
        (["max_pool"] * 4, r"layers\.3: max_pool .*\[3, 1, 1\].*kernel of 2"),
        ([{"type": "group_norm", "name": "n"}], r'layers\.0: group_norm "n" .*do not divide 3'),
        ([{"type": "reshape", "shape": [5, -1]}], "192 values do not make"),
        (["flatten", {"width": 7}], r"layers\.1: .*\[7\], and the task needs \[5\]"),
        (["flatten", {"name": "a"}, {"name": "a"}], r"layers\.2\.name"),
        ([], "List the layers"),
    ],
)
def test_an_error_names_the_layer(layers, message):
    with pytest.raises(InputError, match=message):
        built(images((3, 8, 8)), type="sequential", layers=layers)


def test_the_schema_refuses_typos():
    layers = ["rellu", {"type": "linear", "widht": 3}, {"type": "cnov"}, {"type": "conv"}]
    problems = validate({"model": {"type": "sequential", "layers": layers}}).problems
    reasons = {
        problem.subject.removeprefix("model.layers."): problem.reason for problem in problems
    }
    assert reasons.keys() == {"0", "1.widht", "2.type", "3.channels"}
    assert '"relu"?' in reasons["0"] and "width?" in reasons["1.widht"]
    assert '"conv"?' in reasons["2.type"]


@pytest.mark.parametrize(("kind", "first"), [("resnet", "conv1.*"), ("cnn", "stage1.conv1.*")])
def test_a_frozen_first_layer_leaves_the_norm_after_it_trainable(kind, first):
    model = built(images((3, 8, 8)), type=kind, freeze=[first])
    with PositionalNoise(torch.arange(2)):
        model(torch.arange(384).view(2, 3, 8, 8).to(torch.uint8)).square().sum().backward()
    norm = next(layer for layer in model.modules() if isinstance(layer, nn.GroupNorm))
    assert norm.weight.grad.abs().sum() > 0
