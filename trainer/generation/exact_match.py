"""`exact_match`: the share of held-out prompts whose greedy answer is the data's."""

import re
from collections.abc import Sequence
from typing import Literal

from trainer.data.formats.conversations import ChatPrompt
from trainer.data.sources import Source
from trainer.generation.prompts import prompts_of
from trainer.schema.task import TaskSpec
from trainer.tasks.token_task import EXACT_MATCH
from trainer.wording import counted, quoted

Marker = str | Literal[False]
"""`task.final_answer`."""

_USUAL_MARKER = "####"
_GROUPED_NUMBER = re.compile(r"[-+]?\d{1,3}(,\d{3})+(\.\d+)?")


def marker_for(stated: Marker, references: Sequence[str]) -> str | None:
    """The text after which the compared part of an answer stands. None compares all of it."""
    if stated != "auto":
        return stated or None
    last_lines = (reference.strip().rpartition("\n")[2] for reference in references)
    return _USUAL_MARKER if all(_USUAL_MARKER in line for line in last_lines) else None


def compared_part(answer: str, marker: str | None) -> str | None:
    """The whole answer, or the first line after its last marker. None if it has no marker."""
    if marker is None:
        return answer.strip()
    _, found, rest = answer.rpartition(marker)
    final = rest.strip().partition("\n")[0].strip()
    if _GROUPED_NUMBER.fullmatch(final):
        return final.replace(",", "")
    return final if found else None


def answered(source: Source) -> list[ChatPrompt]:
    """The prompts of a split whose answers are text."""
    return [prompt for prompt in prompts_of(source) if (prompt.reference or "").strip()]


def setting(spec: TaskSpec) -> Marker:
    return getattr(spec, "final_answer", "auto")


def describe(spec: TaskSpec, source: Source) -> str:
    """Say what is compared."""
    prompts = answered(source)
    marker = marker_for(setting(spec), [str(prompt.reference) for prompt in prompts])
    part = f"what follows the last {quoted(marker)}" if marker else "the whole text"
    told = (
        f"{EXACT_MATCH} compares {part} of {counted(len(prompts), 'answer')} (task.final_answer)."
    )
    lacking = sum(compared_part(str(prompt.reference), marker) is None for prompt in prompts)
    return (
        f"{told} It is missing in {lacking:,} of them, which nothing can match."
        if lacking
        else told
    )


def share(
    answers: Sequence[str], references: Sequence[Sequence[str]], marker: str | None, by_row: bool
) -> float:
    """The share of the prompts whose answer is one of theirs, or `by_row` that of the rows."""
    finals = (compared_part(answer, marker) for answer in answers)
    hits = [
        [final is not None and final == compared_part(each, marker) for each in several]
        for final, several in zip(finals, references, strict=True)
    ]
    return sum(map(sum, hits)) / sum(map(len, hits)) if by_row else sum(map(any, hits)) / len(hits)
