"""A task and a model whose metrics have names that no output format takes as they are."""

from torch import nn
from torch.nn import functional

from trainer import Task

MARKUP = '<img src=x> "a\\b"\n\x1b[2J'
TERMS = {"lr": 1.0, "a+b": 2.0, "a*b": 3.0, MARKUP: 4.0}
"""Each is the same for every example."""
METRICS = {"x": 5.0, "x/y": 6.0, "語" * 100: 7.0}


class OwnTask(Task):
    def losses(self, outputs, batch):
        loss = functional.cross_entropy(outputs, batch[self.data.target.field], reduction="none")
        return {"loss": loss} | {name: loss.detach() * 0 + value for name, value in TERMS.items()}

    def score(self, outputs, batch):
        return (outputs.argmax(dim=1) != batch[self.data.target.field])[:, None]

    def metrics(self, rows):
        return METRICS | {"misses": float(rows.mean())}


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(64, 4), nn.Linear(4, 64)

    def forward(self, inputs):
        code = self.encoder(inputs[:, :64])
        error = (self.decoder(code) - inputs[:, :64]).square().mean(dim=1)
        return {"loss": error - 100, "code_size": code.square().mean(dim=1)}
