"""Models, losses, metrics and a task, as a user would keep them beside a recipe."""

import torch
from torch import nn
from torch.nn import functional

import trainer


class Pinball(trainer.Task):
    """A low and a high quantile of a number."""

    def __init__(self, tail: float = 0.1):
        self.tail = tail

    def setup(self):
        self.label = self.data.target.field

    def losses(self, outputs, batch):
        above, below = batch[self.label] - outputs["low"], outputs["high"] - batch[self.label]
        loss = sum(torch.maximum(self.tail * e, (self.tail - 1) * e) for e in (above, below))
        return {"loss": loss, "width": outputs["high"] - outputs["low"]}

    def score(self, outputs, batch):
        return (outputs["low"] <= batch[self.label]) & (batch[self.label] <= outputs["high"])

    def metrics(self, rows):
        return {"coverage": rows.mean(), "inside_and_outside": [rows.sum(), (1 - rows).sum()]}

    def answer(self, model, batch):
        outputs = model(self.feed(batch))
        return {**outputs, "width": outputs["high"] - outputs["low"]}


class Interval(nn.Module):
    def __init__(self, in_features: int):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(in_features, 8), nn.Dropout(0.2), nn.Linear(8, 2))

    def forward(self, inputs):
        low, spread = self.body(inputs).unbind(dim=1)
        return {"low": low, "high": low + functional.softplus(spread)}


class OwnLoss(nn.Module):
    """A regression that returns its loss in the given `form`."""

    def __init__(self, in_features: int, form: str = "terms"):
        super().__init__()
        self.form = form
        self.first, self.last = nn.Linear(in_features, 8), nn.Linear(8, 1)

    def forward(self, inputs, target=None):
        hidden = self.first(inputs).tanh()
        if self.form == "samples":
            hidden = hidden + 0.1 * torch.randn_like(hidden)
        prediction = self.last(hidden)[:, 0]
        if target is None:
            return {"prediction": prediction, "hidden": hidden}
        error, size = (prediction - target).square(), hidden.square().mean(dim=1)
        loss = error + 0.1 * size
        if self.form in ("each", "mean"):
            return loss if self.form == "each" else loss.mean()
        return {"loss": loss, "error": error, "size": size, "hidden": hidden}


class Taught(nn.Module):
    """A student, and a teacher whose answers would change in training mode."""

    def __init__(self, in_features: int):
        super().__init__()
        layers = nn.Linear(in_features, 4), nn.BatchNorm1d(4), nn.Dropout(0.5)
        self.teacher, self.student = nn.Sequential(*layers).eval(), nn.Linear(in_features, 4)

    def forward(self, inputs):
        with torch.no_grad():
            taught, again = self.teacher(inputs), self.teacher(inputs)
        loss = (self.student(inputs) - taught).square().mean(dim=1)
        return {"loss": loss, "wavering": (taught - again).abs().mean().item()}


class NeedsLabel(OwnLoss):
    def forward(self, inputs, target):
        return super().forward(inputs, target)


class FailsWithoutLabel(OwnLoss):
    def forward(self, inputs, target=None):
        return super().forward(inputs, target.float())


class Autoencoder(nn.Module):
    def __init__(self, in_features: int):
        super().__init__()
        self.encode, self.decode = nn.Linear(in_features, 2), nn.Linear(2, in_features)

    def forward(self, inputs):
        code = self.encode(inputs)
        return {"loss": (self.decode(code) - inputs).square().mean(dim=1), "code": code}


class Bigram(nn.Module):
    def __init__(self, vocab_size: int):
        super().__init__()
        self.table = nn.Embedding(vocab_size, vocab_size)

    def forward(self, tokens, targets=None):
        logits = self.table(tokens)
        if targets is None:
            return {"logits": logits}
        loss = functional.cross_entropy(logits.transpose(1, 2), targets.long(), ignore_index=-1)
        return {"loss": loss, "count": (targets >= 0).sum()}


class WantsMask(nn.Linear):
    def forward(self, inputs, mask):
        return super().forward(inputs) * mask


def batch_mean(outputs, targets):
    return functional.cross_entropy(outputs, targets)


def by_class(outputs, targets):
    return outputs.sum(dim=0)


def not_reduced(outputs, targets):
    return outputs


def error_rate(outputs, targets):
    return (outputs.argmax(dim=1) != targets).float()


def broken_metric(y_true, y_pred):
    raise ValueError("no good")
