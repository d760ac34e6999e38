"""What every model is built from, and the data that it refuses."""

from dataclasses import replace

import pytest
import torch
from pydantic import TypeAdapter
from torch import nn

from trainer.engine.layer_choice import blocks_of, matching_layers
from trainer.errors import InputError
from trainer.models import build_model, design_model, parallel_plan_of
from trainer.models.image_input import take_images
from trainer.schema.model import ModelSpec
from trainer.signature import ArrayInputs, ImageInputs, Signature, TokenInputs

BUILT_IN = ["mlp", "tabular", "cnn", "resnet", "gpt", "text_classifier", "sequential"]
LABELLED = Signature(ArrayInputs((8, 8)), "classification", 5, examples=100)
UNLABELLED = replace(LABELLED, task="none", outputs=0)
TEXT = Signature(TokenInputs(8, 20, None), "language_model", 20, examples=100)


def spec_of(kind, **keys):
    return TypeAdapter(ModelSpec).validate_python({"type": kind, **keys})


def build(spec, signature):
    return build_model(spec, signature, design_model(spec, signature), seed=0)


@pytest.mark.parametrize("kind", BUILT_IN)
def test_a_built_in_model_refuses_data_with_no_label(kind):
    with pytest.raises(InputError, match=f"{kind} predicts a label, and this data has none"):
        build(spec_of(kind), UNLABELLED)


def test_data_with_several_inputs_has_no_width_and_suits_no_built_in_model():
    several = replace(LABELLED, inputs={"left": ArrayInputs((2,)), "right": ArrayInputs((3,))})
    with pytest.raises(InputError, match="mlp takes one input, and these examples have several"):
        build(spec_of("mlp"), several)
    with pytest.raises(InputError, match=r"model\.in_features"):
        build(spec_of("custom", target="tests.engine.parts.Autoencoder"), several)


@pytest.mark.parametrize(("signature", "width"), [(LABELLED, 5), (UNLABELLED, 3)])
def test_a_users_model_is_offered_only_the_sizes_that_exist(signature, width):
    model = build(spec_of("custom", target="tests.engine.parts.Autoencoder"), signature)
    assert model.encode.weight.shape == (width, 64)


@pytest.mark.parametrize(("kind", "signature"), [("gpt", TEXT), ("resnet", LABELLED)])
def test_the_pattern_block_names_the_blocks(kind, signature):
    model = build(spec_of(kind), signature)
    assert matching_layers(model, ["Block"], "recompute") == blocks_of(model) != []


@pytest.mark.parametrize("kind", ["gpt", "mlp"])
def test_a_models_own_parallel_plan_is_found(kind):
    assert parallel_plan_of(spec_of(kind)).layers


def test_pictures_are_standardized_by_position_and_by_keyword():
    class Echo(nn.Module):
        def forward(self, image, labels=None):
            return image

    take_images(model := Echo(), ImageInputs((1, 2, 2), mean=(0.5,), deviation=(0.25,)))
    white = torch.full((3, 1, 2, 2), 255, dtype=torch.uint8)
    for seen in (model(white), model(labels=torch.arange(3), image=white)):
        assert torch.equal(seen, torch.full(white.shape, 2.0))
