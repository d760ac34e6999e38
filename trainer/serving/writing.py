"""Has a language model write for concurrent requests, a token of each at a time."""

from collections.abc import Iterator
from typing import NamedTuple

from trainer.data.formats.tables.records import as_table
from trainer.generation.prompts import Prompt
from trainer.generation.writer import Answer
from trainer.inference.prompt_files import read_prompts, text_as_prompt
from trainer.inference.run import Run
from trainer.schema.generate import GenerateSpec
from trainer.serving.batching import Job
from trainer.serving.errors import RequestError
from trainer.serving.openai_requests import ChatRequest, CompletionRequest


class _Accepted(NamedTuple):
    job: Job
    prompt: Prompt
    spec: GenerateSpec


class WrittenAnswers:
    """Sends each job the length of its prompt, and then its answer in pieces."""

    def __init__(self, run: Run) -> None:
        self._run, self._writer = run, run.writer

    def write(self, jobs: list[Job]) -> None:
        accepted = []
        for job in jobs:
            try:
                spec = self._run.spec.generate.model_copy(update=job.given.settings)
                accepted.append(_Accepted(job, prompt := self._prompt(job.given), spec))
                job.send(len(prompt.tokens))
            except Exception as error:
                job.send(error)
        size = self._run.spec.generate.batch_size
        for start in range(0, len(accepted), size):
            batch = accepted[start : start + size]
            for at, piece in self._writer.stream_all([(b.prompt, b.spec) for b in batch]):
                batch[at].job.send(piece)
                if not any(each.job.is_wanted for each in batch):
                    break

    def _prompt(self, request: ChatRequest | CompletionRequest) -> Prompt:
        run, prompter = self._run, self._writer.prompter
        is_chat = isinstance(request, ChatRequest)
        if is_chat and not prompter.takes_messages:
            raise RequestError(400, "This model has no chat template. Use /v1/completions.")
        generate = run.spec.generate.model_copy(update={"template": is_chat})
        spec = run.spec.model_copy(update={"generate": generate})
        if isinstance(request, CompletionRequest):
            prompt = text_as_prompt("".join(request.prompt), "prompt", spec, prompter)
        elif request.messages[-1].get("role") == "assistant":
            raise RequestError(400, "The last message is the assistant's.", param="messages")
        else:
            rows = as_table({"messages": [request.messages]})
            (prompt,) = read_prompts(rows, spec, run.preprocessing, prompter, []).prompts
        if is_chat and (count := len(prompt.tokens)) > self._writer.window:
            reason = f"The messages have {count:,} tokens; the model sees {self._writer.window:,}."
            raise RequestError(400, reason, param="messages", code="context_length_exceeded")
        return prompt


class StopFinder:
    """Ends an answer before the first stop text, and holds back what may be the start of one."""

    def __init__(self, stops: list[str]) -> None:
        self._stops, self._held = stops, ""

    def passed(self, piece: Answer) -> Answer:
        text = self._held + piece.text
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            return Answer(text[: min(found)], "stop", piece.tokens)
        end = len(text) if piece.finish else min(self._open_starts(text), default=len(text))
        self._held = text[end:]
        return piece._replace(text=text[:end])

    def _open_starts(self, text: str) -> Iterator[int]:
        for stop in self._stops:
            places = range(max(0, len(text) - len(stop)), len(text))
            yield from (at for at in places if stop.startswith(text[at:]))
