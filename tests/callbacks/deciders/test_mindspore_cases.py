"""MindSpore's recorded decisions, against the real loop. Only the metric's values are scripted."""

import copy
import json

import pytest
import torch

from tests.support import shared
from trainer.builder.assembly import ReplicatedAssembly
from trainer.builder.plan import build_plan
from trainer.config.request import load_request
from trainer.distributed.group import Group
from trainer.process.heartbeat import Heartbeat

NAMES = {"eval_loss": "loss", "val_loss": "loss", "perplexity": "loss"}
DIRECTIONS = {"min": "minimize", "max": "maximize"}

# What the reference's README says should happen instead: (stopped epoch, epoch of the weights).
WITHOUT_QUIRK = {
    "default patience": (4, 4),
    "baseline beaten, minimising": (6, 6),
    "baseline never beaten, maximising": (2, 2),
    "accuracy of zero": (3, 3),
    "auto with an unlisted loss name": (5, 5),
}
RATES_WITHOUT_QUIRK = {
    "accuracy of zero": [0.1, 0.1, 0.01, 0.01, 0.01],
    "auto with an unlisted loss name": [0.1] * 4 + [0.01] * 4 + [0.001] * 2,
}


@pytest.fixture(scope="module")
def cases():
    return json.loads(shared("mindspore/callbacks.json").read_text())


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    table = tmp_path_factory.mktemp("cases") / "table.csv"
    table.write_text("x,y\n" + "".join(f"{n / 7},{n % 2}\n" for n in range(20)))
    words = [f"data.path={table}", "data.label=y", "model=mlp", "model.hidden=[2]", "epochs=1"]
    plans = {}

    def run(callback, case):
        """The rate of each step, the weights after each, and the finished assembly."""
        options = {"patience": 0} if callback == "early_stopping" else {}
        options |= case["options"]
        name = options.pop("monitor", "eval_loss")
        options["monitor"] = monitor = f"valid/{NAMES.get(name, name)}"
        options["direction"] = DIRECTIONS.get(options.pop("mode", None), "auto")
        if options.pop("restore_best_weights", False):
            options["restore_best"] = True
        task = ("task=regression", "task.metrics=[mae,mse]") if name in ("mae", "mse") else ()
        if task not in plans:
            plans[task] = build_plan(load_request([*words, *task]).spec, None)

        values = [None if value is None else float(value) for value in case["values"]]
        listed = [epoch for epoch, value in enumerate(values, 1) if value is not None]
        tree = plans[task].spec.model_dump(mode="json")
        tree["epochs"] = len(values) + (callback != "early_stopping")
        tree["optimizer"]["lr"] = case.get("initial_lr", 0.1)
        tree["callbacks"] |= {callback: options, "evaluate_at": {"epochs": listed}}
        plan = copy.deepcopy(plans[task]).under(type(plans[task].spec).model_validate(tree))
        assembly, rates, weights = (
            ReplicatedAssembly(plan, torch.device("cpu"), Heartbeat()),
            [],
            {},
        )
        learner = assembly.learner

        def report(rows, lap):
            rates.extend(row["lr"] for row in rows)
            weights[learner.state.progress.step] = learner.current["fc2.bias"].clone()

        loop = assembly.loop(Group(), [], [], lambda: False, report)
        loop.validate = lambda: {monitor: [*values, 0.0][loop.progress.step - 1]}
        loop.sink_size = 1
        loop.run()
        return rates, weights, assembly

    return run


def test_early_stopping_decides_as_mindspore_does(cases, train):
    for case in cases["early_stopping"]:
        recorded = case["stopped_epoch"], case["weights_from_epoch"]
        stopped, source = WITHOUT_QUIRK[case["name"]] if case["quirk"] else recorded
        if case["name"] == "no stop, no restore":  # here the best are restored all the same
            source = 7
        _, weights, assembly = train("early_stopping", case)
        progress = assembly.learner.state.progress
        result, step = assembly.result()
        assert (progress.stop_reason and progress.step, step) == (stopped, source), case["name"]
        assert torch.equal(result["fc2.bias"], weights[source]), case["name"]


def test_the_rate_is_reduced_as_mindspore_does(cases, train):
    for case in cases["reduce_lr_on_plateau"]:
        expected = RATES_WITHOUT_QUIRK[case["name"]] if case["quirk"] else case["lr_after_epoch"]
        rates, _, _ = train("reduce_lr_on_plateau", case)
        assert rates == pytest.approx([case["initial_lr"], *expected], rel=1e-6), case["name"]
