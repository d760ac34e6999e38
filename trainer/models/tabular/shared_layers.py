"""The earlier model for tables: embedded columns, then an ensemble that shares its layers.

Runs that were stored with it keep it, and so do warm starts from them.
"""

import math
from collections import OrderedDict
from collections.abc import Hashable
from itertools import groupby, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from trainer.errors import refuse
from trainer.models.axes import Axes
from trainer.models.tabular.ensemble import mean_of
from trainer.models.tabular.inputs import table_of
from trainer.schema.model.tabular import TabularSpec
from trainer.signature import MEMBERS, Advice, Signature, TableInputs

_MANY_ROWS = 10_000
_MOST_EMBEDDED = 256
"""Numbers. More are fed without waves, which would make the first layer four times as large."""
_LONGEST_EPOCH = 500
"""Steps. A longer table is evaluated, and its rate decays, by this many and not by the epoch."""

_EMBEDDING = 4
"""What a number becomes: itself, and three mixtures of waves."""

_CLIP = 3.0
_LOWEST_FREQUENCY = 0.5
_FREQUENCY_RATIO = 1.5
_GATE_GAIN = 6.0


def build(spec: TabularSpec, signature: Signature, blueprint: dict[str, Any]) -> nn.Module:
    columns = Columns(
        table_of(signature),
        frequencies=blueprint["frequencies"],
        word_width=blueprint["width"],
        word_dropout=spec.word_dropout,
    )
    ensemble = Ensemble(
        columns.width,
        signature.outputs,
        signature.task,
        members=blueprint["members"],
        width=blueprint["width"],
        depth=blueprint["depth"],
        dropout=blueprint["dropout"],
    )
    return nn.Sequential(OrderedDict(columns=columns, ensemble=ensemble))


def column_axes(signature: Signature, blueprint: dict[str, Any], names: list[Hashable]) -> Axes:
    """Where each input lies in the weights, as `Columns` groups the inputs by their kind."""
    kinds = _kinds_of(table_of(signature))
    plain, numbers, words = (
        [name for name, kind in zip(names, kinds, strict=True) if kind == wanted]
        for wanted in ("plain", "number", "words")
    )
    embedding = range(_EMBEDDING if blueprint["frequencies"] else 1)
    joined: list[Hashable] = [
        *plain,
        *((name, at) for name in numbers for at in embedding),
        *range(blueprint["width"] if words else 0),
    ]
    return {
        ("columns.numbers.gates", 0): numbers,
        ("columns.numbers.mixtures", 0): numbers,
        ("columns.words.1.weight", 1): words,
        ("ensemble.scales", 1): joined,
        ("ensemble.layers.0.weight", 1): joined,
    }


def design(spec: TabularSpec, signature: Signature) -> dict[str, Any]:
    """Choose each `auto` size from the table's rows, its kinds of column and its task."""
    if spec.trees not in ("auto", 0):
        raise refuse("model.trees", "The network of model.init_from has none. Leave it out.")
    table, examples = table_of(signature), signature.examples
    words = _inputs_of("words", table)
    only_words = words == table.shape[0]
    regression = signature.task == "regression"
    # Finer detail takes more rows to tell from noise, and in a regression its jitter shows.
    frequencies = min(round(2 * math.log2(max(examples / 80, 4))), 10 if regression else 16)
    sizes = {
        "members": 4 if only_words else 8,
        "width": 192 if words else 128,
        "depth": 1 if only_words else 2,
        "frequencies": frequencies if _inputs_of("number", table) <= _MOST_EMBEDDED else 0,
        "dropout": 0.0 if regression and examples >= _MANY_ROWS else 0.15,
    }
    stated = spec.model_dump()
    return {name: size if stated[name] == "auto" else stated[name] for name, size in sizes.items()}


def advise(spec: TabularSpec, signature: Signature) -> Advice:
    """Choose the batch size, learning rate, schedule and patience from the table's size."""
    examples = signature.examples
    batch_size = 64 if examples < 2000 else 256 if examples < 200_000 else 1024
    steps_per_epoch = math.ceil(examples / batch_size)
    # In evaluations: more of them where few steps lie between, but words are soon learnt by heart.
    half_life = min(20, max(5, 250 // steps_per_epoch))
    if _inputs_of("words", table_of(signature)) and examples >= 2000:
        half_life = 5
    config: dict[str, Any] = {
        "batch_size": batch_size,
        "optimizer": {"lr": 6e-3 if examples >= _MANY_ROWS else 4e-3, "weight_decay": 0.1},
        "schedule": {
            "type": "exponential",
            "warmup": 20,
            "every": f"{half_life}epochs",
            "gamma": 0.5,
        },
    }
    if steps_per_epoch > _LONGEST_EPOCH:
        config["eval_every"] = _LONGEST_EPOCH
        config["schedule"]["every"] = half_life * _LONGEST_EPOCH
    return Advice(config, patience=half_life)


def _inputs_of(kind: str, table: TableInputs) -> int:
    return sum(block.width for block in table.blocks if block.kind == kind)


class Numbers(nn.Module):
    """Embeds each number as itself, clipped smoothly, and learnt mixtures of its sines.

    The mixtures start at zero and faster waves are fainter, so a column acts smoothly until the
    data insists on a step or a spike, such as a tree would branch at.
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
        shape = (columns, 2 * frequencies, _EMBEDDING - 1)
        self.mixtures = nn.Parameter(torch.zeros(shape)) if frequencies else None
        self.width = columns * (_EMBEDDING if frequencies else 1)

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


def _kinds_of(table: TableInputs) -> list[str]:
    """The kind of each input: `number`, `words` or `plain`."""
    return [
        block.kind if block.kind in ("number", "words") else "plain"
        for block in table.blocks
        for _ in range(block.width)
    ]


class Columns(nn.Module):
    """Embeds numbers and words, and passes categories and flags as they are."""

    def __init__(
        self, table: TableInputs, *, frequencies: int, word_width: int, word_dropout: float
    ) -> None:
        super().__init__()
        kinds = _kinds_of(table)
        self._spans = [(kind, len(list(run))) for kind, run in groupby(kinds)]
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
        for kind, width in self._spans:
            pieces.setdefault(kind, []).append(inputs[:, start : start + width])
            start += width
        parts = pieces.get("plain", [])
        if self.numbers is not None:
            parts.append(self.numbers(torch.cat(pieces["number"], dim=1)))
        if self.words is not None:
            parts.append(self.words(torch.cat(pieces["words"], dim=1)))
        return torch.cat(parts, dim=1)


class Ensemble(nn.Module):
    """Several networks that share their layers, each with its own input scales and head.

    In training it returns every member's outputs, each for its own loss. Otherwise it returns their
    mean.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        task: str,
        *,
        members: int,
        width: int,
        depth: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self._task = task
        # Random signs make the shared layers another function for each member.
        self.scales = nn.Parameter(torch.randint(2, (members, inputs)) * 2.0 - 1)
        widths = [inputs, *[width] * depth]
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))
        self.dropout = nn.Dropout(dropout)
        bound = 1 / math.sqrt(width)
        self.heads = nn.Parameter(torch.empty(members, width, outputs).uniform_(-bound, bound))
        self.biases = nn.Parameter(torch.zeros(members, outputs))

    def forward(self, inputs: Tensor) -> Tensor | dict[str, Tensor]:
        values = inputs[:, None] * self.scales
        for layer in self.layers:
            values = layer(values).relu()
            if self.training and self.dropout.p:
                # One mask for all members: drawing one for each would cost as much as the layer.
                values = values * self.dropout(torch.ones_like(values[:, :1]))
        outputs = torch.bmm(values.transpose(0, 1), self.heads).transpose(0, 1) + self.biases
        return {MEMBERS: outputs} if self.training else mean_of(self._task, outputs)
