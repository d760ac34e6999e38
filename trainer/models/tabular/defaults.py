"""Sizes and training settings, from a table's rows, its kinds of column and its task."""

import math
from typing import Any

from trainer.errors import refuse
from trainer.schema.model.tabular import TabularSpec
from trainer.signature import Advice, ArrayInputs, Block, Signature, TableInputs

_MANY_ROWS = 10_000
_MOST_EMBEDDED = 256
"""Numbers. More are fed without waves, which would make the first layer four times as large."""
_LONGEST_EPOCH = 500
"""Steps. A longer table is evaluated, and its rate decays, by this many and not by the epoch."""


def table_of(signature: Signature) -> TableInputs:
    match signature.inputs:
        case TableInputs() as table:
            return table
        case ArrayInputs(shape=(width,), dtype="float32"):
            return TableInputs((Block("number", width),))
    raise refuse(
        "model.type",
        "tabular needs a table, or arrays with one row of floats for each example. "
        "Leave model.type out to get the model that suits this data.",
    )


def design(spec: TabularSpec, signature: Signature) -> dict[str, Any]:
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
