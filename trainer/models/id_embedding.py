"""An embedding layer that checks its ids."""

import torch
from torch import Tensor, nn

from trainer.errors import InputError, refuse
from trainer.runtime.device import is_readable


class IdEmbedding(nn.Embedding):
    """Looks up ids of any numeric type. A bad one is refused, or in a traced graph gives NaN."""

    def forward(self, input: Tensor) -> Tensor:
        known = are_ids(input, self.num_embeddings)
        if is_readable(input) and not known.all():
            raise bad_id("An example", input[~known][0].item(), self.num_embeddings)
        vectors = super().forward(torch.where(known, input, 0).long())
        return torch.where(known[..., None], vectors, torch.nan)


def are_ids(values: Tensor, vocabulary: int) -> Tensor:
    """Which values are whole numbers from 0 and below `vocabulary`."""
    rows = values.long()
    return (rows.to(values.dtype) == values) & (rows >= 0) & (rows < vocabulary)


def bad_id(holder: str, value: float, vocabulary: int) -> InputError:
    return refuse(
        "model.layers.0.vocabulary",
        f"{holder} has the value {value:.10g}, and the embedding's ids are the whole numbers from "
        f"0 to {vocabulary - 1:,}.",
    )
