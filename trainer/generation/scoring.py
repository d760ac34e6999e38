"""The metrics of written answers. Each distinct prompt of a split is answered once, for all."""

import json
from collections.abc import Callable, Sequence

import torch

from trainer.data import Preprocessing
from trainer.data.formats.conversations import Conversation
from trainer.data.sources import Source
from trainer.distributed.group import Group
from trainer.distributed.ragged import RaggedGather
from trainer.errors import refuse
from trainer.extras import require
from trainer.generation import exact_match
from trainer.generation.overlap import overlap, tokenization
from trainer.generation.prompts import Prompt, Prompter
from trainer.schema.task import TaskSpec
from trainer.schema.task.seq2seq import SEQ2SEQ
from trainer.tasks import Task
from trainer.tasks.token_task import BLEU, EXACT_MATCH, WRITTEN, TokenTask
from trainer.wording import counted

Greedy = Callable[[Sequence[Prompt], Sequence[int]], list[str]]
"""Answers prompts, each with at most its number of tokens."""

_LEAST_FOR_WORKING = 256
_SPARE_TOKENS = 16


def wanted(task: Task) -> list[str]:
    """Those of the task's metrics that need written answers."""
    return [name for name in task.metric_names if name in WRITTEN and isinstance(task, TokenTask)]


def questions(source: Source) -> tuple[list[Conversation], list[list[str]]]:
    """The distinct prompts of a split, and for each the answers of all its rows."""
    found: dict[str, tuple[Conversation, list[str]]] = {}
    for prompt in exact_match.answered(source):
        asked = prompt.conversation
        found.setdefault(repr(asked), (asked, []))[1].append(str(prompt.reference))
    return [asked for asked, _ in found.values()], [answers for _, answers in found.values()]


def check(spec: TaskSpec, task: Task, fitted: Preprocessing) -> None:
    """Refuse the metrics for data with no answers, and a setting without its metric."""
    names = wanted(task)
    if EXACT_MATCH not in names and exact_match.setting(spec) != "auto":
        raise refuse("task.final_answer", f"It is for {EXACT_MATCH}. Add that to task.metrics.")
    if names and fitted.features.type not in ("chat", SEQ2SEQ):
        raise refuse("task.metrics", f"{names[0]} scores answers to prompts: use data=chat.")
    if set(names) - {EXACT_MATCH}:
        require("task.metrics", "huggingface", "sacrebleu")


def describe(spec: TaskSpec, task: Task, source: Source) -> list[str]:
    """Say what the metrics compare."""
    names = wanted(task)
    lines = [exact_match.describe(spec, source)] if EXACT_MATCH in names else []
    if others := [name for name in names if name != EXACT_MATCH]:
        _, references = questions(source)
        words = f", in the words of its tokenizer {tokenization(references)}" * (BLEU in names)
        lines.append(
            f"{' and '.join(others)}: greedy answers to {counted(len(references), 'prompt')} "
            f"against {counted(sum(map(len, references)), 'reference')}, from 0 to 100, by "
            f"sacrebleu{words}."
        )
    return lines


def score(
    spec: TaskSpec, task: Task, source: Source, prompter: Prompter, greedy: Greedy, group: Group
) -> dict[str, float | None]:
    """Answer a split's prompts, each rank its share, and compute the `wanted` metrics."""
    names, (prompts, references) = wanted(task), questions(source)
    if not prompts:
        return dict.fromkeys(names)
    every = [each for several in references for each in several]
    marker = exact_match.marker_for(exact_match.setting(spec), every)
    # A much longer answer cannot be the same, unless only its end counts.
    least = _LEAST_FOR_WORKING if marker and EXACT_MATCH in names else 0
    sizes = (max(len(prompter.tokens_of(each)) for each in several) for several in references)
    limits = [max(least, 2 * size + _SPARE_TOKENS) for size in sizes]
    if names != [EXACT_MATCH]:  # an answer that is cut by its own reference would gain from it
        limits = [max(limits)] * len(limits)
    own = slice(group.rank, None, group.size)
    answers = _of_all_ranks(greedy([prompter.encode(p) for p in prompts[own]], limits[own]), group)
    by_row = getattr(task.data.target, "kind", None) != SEQ2SEQ
    return {
        name: exact_match.share(answers, references, marker, by_row)
        if name == EXACT_MATCH
        else overlap(name, answers, references)
        for name in names
    }


def _of_all_ranks(own: list[str], group: Group) -> list[str]:
    """Put together the texts at which the ranks took turns."""
    sent = torch.tensor(list(json.dumps(own).encode()), dtype=torch.int32)
    shares = [json.loads(bytes(each.tolist())) for each in RaggedGather()(group, sent)]
    count = sum(map(len, shares))
    return [shares[at % group.size][at // group.size] for at in range(count)]
