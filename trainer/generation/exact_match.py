"""`exact_match`: the share of held-out prompts whose greedy answer is the data's."""

import re
from collections.abc import Callable, Sequence
from typing import Literal

import torch

from trainer.data import Preprocessing
from trainer.data.columns.chat import ChatFeatures
from trainer.data.formats.conversations import ChatPrompt
from trainer.data.sources import Source
from trainer.distributed.group import Group
from trainer.errors import refuse
from trainer.generation.prompts import Prompt, Prompter, prompts_of
from trainer.schema.task import TaskSpec
from trainer.tasks import Task
from trainer.tasks.token_task import EXACT_MATCH, TokenTask
from trainer.wording import counted, quoted

Marker = str | Literal[False]
"""`task.final_answer`."""
Greedy = Callable[[Sequence[Prompt], Sequence[int]], list[str]]
"""Answers prompts, each with at most its number of tokens."""

_USUAL_MARKER = "####"
_LEAST_FOR_WORKING = 256
_SPARE_TOKENS = 16
_GROUPED_NUMBER = re.compile(r"[-+]?\d{1,3}(,\d{3})+(\.\d+)?")


def marker_for(setting: Marker, references: Sequence[str]) -> str | None:
    """The text after which the compared part of an answer stands. None compares all of it."""
    if setting != "auto":
        return setting or None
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


def check(spec: TaskSpec, task: Task, fitted: Preprocessing) -> None:
    """Refuse the metric for data with no answers, and its setting without it."""
    if not is_wanted(task):
        if _setting(spec) != "auto":
            raise refuse("task.final_answer", f"It is for {EXACT_MATCH}. Add that to task.metrics.")
    elif not isinstance(fitted.features, ChatFeatures):
        raise refuse("task.metrics", "exact_match scores answers to prompts: use data=chat.")


def is_wanted(task: Task) -> bool:
    return isinstance(task, TokenTask) and EXACT_MATCH in task.metric_names


def _setting(spec: TaskSpec) -> Marker:
    return getattr(spec, "final_answer", "auto")


def describe(spec: TaskSpec, source: Source) -> str:
    """Say what is compared."""
    prompts = answered(source)
    marker = marker_for(_setting(spec), [str(prompt.reference) for prompt in prompts])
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


def score(
    spec: TaskSpec, source: Source, prompter: Prompter, greedy: Greedy, group: Group
) -> float | None:
    """Answer a split's prompts, each rank its share, and return the share that is right."""
    prompts = answered(source)
    marker = marker_for(_setting(spec), [str(prompt.reference) for prompt in prompts])
    own = prompts[group.rank :: group.size]
    references = [str(prompt.reference) for prompt in own]
    # A much longer answer cannot be the same, unless only its end counts.
    least = _LEAST_FOR_WORKING if marker else 0
    limits = [max(least, 2 * len(prompter.tokens_of(each)) + _SPARE_TOKENS) for each in references]
    answers = greedy([prompter.encode(prompt.conversation) for prompt in own], limits)
    finals = (compared_part(answer, marker) for answer in answers)
    hits = sum(
        final is not None and final == compared_part(reference, marker)
        for final, reference in zip(finals, references, strict=True)
    )
    group.sum(total := torch.tensor([hits]))
    return int(total) / len(prompts) if prompts else None
