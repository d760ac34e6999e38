"""OpenAI's routes for a language model: chat, completions and the list of models."""

import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from starlette.responses import Response, StreamingResponse

from trainer.errors import InputError, RunError
from trainer.generation.writer import Answer
from trainer.inference.run import Run
from trainer.serving.batching import Job, ModelThread
from trainer.serving.errors import RequestError
from trainer.serving.http import json_response
from trainer.serving.openai_requests import ChatRequest, CompletionRequest, validated
from trainer.serving.writing import StopFinder, WrittenAnswers

_Request = ChatRequest | CompletionRequest


class OpenAiRoutes:
    """Answers the routes under `/v1`."""

    def __init__(self, run: Run, name: str, model_thread: ModelThread) -> None:
        self._name, self._thread, self._most = name, model_thread, run.spec.serve.max_tokens
        self._write = WrittenAnswers(run).write

    def models(self) -> dict[str, Any]:
        model = {"id": self._name, "object": "model", "created": 0, "owned_by": "train"}
        return {"object": "list", "data": [model]}

    async def respond(self, kind: type[_Request], body: Any) -> Response:
        request = self._validated(kind, body)
        job = self._thread.submit(self._write, request)
        try:
            completion = _Completion(request, self._name, job, await job.receive())
        except InputError as error:
            raise RequestError.of(error, 400) from None
        if request.stream:
            return StreamingResponse(completion.events(), media_type="text/event-stream")
        return json_response(await completion.whole())

    def _validated(self, kind: type[_Request], body: Any) -> _Request:
        request = validated(kind, body)
        if request.settings.get("tokens", 0) > self._most:
            reason = f"max_tokens: It is more than serve.max_tokens={self._most}."
            raise RequestError(400, reason, param="max_tokens")
        return request


class _Completion:
    """One answer under way, in the shapes of OpenAI's responses."""

    def __init__(self, request: _Request, model: str, job: Job, prompt_tokens: int) -> None:
        self._request, self._job, self._prompt_tokens = request, job, prompt_tokens
        self._is_chat = isinstance(request, ChatRequest)
        kind = "chat.completion" + ".chunk" * bool(request.stream)
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": kind if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    async def whole(self) -> dict[str, Any]:
        pieces = [piece async for piece in self._pieces()]
        last = pieces[-1]._replace(text="".join(piece.text for piece in pieces))
        return self._head | {"choices": [self._choice(last, "message")], "usage": self._usage(last)}

    async def events(self) -> AsyncIterator[str]:
        def event(content: dict[str, Any]) -> str:
            return f"data: {json.dumps(content)}\n\n"

        is_first = True
        try:
            async for piece in self._pieces():
                yield event(self._head | {"choices": [self._choice(piece, "delta", is_first)]})
                is_first = False
        except RunError as error:  # The status has been sent.
            yield event(RequestError(500, str(error)).body)
            return
        finally:
            self._job.is_wanted = False
        if (options := self._request.stream_options) and options.include_usage:
            yield event(self._head | {"choices": [], "usage": self._usage(piece)})
        yield "data: [DONE]\n\n"

    async def _pieces(self) -> AsyncIterator[Answer]:
        stops = StopFinder(self._request.stops)
        while self._job.is_wanted:
            piece = stops.passed(await self._job.receive())
            self._job.is_wanted = piece.finish is None
            if piece.text or piece.finish:
                yield piece

    def _choice(self, piece: Answer, key: str, with_role: bool = True) -> dict[str, Any]:
        message = {"role": "assistant"} if with_role else {}
        content = (
            {key: message | {"content": piece.text}} if self._is_chat else {"text": piece.text}
        )
        return {"index": 0, **content, "logprobs": None, "finish_reason": piece.finish}

    def _usage(self, last: Answer) -> dict[str, int]:
        counts = {"prompt_tokens": self._prompt_tokens, "completion_tokens": last.tokens}
        return counts | {"total_tokens": sum(counts.values())}
