"""The bodies of OpenAI's chat and completion requests. A setting with no effect here is refused."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from trainer.serving.errors import RequestError

_Body = TypeVar("_Body", bound=BaseModel)
_Stop = Annotated[str, Field(min_length=1, max_length=1000)]


class StreamOptions(BaseModel):
    include_usage: bool = False


class WritingRequest(BaseModel):
    """What both routes take. A key that is left out has the server's `generate` value."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    model: str | None = None
    """Any name: the server has one model."""
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=1)] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    user: str | None = None

    # Clients send these at the values that change nothing.
    n: Literal[1] | None = None
    frequency_penalty: Literal[0] | None = None
    presence_penalty: Literal[0] | None = None
    logprobs: Literal[False] | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, body: Any) -> Any:
        """Null leaves a key unset, and some clients send it for every key that they know."""
        if not isinstance(body, dict):
            return body
        return {name: value for name, value in body.items() if value is not None}

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def settings(self) -> dict[str, Any]:
        """The keys of `generate` that it sets."""
        given = self.model_dump(
            include={"temperature", "top_p", "top_k", "seed"}, exclude_none=True
        )
        tokens = self.max_completion_tokens or self.max_tokens
        return given | ({"tokens": tokens} if tokens else {})


class ChatRequest(WritingRequest):
    """A conversation to answer."""

    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]


class CompletionRequest(WritingRequest):
    """A text to continue, with no chat template."""

    prompt: str | Annotated[list[str], Field(min_length=1, max_length=1)]


def validated(kind: type[_Body], body: Any) -> _Body:
    """Check a request's body, and refuse its first fault as OpenAI would."""
    try:
        return kind.model_validate(body)
    except ValidationError as error:
        fault = error.errors()[0]
        name = str(next(iter(fault["loc"]), "body"))
        is_unknown = fault["type"] == "extra_forbidden"
        reason = "This server does not support it" if is_unknown else fault["msg"]
        raise RequestError(400, f"{name}: {reason}.", param=name) from None
