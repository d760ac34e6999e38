"""Third-party classes, as a user would keep them beside a recipe."""

from pathlib import Path

import torch
from torch import nn

from trainer.callbacks.observer import Observer
from trainer.engine.callback import Callback, Stop

Path("imported").touch()


class Net(nn.Module):
    def __init__(self, in_features: int, num_classes: int, hidden: int = 8, noisy: bool = False):
        super().__init__()
        self.noisy = noisy
        self.first = nn.Linear(in_features, hidden)
        self.last = nn.Linear(hidden, num_classes)

    def forward(self, inputs):
        hidden = self.first(inputs).relu()
        if self.noisy and self.training:
            hidden = hidden + 0.1 * torch.randn_like(hidden)
        return self.last(hidden)


class Blobs(torch.utils.data.Dataset):
    def __init__(self, size: int):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.randn(2, 3) + 3 * (index % 2), index % 2


class StopAtThird(Callback):
    def after_eval(self, state, metrics):
        state["seen"] = state.get("seen", 0) + 1
        return Stop("three are enough") if state["seen"] == 3 else None


class Tally(Observer):
    def __init__(self, path: str):
        self.path = path

    def on_row(self, row):
        with Path(self.path).open("a") as file:
            print(row["step"], file=file)
