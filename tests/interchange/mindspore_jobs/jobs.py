"""Small jobs, for an interpreter that has MindSpore. `generate.py` runs them."""

import math
import sys
from collections import OrderedDict
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import nn
from mindspore.nn.optim import optimizer as optimizers
from mindspore.train import CheckpointConfig, Model, ModelCheckpoint

LOSS = nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")


class Picture(nn.Cell):
    def construct(self, inputs):
        return inputs.reshape((-1, 1, 4, 4))


class ScaledStep(nn.TrainOneStepWithLossScaleCell):
    """MindSpore's step with a loss scale, whose own test for an overflow needs an accelerator."""

    def get_overflow_status(self, status, gradients):
        total = gradients[0].sum()
        for gradient in gradients[1:]:
            total = total + gradient.sum()
        return ms.ops.logical_not(ms.ops.isfinite(total))


def network(**layers):
    return nn.SequentialCell(OrderedDict(layers))


def dense():
    return network(fc1=nn.Dense(16, 6), tanh=nn.Tanh(), fc2=nn.Dense(6, 3))


def train(name, model, data="numbers", overflow_at=None):
    arrays = np.load(Path(sys.argv[1], f"{data}.npz"))
    order = np.load("order.npy")
    inputs, labels = arrays["x"][order], arrays["y"][order].astype("int32")
    if overflow_at:
        inputs[overflow_at - 1] = np.inf
    config = CheckpointConfig(save_checkpoint_steps=20, append_info=["epoch_num", "step_num"])
    dataset = ms.dataset.NumpySlicesDataset((inputs, labels), shuffle=False)
    model.train(1, dataset, callbacks=[ModelCheckpoint(name, "saves", config)])


def adam():
    net = network(
        words=nn.Embedding(12, 4, embedding_table=ms.common.initializer.Normal(1)),
        flatten=nn.Flatten(),
        fc1=nn.Dense(16, 6, has_bias=False),
        norm=nn.BatchNorm1d(6, momentum=0.8),
        relu=nn.ReLU(),
        fc2=nn.Dense(6, 3),
    )
    optimizer = nn.Adam(net.trainable_params(), 0.01, 0.8, 0.99, eps=1e-4, weight_decay=0.01)
    train("adam", Model(net, LOSS, optimizer), data="ids")


def adam_weight_decay():
    net, rates = dense(), [0.003 * (1 + math.cos(math.pi * done / 40)) / 2 for done in range(40)]
    optimizer = nn.AdamWeightDecay(net.trainable_params(), rates, weight_decay=0.1)
    train("adam_weight_decay", Model(net, LOSS, optimizer))


def momentum():
    net = network(
        picture=Picture(),
        conv=nn.Conv2d(1, 2, 3),
        norm=nn.BatchNorm2d(2),
        relu=nn.ReLU(),
        flatten=nn.Flatten(),
        fc=nn.Dense(32, 3),
    )
    optimizer = nn.Momentum(net.trainable_params(), 0.05, 0.9)
    train("momentum", Model(net, LOSS, optimizer))


def sgd():
    net = dense()
    groups = [{"params": net.fc1.trainable_params(), "lr": 0.02}]
    groups.append({"params": net.fc2.trainable_params()})
    train("sgd", Model(net, LOSS, nn.SGD(groups, 0.05, momentum=0.8, nesterov=True)))


def loss_scale():
    net, scale = dense(), nn.DynamicLossScaleUpdateCell(1024, scale_factor=2, scale_window=5)
    optimizer = nn.Adam(net.trainable_params(), 0.01)
    step = ScaledStep(nn.WithLossCell(net, LOSS), optimizer, scale)
    train("loss_scale", Model(step), overflow_at=7)


@ms.jit
def minus_mean(gradient, axes):
    return gradient - gradient.mean(tuple(axes), keep_dims=True)


def centralized():
    # Only Ascend has the operator, so its documented formula stands in. Which gradients it gets,
    # and when, is still MindSpore's choice.
    optimizers.op_gc = minus_mean
    net = dense()
    groups = [{"params": net.trainable_params(), "grad_centralization": True}]
    train("centralized", Model(net, LOSS, nn.Momentum(groups, 0.05, 0.9, weight_decay=0.05)))


if __name__ == "__main__":
    ms.set_context(mode=ms.GRAPH_MODE)
    ms.set_seed(0)
    for job in (adam, adam_weight_decay, momentum, sgd, loss_scale, centralized):
        job()
