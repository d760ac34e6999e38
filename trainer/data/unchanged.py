"""A resume takes only the data that the run began with."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from trainer.data.parts import PART_NAMES, TRAIN
from trainer.data.preprocessing import Preprocessing
from trainer.errors import InputError, Problem

Explain = Callable[[list[str]], Iterator[Problem]]
"""Words the refusal, given the config keys of the parts that changed."""


def check_unchanged(fitted: Preprocessing, now: dict[str, str], explain: Explain) -> Preprocessing:
    """Refuses digests other than those of `fitted`. One that has none yet takes these."""
    if not fitted.digests:
        return fitted.model_copy(update={"digests": now})
    if changed := [key for key in PART_NAMES if fitted.digests.get(key) != now.get(key)]:
        raise InputError(*explain(changed))
    return fitted


def other_examples(changed: list[str]) -> Iterator[Problem]:
    sets = " and ".join(PART_NAMES[key] for key in changed)
    what = f"The {sets} examples differ from those that"
    yield _problem(changed[0], what, "the same files, data.valid and data.test")


def other_text(changed: list[str]) -> Iterator[Problem]:
    # What is held out of another text is bound to differ.
    for key in [TRAIN] if TRAIN in changed else changed:
        yield _problem(key, "This gives other text than", "it")


def other_rows(files: Mapping[str, Path], changed: list[str]) -> Iterator[Problem]:
    for key in changed:
        if key in files:
            yield _problem(key, f"The contents of {files[key]} differ from the data that", "them")
        elif TRAIN not in changed:  # a fraction of other rows is bound to differ
            yield _problem(key, "This holds out other rows than those that", "them")


def _problem(key: str, what: str, original: str) -> Problem:
    return Problem(key, f"{what} the run began with. Go back to {original}, or use a new run_dir.")
