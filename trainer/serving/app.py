"""The routes of a served run."""

import sys
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from trainer.errors import InputError, RunError
from trainer.inference.predictor import Predictor
from trainer.inference.run import Run
from trainer.serving.batching import ModelThread
from trainer.serving.embeddings import EMBEDDINGS, EmbeddingRoute
from trainer.serving.errors import RequestError
from trainer.serving.http import HEALTH, Gate, json_body, json_response
from trainer.serving.openai import OpenAiRoutes
from trainer.serving.openai_requests import ChatRequest, CompletionRequest
from trainer.serving.openapi import openapi
from trainer.serving.rows import RowAnswers
from trainer.wording import printable

_Endpoint = Callable[[Request], Awaitable[Response]]


def build_app(run: Run, name: str, token: bytes, model_thread: ModelThread) -> ASGIApp:
    """Make the application. Only `model_thread` runs the model once it serves."""
    spec, predictor = run.spec.serve, Predictor(run)
    rows, described = RowAnswers(predictor, spec), openapi(predictor, name, bool(token))

    async def predict(request: Request) -> Response:
        if not (given := rows.rows_of(await json_body(request, spec.max_bytes))):
            return json_response({"rows": []})
        return json_response(await model_thread.submit(rows.answer, given).receive())

    routes = [
        Route(HEALTH, _constant({"status": "ok"})),
        Route("/openapi.json", _constant(described)),
        Route("/predict", predict, methods=["POST"]),
    ]
    if run.task.generates:
        openai = OpenAiRoutes(run, name, model_thread)

        def writing(kind: type[ChatRequest | CompletionRequest]) -> _Endpoint:
            async def endpoint(request: Request) -> Response:
                return await openai.respond(kind, await json_body(request, spec.max_bytes))

            return endpoint

        routes += [
            Route("/v1/models", _constant(openai.models())),
            Route("/v1/chat/completions", writing(ChatRequest), methods=["POST"]),
            Route("/v1/completions", writing(CompletionRequest), methods=["POST"]),
        ]
    if (features := run.preprocessing.features).type == "text_pairs":
        embeddings = EmbeddingRoute(predictor, features, name, model_thread)

        async def embed(request: Request) -> Response:
            return json_response(await embeddings.respond(await json_body(request, spec.max_bytes)))

        routes.append(Route(EMBEDDINGS, embed, methods=["POST"]))
    known = (RequestError, InputError, RunError, HTTPException, ClientDisconnect)
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys(known, _refused))
    return Gate(app, token, spec.max_waiting)


def _constant(content: Any) -> _Endpoint:
    async def endpoint(_: Request) -> Response:
        return json_response(content)

    return endpoint


async def _refused(_: Request, error: Exception) -> Response:
    if isinstance(error, RunError):
        print(f"error: {printable(str(error))}", file=sys.stderr)
        error = RequestError(500, "The model could not answer. The server's log says why.")
    elif isinstance(error, InputError):
        error = RequestError.of(error)
    elif isinstance(error, HTTPException):
        error = RequestError(error.status_code, f"{error.detail}. /openapi.json lists the routes.")
    elif not isinstance(error, RequestError):
        error = RequestError(400, "The client has left.")
    return json_response(error.body, error.status)
