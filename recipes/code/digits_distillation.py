"""Knowledge distillation (Hinton, Vinyals and Dean, 2015), for `task=from_model`."""

from itertools import pairwise

from torch import nn
from torch.nn import functional


def mlp(in_features: int, num_classes: int, hidden: list[int], dropout: float = 0.0):
    layers = []
    for before, after in pairwise([in_features, *hidden]):
        layers += [nn.Linear(before, after), nn.GELU(), nn.Dropout(dropout)]
    return nn.Sequential(*layers, nn.Linear(hidden[-1], num_classes))


class Distillation(nn.Module):
    def __init__(
        self, in_features, num_classes, teacher, student, temperature: float, soft_share: float
    ):
        super().__init__()
        self.teacher = teacher(in_features, num_classes)
        self.student = student(in_features, num_classes)
        self.temperature, self.soft_share = temperature, soft_share

    def train(self, mode=True):
        super().train(mode)
        self.teacher.eval()  # it teaches without dropout
        return self

    def forward(self, pixels, label=None):
        logits = self.student(pixels)
        if label is None:  # in mode=predict, and in an exported graph
            return {"probabilities": logits.softmax(dim=1)}
        guessed = (logits / self.temperature).log_softmax(dim=1)
        taught = (self.teacher(pixels) / self.temperature).log_softmax(dim=1)
        soft = functional.kl_div(guessed, taught, log_target=True, reduction="none").sum(dim=1)
        hard = functional.cross_entropy(logits, label, reduction="none")
        return {
            "loss": self.soft_share * self.temperature**2 * soft + (1 - self.soft_share) * hard,
            "soft_loss": soft,
            "hard_loss": hard,
            "accuracy": (logits.argmax(dim=1) == label).float(),
        }
