"""Embeds a table's columns, for all the networks of a model at once."""

import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from trainer.models.axes import Axes
from trainer.models.embeddings import Embeddings
from trainer.models.tabular.inputs import places_of
from trainer.signature import TableInputs

MIXTURES = 3
"""Of waves, for each number."""
ID_WIDTH = 8

_CLIP = 3.0
_LOWEST_FREQUENCY = 0.5
_FREQUENCY_RATIO = 1.5
_GATE_GAIN = 4.0
_WAVE_GAINS = (0.33, 0.02)
"""Of the first member and of the last, where a blend can choose between them."""
_EVEN_WAVE_GAIN = 0.2
_ID_GAIN = 0.6
_ID_DROPOUT = 0.1


class Columns(nn.Module):
    """Turns a batch into the first layer's inputs, `[folds, members, examples, width]`."""

    gated_places: Tensor
    word_places: Tensor

    def __init__(
        self, table: TableInputs, folds: int, blueprint: dict[str, Any], word_dropout: float
    ) -> None:
        super().__init__()
        plain, numbers, words = (places_of(kind, table) for kind in ("plain", "number", "words"))
        ids, gated = len(places_of("embedding", table)), plain + numbers
        self._folds, self._members, self._plain = folds, blueprint["members"], len(plain)
        self.register_buffer("gated_places", torch.tensor(gated).long(), persistent=False)
        self.register_buffer("word_places", torch.tensor(words).long(), persistent=False)
        self.relevance = None
        """How much each fold's trees found in each input, as a factor."""
        if gated:
            self.relevance = nn.Parameter(torch.ones(folds, len(gated)), requires_grad=False)
        self.plain = Gated(folds, self._members, len(plain)) if plain else None
        self.numbers = Numbers(folds, len(numbers), blueprint) if numbers else None
        word_width = blueprint["word_width"]
        self.words = Words(folds, len(words), word_width, word_dropout) if words else None
        self.ids = Embeddings(table, folds * ID_WIDTH, _ID_DROPOUT) if ids else None
        self.active = len(gated) + word_width + ids * ID_WIDTH
        """The inputs that are not zero at first."""
        self.width = self.active + (len(numbers) * MIXTURES if blueprint["frequencies"] else 0)

    def forward(self, inputs: Tensor, folds: slice) -> Tensor:
        parts = []
        if self.relevance is not None:
            values = inputs.index_select(1, self.gated_places)
            values = values.clamp(-1e6, 1e6)  # so that no square overflows
            values = values * torch.rsqrt(1 + (values / _CLIP).square())
            relevance, cut = self.relevance[folds, None], self._plain
            if self.plain is not None:
                parts.append(self.plain(values[:, :cut], relevance[..., :cut], folds))
            if self.numbers is not None:
                parts += self.numbers(values[:, cut:], relevance[..., cut:], folds)
        shared = []
        if self.words is not None:
            shared.append(self.words(inputs.index_select(1, self.word_places), folds))
        if self.ids is not None:
            vectors = self.ids(inputs).unflatten(2, (self._folds, ID_WIDTH))[:, :, folds]
            shared.append(_ID_GAIN * vectors.permute(2, 0, 1, 3).flatten(2))
        parts += [each[:, None].expand(-1, self._members, -1, -1) for each in shared]
        return torch.cat(parts, dim=3)


def _scales(gates: Tensor, relevance: Tensor) -> Tensor:
    # With the gain a gate learns faster than the layers, and shuts out a column of noise first.
    return relevance * (1 + _GATE_GAIN * gates)


class Gated(nn.Module):
    """Gives each input a learnt scale."""

    def __init__(self, folds: int, members: int, count: int) -> None:
        super().__init__()
        self.gates = nn.Parameter(torch.zeros(folds, members, count))

    def forward(self, values: Tensor, relevance: Tensor, folds: slice) -> Tensor:
        return values * _scales(self.gates[folds], relevance)[:, :, None]


def periodic_gains(members: int, in_blend: bool) -> list[float]:
    """The factor on each member's periodic embeddings of numbers."""
    if not in_blend:
        return [_EVEN_WAVE_GAIN] * members
    first, last = _WAVE_GAINS
    return [first * (last / first) ** (at / (members - 1 or 1)) for at in range(members)]


class Numbers(nn.Module):
    """Embeds each number as itself and as learnt mixtures of its sines, all with one learnt scale.

    The mixtures start at zero and faster waves are fainter, so a column acts smoothly until the
    data insists on a step or a spike. Waves help as many tables as they harm, so in a blend they
    are fainter for each further member.
    """

    frequencies: Tensor
    phases: Tensor
    amplitudes: Tensor

    def __init__(self, folds: int, count: int, blueprint: dict[str, Any]) -> None:
        super().__init__()
        members, frequencies = blueprint["members"], blueprint["frequencies"]
        rates = [_LOWEST_FREQUENCY * _FREQUENCY_RATIO**at for at in range(frequencies)] * 2
        phases = [0.0] * frequencies + [math.pi / 2] * frequencies
        gains = periodic_gains(members, blueprint["blend"])
        amplitudes = [[gain * max(rate, 1) ** -0.25 for rate in rates] for gain in gains]
        self.register_buffer("frequencies", torch.tensor(rates), persistent=False)
        self.register_buffer("phases", torch.tensor(phases), persistent=False)
        self.register_buffer("amplitudes", torch.tensor(amplitudes), persistent=False)
        self.gates = nn.Parameter(torch.zeros(folds, members, count))
        shape = (folds, members, count, MIXTURES, len(rates))
        self.mixtures = nn.Parameter(torch.zeros(shape)) if frequencies else None

    def forward(self, values: Tensor, relevance: Tensor, folds: slice) -> list[Tensor]:
        scales = _scales(self.gates[folds], relevance)
        parts = [values * scales[:, :, None]]
        if self.mixtures is not None:
            waves = torch.sin(torch.addcmul(self.phases, values.T[..., None], self.frequencies))
            factors = scales[..., None] * self.amplitudes[:, None]
            mixtures = (self.mixtures[folds] * factors[:, :, :, None]).permute(2, 0, 1, 3, 4)
            mixed = torch.bmm(mixtures.flatten(1, 3), waves.transpose(1, 2))
            mixed = mixed.unflatten(1, mixtures.shape[1:4])
            parts.append(mixed.permute(1, 2, 0, 3, 4).flatten(2, 3).transpose(2, 3))
        return parts


class Words(nn.Module):
    """One dense layer over a free text's terms, which the members of a fold share."""

    def __init__(self, folds: int, count: int, width: int, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        bound = 1 / math.sqrt(count)
        self.weight = nn.Parameter(torch.empty(folds, width, count).uniform_(-bound, bound))

    def forward(self, terms: Tensor, folds: slice) -> Tensor:
        weight = self.weight[folds]
        joined = nn.functional.linear(self.dropout(terms), weight.flatten(0, 1))
        return torch.unflatten(joined, 1, weight.shape[:2]).transpose(0, 1)


def axes_of_columns(
    table: TableInputs, blueprint: dict[str, Any], names: list[Hashable]
) -> tuple[Axes, list[Hashable]]:
    """Where each input lies in the tensors of `Columns`, and a name for each of its outputs."""
    plain, numbers, words, ids = (
        [names[at] for at in places_of(kind, table)]
        for kind in ("plain", "number", "words", "embedding")
    )
    axes: Axes = {
        ("relevance", 1): plain + numbers,
        ("plain.gates", 2): plain,
        ("numbers.gates", 2): numbers,
        ("numbers.mixtures", 2): numbers,
        ("words.weight", 2): words,
    }
    outputs: list[Hashable] = [
        *plain,
        *numbers,
        *((name, at) for name in numbers for at in range(MIXTURES) if blueprint["frequencies"]),
        *range(blueprint["word_width"] if words else 0),
        *((name, at) for name in ids for at in range(ID_WIDTH)),
    ]
    return axes, outputs
