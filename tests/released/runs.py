"""The runs that are stored with each release, and what is recorded of them."""

import hashlib
import os
from dataclasses import dataclass
from unittest import mock

import numpy as np

STEPS, MORE_STEPS = 6, 12
_MLP = "model=mlp model.hidden=[4] model.dropout=0.2"
_GPT = "model.layers=1 model.width=16 model.heads=2"


@dataclass(frozen=True)
class Run:
    command: str
    question: str
    """What `mode=predict` is asked."""

    @property
    def trust(self):
        return ["trust_code=true"] * ("_target_" in self.command)


RUNS = {
    "categories": Run(
        f"data.path=shops.csv data.label=kind data.test=0.1 {_MLP}", "input=shops.csv"
    ),
    "folds": Run(
        f"data.path=shops.csv data.label=code data.folds=3 data.fold=1 {_MLP} ema.decay=0.9",
        "input=shops.csv",
    ),
    "dates": Run(f"data.path=loads.csv data.label=load data.time=at {_MLP}", "input=loads.csv"),
    "words": Run(
        f"data.path=notes.csv data.label=tags task=multilabel data.group=patient {_MLP}",
        "input=notes.csv",
    ),
    "parquet": Run(f"data.path=stays.parquet data.label=long {_MLP}", "input=stays.parquet"),
    "json": Run(f"data.path=users.jsonl data.label=grade {_MLP}", "input=users.jsonl"),
    "tabular": Run(
        "data.path=shops.csv data.label=kind model.width=8 model.members=2 "
        "task.metrics=[accuracy,f1] objective.metric=valid/f1 eval_every=2",
        "input=shops.csv",
    ),
    "pictures": Run(
        "data.path=pictures data.flip=true data.crop=1 model.channels=[4]", "input=pictures"
    ),
    "scans": Run("data.path=scans model.channels=[4]", "input=scans"),
    "arrays": Run(f"data.path=arrays.npz {_MLP}", "input=arrays.npz"),
    "characters": Run(
        f"data.path=story.txt data.context=16 {_GPT}",
        "prompt=the generate.temperature=0 generate.tokens=8",
    ),
    "tokens": Run(
        "data=text data.path=reviews.csv data.label=mood model.width=8", "input=reviews.csv"
    ),
    "lora": Run(
        "data=text data.path=reviews.csv data.label=mood model.name=./bert model.lora.rank=2",
        "input=reviews.csv",
    ),
    "own_classes": Run(
        "data._target_=parts.Waves data.size=40 model._target_=parts.Net model.hidden=4 "
        "optimizer._target_=torch.optim.NAdam",
        "input=waves.npy",
    ),
    "encrypted": Run(
        f"data.path=shops.csv data.label=kind {_MLP} checkpoint.key_file=key", "input=shops.csv"
    ),
    # The time limit ends it after its first sink, in the middle of an epoch.
    "stopped": Run(
        f"data.path=shops.csv data.label=kind {_MLP} schedule=cosine steps={MORE_STEPS} "
        "time_limit=0.001s",
        "input=shops.csv",
    ),
}


def examples_of(name, home):
    """A run's digests, the rows of its splits and its first batches, as a resume finds them."""
    from trainer.config.request import load_request
    from trainer.engine.order import batch_of
    from trainer.launch.preparation import prepare_run

    words = [f"run_dir=runs/{name}", "device=cpu", *RUNS[name].trust]
    with mock.patch.dict(os.environ):
        plan = prepare_run(load_request(words, home)).plan
    dataset, train = plan.dataset, plan.dataset.train
    splits = {"train": train, "valid": dataset.valid, "test": dataset.test}
    batches = [batch_of(plan.spec.seed, plan.timeline, step) for step in range(1, 5)]
    return {
        "digests": dataset.preprocessing.digests,
        "rows": {name: split.origins.tolist() for name, split in splits.items() if split},
        "batches": [
            {
                "rows": train.origins[batch].tolist(),
                "inputs": _digest(train.arrays["inputs"][batch]),
                "targets": _digest(train.arrays["target"][batch]),
            }
            for batch in batches
        ],
    }


def _digest(array):
    return hashlib.sha256(np.ascontiguousarray(array)).hexdigest()[:16]
