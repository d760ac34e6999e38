"""Datasets and models, as a user would write them."""

import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

IMPORTED_BY = os.getpid()


class Visits:
    """Mappings with fields of every kind, and noise from each of the three generators."""

    def __init__(self, size=40, log=None, trouble=None, seconds=0.0):
        self.size, self.log, self.trouble, self.seconds = size, log, trouble, seconds
        self.file = Path(__file__).open("rb")  # noqa: SIM115

    def __len__(self):
        return self.size

    def __getitem__(self, index, training=False):
        self.file.seek(0)
        assert self.file.read(3) == b'"""'
        if self.log:
            with Path(self.log).open("a") as file:
                print(os.getpid(), index, file=file)
        if training:
            time.sleep(self.seconds)
            self._make_trouble()
        noise = [random.random(), np.random.rand(), torch.rand(()).item()]
        return {
            "signal": [value + index % 2 for value in noise],
            "code": np.int64(2**40 + index),
            "mask": torch.arange(4) < index % 5,
            "outcome": ("healthy", "unwell")[index % 2],
            "site": f"clinic {index // 4}",
            "day": np.datetime64("2020-01-01") + index,
            "trust": index / 10,
        }

    def _make_trouble(self):
        """Strike once, or every time. `later` spares the process that starts the run."""
        if self.trouble == "always" or (self.trouble == "later" and os.getpid() != IMPORTED_BY):
            raise OSError("the disk is gone")
        if not self.trouble or os.getpid() == IMPORTED_BY:
            return
        try:
            Path("struck").touch(exist_ok=False)
        except FileExistsError:
            return
        if self.trouble == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(600)


class Labelled(Visits):
    def read_labels(self, index):
        return {"outcome": ("healthy", "unwell")[index % 2]}


class Mislabelled(Visits):
    def read_labels(self, index):
        return {"outcome": "healthy"}


class Masks:
    """Each reading moves a square, in the picture and in its mask alike."""

    def __len__(self):
        return 12

    def __getitem__(self, index):
        mask = np.zeros((40, 40), np.uint8)
        mask[random.randrange(30) :][:10, :10] = 1
        mask[39, 39] = 2 * (index == 7)
        return {"picture": mask.astype(np.float32), "mask": mask}


class OwnGenerator:
    def __init__(self, mapping=False):
        self.draw, self.mapping = np.random.default_rng(0), mapping

    def __len__(self):
        return 20

    def __getitem__(self, index):
        values = self.draw.normal(size=3)
        return {"x": values, "y": index % 2} if self.mapping else (values, index % 2)


def pairs(odd=None):
    inputs = np.random.default_rng(0).normal(size=(40, 3))
    inputs[::7, 1], inputs[30:] = np.nan, inputs[:10]
    examples = [(values, at % 2) for at, values in enumerate(inputs)]
    examples[23] = {
        None: examples[23],
        "shape": (np.zeros(4), 1),
        "infinite": (np.full(3, np.inf), 1),
        "triple": (np.zeros(3), 1, 1),
        "bare": np.zeros(3),
    }[odd]
    return examples


class Net(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.codes, self.last = nn.Embedding(4, 3), nn.Linear(3, num_classes)

    def forward(self, code, signal):
        noise = 0.1 * torch.randn_like(signal) if self.training else 0
        return self.last(signal + noise + self.codes(code % 4))
