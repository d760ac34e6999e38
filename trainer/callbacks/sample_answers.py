"""`callbacks.sample_answers`: a fine-tune's answers to a few held-out prompts, for the report."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from trainer.callbacks.failures import Warn, reason_of
from trainer.data.sources import Source
from trainer.distributed.group import Group
from trainer.engine.callback import Boundary, Callback
from trainer.errors import InputError, RunError
from trainer.generation.in_training import LearnerWriter
from trainer.generation.prompts import Prompt, prompts_of
from trainer.rundir.files import read_json, write_json
from trainer.rundir.paths import RunDir
from trainer.schema.callbacks.recorders import SampleAnswersSpec
from trainer.signature import INPUTS

FORMAT = 1
_PROMPT_TOKENS = 32
"""Of running text."""


@dataclass
class SampleAnswers(Callback):
    """Writes `sample_answers.json` before the first step, and adds to it at the end."""

    spec: SampleAnswersSpec
    writer: LearnerWriter
    result: Callable[[], tuple[Mapping[str, Tensor], int]]
    source: Source
    run: RunDir
    group: Group
    warn: Warn

    name = "sample_answers"

    def after_sink(self, boundary: Boundary) -> None:
        if not (boundary.finished or (boundary.step == 0 and not boundary.last)):
            return
        with self.writer.heartbeat.slow_work("recording"):
            try:
                self._record("after" if boundary.finished else "before")
            except (InputError, OSError, RunError) as error:
                self.warn(f"{reason_of(error).rstrip('.')}.")

    def _record(self, when: str) -> None:
        leads = self.group.is_leader
        earlier = read_json(self.run.sample_answers) if leads and when == "after" else {}
        # A run that began without this callback has nothing to compare with.
        wanted = self.group.gather_ints([when == "before" or bool(earlier)])[0][0]
        if not wanted or not (leads or self.writer.is_sharded):
            return
        prompts, samples = self._samples()
        weights, step = self.result()
        # All ranks of a sharded model answer the same prompts, and so stay in step.
        answers = self.writer.greedy(weights, Group(), prompts, [self.spec.tokens] * len(prompts))
        if leads:
            for sample, answer in zip(samples, answers, strict=True):
                sample |= _answer_before(earlier, sample["prompt"]) | {when: answer}
            write_json(
                self.run.sample_answers, {"format": FORMAT, "step": step, "samples": samples}
            )

    def _samples(self) -> tuple[list[Prompt], list[dict[str, str]]]:
        """Choose prompts from all over the split, each with its text and the data's answer."""
        prompter, conversations = self.writer.prompter, prompts_of(self.source)
        # Pairs often share a prompt.
        conversations = [*{each.conversation.text: each for each in conversations}.values()]
        total = len(conversations) or len(self.source)
        chosen = np.unique(np.arange(self.spec.count) * total // self.spec.count)
        prompts, samples = [], []
        for at in chosen.tolist():
            if conversations:
                each = conversations[at]
                prompt = prompter.encode(each.conversation)
                text, reference = each.conversation.text, each.reference or ""
            else:
                tokens = self.source.take(np.array([at]))[INPUTS][0].tolist()
                for length in range(min(_PROMPT_TOKENS, -(-len(tokens) // 2)), 0, -1):
                    text = prompter.tokenizer.decode(tokens[:length])
                    if not text.endswith("\N{REPLACEMENT CHARACTER}"):  # half of a character
                        break
                prompt = Prompt(tokens[:length], is_chat=False)
                reference = prompter.decode(prompt, tokens[length:][: self.spec.tokens])
            prompts.append(prompt)
            samples.append({"prompt": text, "reference": reference})
        return prompts, samples


def _answer_before(stored: Mapping[str, Any], prompt: str) -> dict[str, str]:
    """A stored sample's `before`, if the file is sound and has that prompt."""
    with suppress(LookupError, TypeError):
        return {"before": {each["prompt"]: each for each in stored["samples"]}[prompt]["before"]}
    return {}
