"""A dataset of mappings, a model with two inputs and two outputs, and a task that joins them."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import trainer


class CutDigits(torch.utils.data.Dataset):
    def __init__(self, table: str):
        self.rows = np.loadtxt(table, np.float32, delimiter=",", skiprows=1)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        ink, digit = self.rows[index, :64].reshape(8, 8) / 16, int(self.rows[index, 64])
        return {"top": ink[:3], "middle": ink[3:5], "bottom": ink[5:], "digit": digit}


class TwoHeads(nn.Module):
    def __init__(self, num_classes: int, hidden: int):
        super().__init__()
        self.top, self.bottom = nn.Linear(24, hidden), nn.Linear(24, hidden)
        self.body = nn.Sequential(
            nn.GELU(), nn.Dropout(0.2), nn.Linear(2 * hidden, hidden), nn.GELU()
        )
        self.names, self.draws = nn.Linear(hidden, num_classes), nn.Linear(hidden, 16)

    def forward(self, top, bottom):
        """It gets the fields that it names, and so never sees `middle`."""
        both = self.body(torch.cat([self.top(top.flatten(1)), self.bottom(bottom.flatten(1))], 1))
        return {"logits": self.names(both), "middle": self.draws(both).sigmoid().view(-1, 2, 8)}


class NameAndDraw(trainer.Task):
    def __init__(self, drawing_weight: float):
        self.drawing_weight = drawing_weight

    def losses(self, outputs, batch):
        """A number for each example. Entries besides `loss` are logged under their names."""
        naming = functional.cross_entropy(outputs["logits"], batch["digit"], reduction="none")
        drawing = (outputs["middle"] - batch["middle"]).square().mean(dim=(1, 2))
        loss = naming + self.drawing_weight * drawing
        return {"loss": loss, "naming_loss": naming, "drawing_loss": drawing}

    def score(self, outputs, batch):
        return (outputs["logits"].argmax(dim=1) == batch["digit"])[:, None].float()

    def metrics(self, rows):
        return {"accuracy": rows.mean().item()}

    def answer(self, model, batch):
        outputs = model(top=batch["top"], bottom=batch["bottom"])
        names = [self.data.target.classes[at] for at in outputs["logits"].argmax(dim=1)]
        return {"digit": names, "middle": outputs["middle"]}
