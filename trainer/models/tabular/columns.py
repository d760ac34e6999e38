"""Each kind of column, made into what dense layers learn well from."""

import math
from itertools import groupby

import torch
from torch import Tensor, nn

from trainer.signature import TableInputs

EMBEDDING = 4
"""What a number becomes: itself, and three mixtures of waves."""

_CLIP = 3.0
_LOWEST_FREQUENCY = 0.5
_FREQUENCY_RATIO = 1.5
_GATE_GAIN = 6.0


class Numbers(nn.Module):
    """A number is clipped smoothly, and joined by learnt mixtures of its sines and cosines.

    The mixtures start at zero and faster waves are fainter, so a column acts smoothly until the
    data insists on a step or a spike, such as a tree would split at.
    """

    frequencies: Tensor
    phases: Tensor

    def __init__(self, columns: int, frequencies: int) -> None:
        super().__init__()
        rates = [_LOWEST_FREQUENCY * _FREQUENCY_RATIO**at for at in range(frequencies)]
        phases = [0.0] * frequencies + [math.pi / 2] * frequencies
        self.register_buffer("frequencies", torch.tensor(rates * 2), persistent=False)
        self.register_buffer("phases", torch.tensor(phases), persistent=False)
        self.gates = nn.Parameter(torch.zeros(columns, 1))
        shape = (columns, 2 * frequencies, EMBEDDING - 1)
        self.mixtures = nn.Parameter(torch.zeros(shape)) if frequencies else None
        self.width = columns * (EMBEDDING if frequencies else 1)

    def forward(self, values: Tensor) -> Tensor:
        values = values.clamp(-1e6, 1e6)[..., None]  # so that no square overflows
        embedded = clipped = values * torch.rsqrt(1 + (values / _CLIP).square())
        if self.mixtures is not None:
            waves = torch.sin(clipped * self.frequencies + self.phases)
            waves = waves * self.frequencies.clamp(min=1) ** -0.25
            mixed = torch.bmm(waves.transpose(0, 1), self.mixtures).transpose(0, 1)
            embedded = torch.cat([clipped, mixed], dim=2)
        # With the gain a gate learns faster than the layers, and shuts out a column of noise first.
        return (embedded * (1 + _GATE_GAIN * self.gates)).flatten(1)


def kinds_of(table: TableInputs) -> list[str]:
    """For each input: `number`, `words` or `plain`."""
    return [
        block.kind if block.kind in ("number", "words") else "plain"
        for block in table.blocks
        for _ in range(block.width)
    ]


class Columns(nn.Module):
    """Numbers and words are embedded; categories and flags pass as they are."""

    def __init__(
        self, table: TableInputs, *, frequencies: int, word_width: int, word_dropout: float
    ) -> None:
        super().__init__()
        kinds = kinds_of(table)
        self._stretches = [(kind, len(list(run))) for kind, run in groupby(kinds)]
        self.width = kinds.count("plain")
        self.numbers: Numbers | None = None
        self.words: nn.Module | None = None
        if count := kinds.count("number"):
            self.numbers = Numbers(count, frequencies)
            self.width += self.numbers.width
        if count := kinds.count("words"):
            self.words = nn.Sequential(nn.Dropout(word_dropout), nn.Linear(count, word_width))
            self.width += word_width

    def forward(self, inputs: Tensor) -> Tensor:
        pieces: dict[str, list[Tensor]] = {}
        start = 0
        for kind, width in self._stretches:
            pieces.setdefault(kind, []).append(inputs[:, start : start + width])
            start += width
        parts = pieces.get("plain", [])
        if self.numbers is not None:
            parts.append(self.numbers(torch.cat(pieces["number"], dim=1)))
        if self.words is not None:
            parts.append(self.words(torch.cat(pieces["words"], dim=1)))
        return torch.cat(parts, dim=1)
