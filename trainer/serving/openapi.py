"""The OpenAPI description of a served run, from its columns."""

from importlib.metadata import version
from typing import Any

import numpy as np
from pydantic import BaseModel

from trainer.data.columns.text_pairs import LONE_TEXT, TextPairsFeatures
from trainer.data.formats.chat_table import template_columns
from trainer.data.sources.arrays import InputRows
from trainer.inference.predictor import Predictor, as_records, beside
from trainer.serving.embeddings import EMBEDDINGS, EmbeddingRequest
from trainer.serving.http import HEALTH
from trainer.serving.openai_requests import ChatRequest, CompletionRequest
from trainer.serving.pictures import picture_fields

Schema = dict[str, Any]

_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
_PICTURE: Schema = {"type": "string", "contentEncoding": "base64"}
_CELLS: dict[str, Schema] = {
    "number": {"type": ["number", "string", "null"]},
    "boolean": {"type": ["boolean", "number", "string", "null"]},
    "vector": {"type": ["array", "string", "null"], "items": {"type": ["number", "null"]}},
    "image": _PICTURE | {"type": ["string", "null"]},
}
_PROMPT: Schema = {
    "type": "object",
    "properties": {"prompt": {"type": "string"}, "messages": {"type": "array", "items": {}}},
    "description": "A prompt or a conversation, in any layout that the run reads.",
}
_ERROR: Schema = {"type": "object", "properties": {"error": {"type": "object"}}}


def openapi(predictor: Predictor, name: str, has_token: bool) -> Schema:
    """Describe the routes, with a schema for a row and for its answer."""
    generates = predictor.run.task.generates
    written = {"prediction": "", "finish_reason": ""}
    answer = written if generates else _sample_answer(predictor)
    columns = {name: {"type": _JSON_TYPES.get(type(v), "string")} for name, v in answer.items()}
    row, answered = _prompt(predictor) if generates else _row(predictor), _object(columns)
    paths = {
        HEALTH: {"get": {"responses": {"200": {"description": "It is up."}}, "security": []}},
        "/predict": _post(_rows(row), _rows(answered)),
    }
    if (features := predictor.run.preprocessing.features).type == "text_pairs":
        paths |= _embedding_paths(features, row, answered)
    parts: dict[str, Any] = {}
    if generates:
        requests: dict[str, type[BaseModel]] = {
            "chat/completions": ChatRequest,
            "completions": CompletionRequest,
        }
        for path, kind in requests.items():
            body = kind.model_json_schema(ref_template="#/components/schemas/{model}")
            parts |= body.pop("$defs")
            paths[f"/v1/{path}"] = _post(body, {"type": "object"})
    return {
        "openapi": "3.1.0",
        "info": {"title": name, "version": version("train")},
        "paths": paths,
        "security": [{"token": []}] * has_token,
        "components": {
            "schemas": parts,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _prompt(predictor: Predictor) -> Schema:
    """A row to answer. That of an encoder-decoder may also have the columns of its template."""
    template = getattr(predictor.run.preprocessing.features, "prompt", None)
    names = template_columns(template) or [template] if template else []
    columns = {name: {"type": "string"} for name in names}
    return _PROMPT | {"properties": columns | _PROMPT["properties"]}


def _row(predictor: Predictor) -> Schema:
    fitted = predictor.run.preprocessing
    features = fitted.features
    if features.type == "table":
        return _object({encoder.column: _cell(encoder) for encoder in features.encoders})
    if features.type == "series":
        when = _object({name: {"type": ["string", "number"]} for name in features.keys})
        when["properties"] |= dict.fromkeys(features.columns, _CELLS["number"])
        return when | {"description": "One moment. A request's rows are the series' history."}
    if features.type == "text":
        return _object({str(features.column): {"type": "string"}})
    if features.type == "tagged":
        words = _object({"tokens": {"type": "array", "items": {"type": "string"}}})
        return {"anyOf": [words, _object({"text": {"type": "string"}})]}
    if features.type == "text_pairs":
        return _object({name: {"type": "string"} for name in features.columns[:2]})
    if features.type == "images":
        return _object(dict.fromkeys(picture_fields(fitted), _PICTURE))
    return _object({name: _array(field.shape) for name, field in features.fields.items()})


def _embedding_paths(features: TextPairsFeatures, pair: Schema, answered: Schema) -> Schema:
    """The routes of a model that takes pairs, and also single texts."""
    texts = [_object({name: {"type": "string"}}) for name in (LONE_TEXT, *features.columns[:2])]
    firsts = (name for name in answered["properties"] if name.startswith("first_"))
    vector = _object({name.removeprefix("first_"): {"type": "number"} for name in firsts})
    return {
        "/predict": _post(_rows({"anyOf": [pair, *texts]}), _rows({"anyOf": [answered, vector]})),
        EMBEDDINGS: _post(EmbeddingRequest.model_json_schema(), {"type": "object"}),
    }


def _cell(encoder: Any) -> Schema:
    schema = _CELLS.get(encoder.type, {"type": ["string", "number", "null"]})
    known = {"examples": encoder.categories} if encoder.type == "category" else {}
    return schema | known | {"description": encoder.title}


def _array(shape: tuple[int, ...]) -> Schema:
    if not shape:
        return {"type": "number"}
    return {"type": "array", "items": _array(shape[1:]), "minItems": shape[0], "maxItems": shape[0]}


def _sample_answer(predictor: Predictor) -> dict[str, Any]:
    """Answer a row of zeros, as only the task knows its columns."""
    fields = predictor.run.task.data.inputs
    zeros = {name: np.zeros((1, *field.shape), field.dtype) for name, field in fields.items()}
    source = InputRows(fields, lambda _: zeros, np.zeros(1, np.int64), {})
    if (features := predictor.run.preprocessing.features).type == "series":
        numbers = dict.fromkeys(predictor.answer(source), 0.0)
        *names, time = features.answer_keys(numbers)
        when = 0.0 if features.clock.unit == "number" else ""
        return {**dict.fromkeys(names, ""), time: when, "step": 1, **numbers}
    return as_records(beside({}, predictor.answer(source), {}))[0]


def _object(properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _rows(row: Schema) -> Schema:
    return _object({"rows": {"type": "array", "items": row}})


def _post(body: Schema, response: Schema) -> Schema:
    def content(schema: Schema) -> Schema:
        return {"content": {"application/json": {"schema": schema}}}

    responses = {
        "200": {"description": "The answers.", **content(response)},
        "4XX": {"description": "The request is refused.", **content(_ERROR)},
    }
    return {"post": {"requestBody": {"required": True, **content(body)}, "responses": responses}}
