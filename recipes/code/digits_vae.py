"""A variational autoencoder (Kingma and Welling, 2013), for `task=from_model`."""

import torch
from torch import nn
from torch.nn import functional

FULL_INK = 16


class Vae(nn.Module):
    def __init__(self, in_features: int, hidden: int, latent: int):
        """`in_features` comes from the data, and the other sizes from the recipe."""
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Linear(in_features, hidden), nn.GELU(), nn.Linear(hidden, 2 * latent)
        )
        self.decoder = nn.Sequential(
            nn.Linear(latent, hidden), nn.GELU(), nn.Linear(hidden, in_features)
        )

    def forward(self, pixels):
        ink = pixels / FULL_INK
        mean, log_variance = self.encoder(ink).chunk(2, dim=1)
        # torch's generator is seeded for each step, so a resumed run draws the same noise.
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        logits = self.decoder(code)
        reconstruction = functional.binary_cross_entropy_with_logits(logits, ink, reduction="none")
        kl = (mean.square() + log_variance.exp() - log_variance - 1) / 2
        return {
            # Entries with a number for each example are logged, as train/kl and valid/kl.
            "loss": reconstruction.sum(dim=1) + kl.sum(dim=1),
            "reconstruction": reconstruction.sum(dim=1),
            "kl": kl.sum(dim=1),
            # Larger ones are only for mode=predict.
            "code": mean,
            "redrawn": logits.sigmoid() * FULL_INK,
        }
