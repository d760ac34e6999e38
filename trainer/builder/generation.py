"""Building what has a language model write while it trains."""

from trainer.builder.contexts import WorkerContext
from trainer.builder.plan import Plan
from trainer.callbacks import failures
from trainer.callbacks.sample_answers import SampleAnswers
from trainer.engine.callback import Callback
from trainer.engine.learner import Learner
from trainer.errors import Problems
from trainer.generation import scoring
from trainer.generation.in_training import LearnerWriter
from trainer.generation.seq2seq import prompter_for
from trainer.process.heartbeat import Heartbeat
from trainer.schema.callbacks.recorders import SampleAnswersSpec


def is_fine_tune(plan: Plan) -> bool:
    """Whether the run is of a language model that starts from trained weights."""
    return plan.task.generates and starts_trained(plan)


def starts_trained(plan: Plan) -> bool:
    model = plan.spec.model
    return model.init_from is not None or getattr(model, "pretrained", False)


def writer_for(plan: Plan, learner: Learner, heartbeat: Heartbeat) -> LearnerWriter:
    prompter, is_sharded = prompter_for(plan.dataset.preprocessing), plan.partition is not None
    return LearnerWriter(prompter, plan.spec.model.type, learner, plan.task, is_sharded, heartbeat)


def why_no_samples(plan: Plan) -> str | None:
    """Say what keeps `callbacks.sample_answers` from running, if anything does."""
    if plan.spec.checkpoint.key_file:
        return "It would write in the clear the examples that checkpoint.key_file keeps secret."
    if not is_fine_tune(plan):
        return "It is for a language model that is pretrained, or has model.init_from."
    return None if plan.dataset.valid else "It needs a validation set, and data.valid gives none."


def check(plan: Plan, problems: Problems) -> None:
    """Refuse settings that ask for answers which the run cannot give."""
    wanted = plan.spec.callbacks.sample_answers
    if wanted not in (None, SampleAnswersSpec()) and (reason := why_no_samples(plan)):
        problems.add("callbacks.sample_answers", reason)
    with problems.collect():
        scoring.check(plan.spec.task, plan.task, plan.dataset.preprocessing)


def notices(plan: Plan) -> list[str]:
    """Say what the metrics of written answers compare."""
    valid = plan.dataset.valid
    return scoring.describe(plan.spec.task, plan.task, valid) if valid else []


def in_worker(context: WorkerContext) -> list[Callback]:
    plan, spec = context.plan, context.plan.spec.callbacks.sample_answers
    if spec is None or why_no_samples(plan):
        return []
    assert plan.dataset.valid is not None
    writer = writer_for(plan, context.learner, context.heartbeat)
    warn = failures.from_worker(context.post, SampleAnswers.name)
    source, group = plan.dataset.valid, context.group
    return [SampleAnswers(spec, writer, context.result, source, context.run, group, warn)]
