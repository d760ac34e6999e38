"""Chooses the model's sizes and training settings from the table's shape."""

import math
from typing import Any

from trainer.models.embeddings import id_columns
from trainer.models.tabular.columns import ID_WIDTH, MIXTURES
from trainer.models.tabular.inputs import MOST_EMBEDDED, places_of, table_of
from trainer.models.tabular.labelled import TASKS
from trainer.schema.model.tabular import TabularSpec
from trainer.signature import Advice, Signature

_FOLDS = 5
_BAGGED_ROWS = range(40, 160_000)
"""Of the training split that one model would have. Beyond, a validation set costs little."""
_MANY_ROWS = 10_000
"""From here on a network fits too little and not too much, so one wide one beats two narrow."""
_WORD_WIDTH = 16
_PICTURES_IN_A_BATCH = 64
_TREES = 300
_MOST_TREE_OUTPUTS, _MOST_TREE_FOLDS = 32, 20
_MOST_REMEMBERED = 2**16 - 1
_MOST_AVERAGED_IDS = 100_000

_BATCH_SIZES = ((600, 64), (2000, 128), (20_000, 256), (200_000, 512), (math.inf, 1024))
"""For a table of fewer rows than the first, the second."""
_WORK, _WORK_IF_LONG, _WORK_PER_ROW = 3.6e11, 4.5e11, 8e6
"""What training may cost, in operations. A core does about 4e10 a second."""
_STEP_WORK = 1.3e8
"""What starting the operators of a step is worth."""
_MOST_WORK_OF_ONE_THREAD = 4e9
_FEWEST_STEPS, _FEWEST_EPOCHS = 250, 6
_MOST_STEPS_IF_SMALL = 800
_HALVINGS = 4
_PATIENCE = 0.35
"""As a share of the most epochs."""
_FEWEST_BETWEEN, _MOST_BETWEEN, _ROWS_PER_STEP_BETWEEN = 15, 500, 125
"""Steps between evaluations."""


def default_folds(spec: TabularSpec, signature: Signature) -> int:
    """Train a bag unless the table is tiny, or so large or wide that the time is better spent."""
    if spec.trees not in ("auto", 0):
        return _FOLDS
    if _is_wordy(signature) or _has_pictures(signature):
        return 0
    return _FOLDS if signature.examples in _BAGGED_ROWS else 0


def design(spec: TabularSpec, signature: Signature) -> dict[str, Any]:
    """Choose each `auto` size from the table's rows, its kinds of column and its task."""
    table, is_bag = table_of(signature), bool(signature.folds)
    words = len(places_of("words", table))
    only_words, wordy = words == table.shape[0], _is_wordy(signature)
    blend = is_bag and signature.usual_loss and signature.task in TASKS
    is_long = signature.examples >= _MANY_ROWS
    few = signature.outputs <= _MOST_TREE_OUTPUTS and signature.folds <= _MOST_TREE_FOLDS
    sizes = {
        "members": (1 if is_long else 2) if is_bag else 4,
        "width": 192 if wordy else 64 if is_bag and not is_long else 96,
        "depth": 1 if only_words else 2 if wordy else 3,
        "frequencies": 16 if len(places_of("number", table)) <= MOST_EMBEDDED else 0,
        "dropout": 0.15 if wordy else 0.0 if signature.task == "regression" else 0.1,
        "trees": _TREES if few else 0,
    }
    stated = spec.model_dump()
    sizes = {name: size if stated[name] == "auto" else stated[name] for name, size in sizes.items()}
    return sizes | {
        "trees": sizes["trees"] if blend and not only_words else 0,
        "word_width": (sizes["width"] if wordy else _WORD_WIDTH) if words else 0,
        "blend": blend,
        "repeats": signature.examples <= _MOST_REMEMBERED and not words,
    }


def advise(spec: TabularSpec, signature: Signature) -> Advice:
    """Choose the optimizer and batch size, and as many epochs as a fixed amount of work allows."""
    examples, wordy = signature.examples, _is_wordy(signature)
    batch_size = next(size for rows, size in _BATCH_SIZES if examples < rows)
    if pictures := _has_pictures(signature):
        batch_size = min(batch_size, _PICTURES_IN_A_BATCH)
    per_epoch = math.ceil(examples / batch_size)
    work = _step_work(design(spec, signature), signature, batch_size)
    steps = min(_WORK / work, _MOST_STEPS_IF_SMALL)
    decay = 0.3 if signature.task == "regression" else 0.5
    if examples >= _MANY_ROWS:
        steps, decay = max(_WORK_IF_LONG, _WORK_PER_ROW * examples) / work, decay / 2
    epochs = max(round(max(steps, _FEWEST_STEPS) / per_epoch), _FEWEST_EPOCHS)
    config: dict[str, Any] = {
        "batch_size": batch_size,
        "optimizer": {"lr": 6e-3, "weight_decay": 0.1 if wordy else 0.3, "betas": [0.9, 0.99]},
        "schedule": {
            "type": "exponential",
            "warmup": 20,
            "every": f"{math.ceil(epochs / _HALVINGS)}epochs",
            "gamma": 0.5,
        },
    }
    if sum(id_columns(signature.inputs).values()) <= _MOST_AVERAGED_IDS:
        config["ema"] = {"decay": 0.97}
    if work < _MOST_WORK_OF_ONE_THREAD and not pictures and examples < _BAGGED_ROWS.stop:
        config["threads"] = 1  # more would spend most of their time waiting for each other
    between = min(max(_FEWEST_BETWEEN, examples // _ROWS_PER_STEP_BETWEEN), _MOST_BETWEEN)
    whole = round(between / per_epoch)
    every, between = (f"{whole}epochs", whole * per_epoch) if whole else (between, between)
    return Advice(
        config,
        patience=max(3, math.ceil(_PATIENCE * epochs * per_epoch / between)),
        most_epochs=epochs,
        open_ended={"eval_every": every},
        muon={
            "lr": 1.5e-2,
            "weight_decay": decay,
            "momentum": 0.9,
            "ns_steps": 3,
            "groups": [] if spec.freeze else [{"match": "columns.*", "rule": "adamw"}],
        },
        prefers_muon=not (wordy or spec.freeze),
    )


def _has_pictures(signature: Signature) -> bool:
    return any(block.kind == "image" for block in table_of(signature).blocks)


def _is_wordy(signature: Signature) -> bool:
    """Whether a free text is all that there is, or has to tell many classes apart."""
    table = table_of(signature)
    words = len(places_of("words", table))
    return words == table.shape[0] or (words > 0 and signature.outputs > _WORD_WIDTH)


def _step_work(blueprint: dict[str, Any], signature: Signature, batch_size: int) -> float:
    """Roughly what a step costs, with each pass over memory counted as some multiplications."""
    table, folds, width = table_of(signature), signature.folds or 1, blueprint["width"]
    plain, numbers, words, ids = (
        len(places_of(kind, table)) for kind in ("plain", "number", "words", "embedding")
    )
    mixtures = numbers * MIXTURES if blueprint["frequencies"] else 0
    inputs = plain + numbers + mixtures + blueprint["word_width"] + ids * ID_WIDTH
    hidden = (inputs + (blueprint["depth"] - 1) * width) * width
    others = width * signature.outputs + mixtures * 2 * blueprint["frequencies"]
    values = inputs + blueprint["depth"] * width + 4 * signature.outputs
    network = (6 * batch_size + 400) * (hidden + others) + 12 * width * hidden
    network += 100 * batch_size * values
    of_words = (4 * batch_size + 400) * words * blueprint["word_width"]
    return float(_STEP_WORK + folds * (blueprint["members"] * network + of_words))
