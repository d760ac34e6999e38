"""What the supervisor is told of a fault."""

import traceback
from typing import Any

from trainer.builder.assembly import Assembly
from trainer.engine.callback import FAULT_STEP
from trainer.engine.order import batch_of
from trainer.engine.sink import TornStateError
from trainer.resilience.diagnosis import describe_batch


def account_of(error: Exception) -> dict[str, Any]:
    cause = error.__cause__ if isinstance(error, TornStateError) and error.__cause__ else error
    return {
        "step": vars(error).get(FAULT_STEP),
        "reason": f"{type(cause).__name__}: {cause}",
        "stack": "".join(traceback.format_exception(cause)),
    }


def blame_examples(assembly: Assembly, step: int) -> dict[str, Any]:
    """Of a bad step. It is a collective if the model is split."""
    plan, learner = assembly.plan, assembly.learner
    batch = batch_of(plan.spec.seed, assembly.timeline, step)
    with assembly.heartbeat.slowly("evaluating"):
        forward = learner.forward_with(learner.current)
        lines, text = describe_batch(forward, plan.task, plan.dataset.train, batch, learner.device)
    return {"lines": lines, "reason": text}
