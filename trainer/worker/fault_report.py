"""Describes a fault for the supervisor."""

import traceback
from typing import Any

from trainer.builder.assembly import Assembly
from trainer.engine.callback import FAULT_STEP
from trainer.engine.order import batch_of
from trainer.engine.sink import TornStateError
from trainer.resilience.diagnosis import describe_batch, is_out_of_memory


def describe_error(error: Exception) -> dict[str, Any]:
    """Give the kind of fault, the step, the reason and the stack of an exception."""
    cause = error.__cause__ if isinstance(error, TornStateError) and error.__cause__ else error
    return {
        "kind": "out_of_memory" if is_out_of_memory(cause) else "exception",
        "step": vars(error).get(FAULT_STEP),
        "reason": f"{type(cause).__name__}: {cause}",
        "stack": "".join(traceback.format_exception(cause)),
    }


def describe_bad_batch(assembly: Assembly, step: int) -> dict[str, Any]:
    """Name the examples of a bad step. It is a collective if the model is sharded."""
    plan, learner = assembly.plan, assembly.learner
    batch = batch_of(plan.spec.seed, assembly.timeline, step)
    with assembly.heartbeat.slow_work("evaluating"):
        forward = learner.forward_with(learner.current)
        lines, text = describe_batch(forward, plan.task, plan.dataset.train, batch, learner.device)
    return {"lines": lines, "reason": text}
