"""A resume takes only the data that the run began with."""

from trainer.data.parts import TEST, TRAIN, VALID
from trainer.errors import Problems


def check_unchanged(saved: dict[str, str], now: dict[str, str]) -> None:
    """Both are digests by config key."""
    changed = [key for key in (TRAIN, VALID, TEST) if saved.get(key) != now.get(key)]
    problems = Problems()
    # What is held out of another text is bound to differ.
    for key in [TRAIN] if TRAIN in changed else changed:
        problems.add(
            key,
            "This gives other text than the run began with. Go back to it, or use a new run_dir.",
        )
    problems.raise_if_any()
