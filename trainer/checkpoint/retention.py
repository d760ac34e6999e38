"""Which checkpoints stay. It goes by their manifests alone, so a resume forgets nothing."""

from collections.abc import Iterable, Mapping

from trainer.checkpoint.format.manifest import Label
from trainer.schema.checkpoint import CheckpointSpec


def expired(labels: Mapping[int, Label], spec: CheckpointSpec, saved: int) -> list[int]:
    """The steps to remove, now that step `saved` is durable."""
    ascending = [labels[step] for step in sorted(labels)]
    # Steps beyond `saved` are from before a rollback. They stay, and take no place of the N.
    past = [label for label in ascending if label.step <= saved]
    kept = {label.step for label in past[-spec.keep :]}
    kept.update([label.step for label in past if label.resumable][-1:])
    kept.update(label.step for label in past if label.pinned)
    # The best by an earlier objective stay too: no later score can be said to beat them.
    for objective in {label.objective for label in ascending}:
        kept.update(best_steps(scores_by(objective, ascending), spec.best))
    if spec.keep_every:
        kept.update(_spaced(past, spec.keep_every.amount))
    return [label.step for label in past if label.step not in kept]


def scores_by(objective: str | None, labels: Iterable[Label]) -> dict[int, float | None]:
    return {label.step: label.score for label in labels if label.objective == objective}


def best_steps(scores: Mapping[int, float | None], count: int) -> list[int]:
    """Best first; of two equal scores the earlier step is the better."""
    ranked = sorted((-score, step) for step, score in scores.items() if score is not None)
    return [step for _, step in ranked[:count]]


def _spaced(labels: Iterable[Label], seconds: float) -> list[int]:
    kept: list[Label] = []
    for label in labels:
        # `abs`, or one save under a clock that ran ahead would stop this for good.
        if not kept or abs(label.time - kept[-1].time) >= seconds:
            kept.append(label)
    return [label.step for label in kept]
