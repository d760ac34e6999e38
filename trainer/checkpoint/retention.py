"""Decides which checkpoints stay. It goes by their manifests alone, so a resume forgets nothing."""

from collections.abc import Iterable, Mapping

from trainer.checkpoint.format.manifest import CheckpointInfo
from trainer.schema.checkpoint import CheckpointSpec


def expired(infos: Mapping[int, CheckpointInfo], spec: CheckpointSpec, saved: int) -> list[int]:
    """List the steps to remove, now that step `saved` is durable."""
    ascending = [infos[step] for step in sorted(infos)]
    # Steps beyond `saved` are from before a rollback. They stay, and take no place of the N.
    past = [info for info in ascending if info.step <= saved]
    kept = {info.step for info in past[-spec.keep :]}
    kept.update([info.step for info in past if info.resumable][-1:])
    kept.update(info.step for info in past if info.pinned)
    # The best by an earlier objective stay too: no later score can be said to beat them.
    for objective in {info.objective for info in ascending}:
        kept.update(best_steps(scores_by(objective, ascending), spec.best))
    if spec.keep_every:
        kept.update(_spaced(past, spec.keep_every.amount))
    return [info.step for info in past if info.step not in kept]


def scores_by(objective: str | None, infos: Iterable[CheckpointInfo]) -> dict[int, float | None]:
    """Map steps to scores, for the checkpoints that were scored by `objective`."""
    return {info.step: info.score for info in infos if info.objective == objective}


def best_steps(scores: Mapping[int, float | None], count: int) -> list[int]:
    """List the `count` best steps, best first. Of two equal scores the earlier is the better."""
    ranked = sorted((-score, step) for step, score in scores.items() if score is not None)
    return [step for _, step in ranked[:count]]


def _spaced(infos: Iterable[CheckpointInfo], seconds: float) -> list[int]:
    kept: list[CheckpointInfo] = []
    for info in infos:
        # `abs`, or one save under a clock that ran ahead would stop this for good.
        if not kept or abs(info.time - kept[-1].time) >= seconds:
            kept.append(info)
    return [info.step for info in kept]
