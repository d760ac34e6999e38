"""The workloads' models in Keras, with the torch modules' initial weights."""

import keras
import numpy as np
import torch
from keras import layers, ops
from torch import nn

from benchmarks.workloads import Block, Gpt, Workload


def channels_last(inputs: torch.Tensor) -> np.ndarray:
    return (inputs.movedim(1, -1) if inputs.ndim == 4 else inputs).contiguous().numpy()


def translate(workload: Workload) -> keras.Model:
    """Raises unless the two models give the same outputs."""
    module, examples = workload.model().requires_grad_(False), workload.data()[0][:4]
    inputs = keras.Input(channels_last(examples).shape[1:], dtype=examples.numpy().dtype.name)
    build = _gpt if isinstance(module, Gpt) else _sequential
    model = keras.Model(inputs, build(module, inputs))
    outputs = model.predict_on_batch(channels_last(examples))
    np.testing.assert_allclose(outputs, module(examples).numpy(), atol=1e-3)
    return model


def _sequential(modules: nn.Sequential, x: keras.KerasTensor) -> keras.KerasTensor:
    order = None
    for module in modules:
        match module:
            case nn.Linear():
                x, order = _dense(module, x, order), None
            case nn.Conv2d():
                layer = layers.Conv2D(module.out_channels, module.kernel_size, padding="same")
                x = _apply(layer, x, module.weight.permute(2, 3, 1, 0), module.bias)
            case nn.MaxPool2d():
                x = layers.MaxPooling2D(module.kernel_size)(x)
            case nn.ReLU():
                x = layers.ReLU()(x)
            case nn.Flatten():
                # Keras flattens with the channels last, so the next weights take that order.
                _, height, width, channels = x.shape
                order = torch.arange(channels * height * width).view(channels, -1).T.flatten()
                x = layers.Flatten()(x)
    return x


def _gpt(gpt: Gpt, tokens: keras.KerasTensor) -> keras.KerasTensor:
    embedding = layers.ReversibleEmbedding(*gpt.tokens.weight.shape)
    x = _apply(Places(), _apply(embedding, tokens, gpt.tokens.weight), gpt.places.weight)
    for block in gpt.blocks:
        x = _block(block, x)
    return embedding(_norm(gpt.norm, x), reverse=True)


def _block(block: Block, x: keras.KerasTensor) -> keras.KerasTensor:
    _, length, width = x.shape
    parts = ops.split(_dense(block.query_key_value, _norm(block.norm1, x)), 3, axis=2)
    q, k, v = (ops.reshape(part, (-1, length, block.heads, width // block.heads)) for part in parts)
    mixed = ops.dot_product_attention(q, k, v, is_causal=True)
    x = x + _dense(block.output, ops.reshape(mixed, (-1, length, width)))
    hidden = ops.gelu(_dense(block.up, _norm(block.norm2, x)), approximate=False)
    return x + _dense(block.down, hidden)


class Places(layers.Layer):
    def build(self, shape: tuple[int, ...]) -> None:
        self.places = self.add_weight(shape[1:])

    def call(self, x: keras.KerasTensor) -> keras.KerasTensor:
        return x + self.places


def _dense(
    linear: nn.Linear, x: keras.KerasTensor, order: torch.Tensor | None = None
) -> keras.KerasTensor:
    weight, *bias = linear.parameters()
    layer = layers.Dense(linear.out_features, use_bias=bool(bias))
    return _apply(layer, x, weight.T if order is None else weight.T[order], *bias)


def _norm(norm: nn.LayerNorm, x: keras.KerasTensor) -> keras.KerasTensor:
    return _apply(layers.LayerNormalization(epsilon=norm.eps, center=False), x, norm.weight)


def _apply(layer: layers.Layer, x: keras.KerasTensor, *weights: torch.Tensor) -> keras.KerasTensor:
    outputs = layer(x)
    layer.set_weights([weight.contiguous().numpy() for weight in weights])
    return outputs
