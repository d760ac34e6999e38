"""OpenAI's `POST /v1/embeddings`, for a model that gives texts vectors."""

import base64
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from trainer.data.columns.text_pairs import TextPairsFeatures
from trainer.errors import InputError
from trainer.inference.predictor import Predictor
from trainer.serving.batching import Job, ModelThread
from trainer.serving.errors import RequestError
from trainer.serving.openai_requests import validated
from trainer.signature import INPUTS

EMBEDDINGS = "/v1/embeddings"


class EmbeddingRequest(BaseModel):
    """The body of a request for vectors."""

    model_config = ConfigDict(extra="forbid", strict=True)

    input: str | Annotated[list[str], Field(min_length=1)]
    input_type: Literal["query", "document"] | None = None
    """Needed if the model's first and second texts have different prefixes."""
    encoding_format: Literal["float", "base64"] | None = None
    model: str | None = None
    user: str | None = None


class EmbeddingRoute:
    """Answers each request in one job of the model's thread."""

    def __init__(
        self, predictor: Predictor, features: TextPairsFeatures, name: str, thread: ModelThread
    ) -> None:
        self._predictor, self._features = predictor, features
        self._name, self._thread = name, thread

    async def respond(self, body: Any) -> dict[str, Any]:
        request = validated(EmbeddingRequest, body)
        texts = [request.input] if isinstance(request.input, str) else request.input
        if len(texts) > (most := self._predictor.run.spec.serve.max_rows):
            reason = f"input: {len(texts):,} texts are more than serve.max_rows={most}."
            raise RequestError(413, reason, param="input")
        if request.input_type is None and len(set(self._features.prefixes)) > 1:
            reason = "input_type: Give query or document, as the model has a prefix for each."
            raise RequestError(400, reason, param="input_type")
        column = self._features.columns[request.input_type == "document"]
        try:
            vectors, tokens = await self._thread.submit(self._embed, {column: texts}).receive()
        except InputError as error:
            raise RequestError.of(error, 400) from None
        if request.encoding_format == "base64":
            written = [base64.b64encode(v.astype("<f4").tobytes()).decode() for v in vectors]
        else:
            written = vectors.tolist()
        data = [
            {"object": "embedding", "index": at, "embedding": v} for at, v in enumerate(written)
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "data": data, "model": self._name, "usage": usage}

    def _embed(self, jobs: list[Job]) -> None:
        padding = self._features.padding
        for job in jobs:
            try:
                source = self._predictor.read(job.given, [])
                tokens = np.count_nonzero(source.take(slice(None))[INPUTS] != padding)
                job.send((self._predictor.answer(source)["vector"], int(tokens)))
            except Exception as error:  # so that it spoils no other request
                job.send(error)
