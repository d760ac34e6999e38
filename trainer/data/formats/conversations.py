"""Checks messages in the spellings that data sets use, and gives the one that templates take."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from trainer.errors import did_you_mean
from trainer.wording import LONE_SURROGATE, quoted

Message = dict[str, Any]
"""`role` and `content`, which is a string, and whatever else the file says of a message."""

SYSTEM, USER, ASSISTANT, TOOL = "system", "user", "assistant", "tool"
REASONING = "reasoning_content"

_ROLES = {
    **dict.fromkeys(("system", "developer"), SYSTEM),
    **dict.fromkeys(("user", "human", "prompter"), USER),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), ASSISTANT),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), TOOL),
}
_REASONING_NAMES = (REASONING, "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text")
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


class Malformed(ValueError):
    """A conversation cannot be used. Whoever read it adds its place."""


@dataclass(frozen=True)
class Conversation:
    """Messages, with all else that a chat template is given."""

    messages: list[Message]
    tools: list[Any] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """Variables of the template, such as `enable_thinking`."""

    @classmethod
    def of_text(cls, text: str) -> Self:
        return cls.parse([message(USER, text)])

    @classmethod
    def parse(cls, messages: Any, tools: Any = None) -> Self:
        """Check messages and tools that are plain JSON. Raises `Malformed`."""
        return cls(parse_messages(messages), parse_tools(tools))

    @property
    def text(self) -> str:
        """The last thing that the user said."""
        said = (each["content"] for each in reversed(self.messages) if each["role"] == USER)
        return str(next(said, ""))

    @property
    def answers(self) -> list[int]:
        """The places of the assistant's messages that are trained on."""
        return [at for at, each in enumerate(self.messages) if is_trained(each)]

    def until(self, end: int) -> Self:
        return replace(self, messages=self.messages[:end])


@dataclass(frozen=True)
class ChatPrompt:
    """A conversation that waits for the assistant."""

    conversation: Conversation
    reference: str | None
    """The answer that its file gives."""
    place: str
    """Its file and line."""


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def is_trained(each: Message) -> bool:
    """Whether it is an answer with something in it, and no `weight` of 0."""
    said = each["content"].strip() or each.get("tool_calls")
    return bool(each["role"] == ASSISTANT and each.get("weight", 1) and said)


def untrained(messages: Sequence[Message]) -> list[Message]:
    """The messages as a prompt, whose answers are only read."""
    return [each | {"weight": 0} if each["role"] == ASSISTANT else each for each in messages]


def decode_cell(text: str) -> Any:
    """Decode a list from a cell: JSON, or Python's spelling, as pandas writes to a CSV."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        try:
            return json.loads(json.dumps(ast.literal_eval(text.strip())))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            cause = getattr(error, "msg", "it is nested too deeply")
            raise Malformed(f"{quoted(text)} is not a list in JSON: {cause}.") from None


def parse_messages(value: Any) -> list[Message]:
    if not isinstance(value, list):
        raise Malformed('It must be a list of messages, as in [{"role": "user", "content": "Hi"}].')
    messages = []
    for number, item in enumerate(value, start=1):
        try:
            messages.append(_parse_message(item))
        except Malformed as error:
            raise Malformed(f"Message {number} {error}") from None
    _check_characters(messages)
    return messages


def parse_tools(value: Any) -> list[Any] | None:
    if not value:
        return None
    if not isinstance(value, list) or not all(isinstance(tool, dict) for tool in value):
        raise Malformed("The tools must be a list of JSON schemas.")
    _check_characters(value)
    return value


def parse_transcript(text: str) -> list[Message] | None:
    """Split a text whose turns begin with `Human:` and `Assistant:`. None for any other."""
    before, *parts = _SPEAKER.split(text.lstrip("\n"))
    if before or parts[:1] != ["Human"] or "Assistant" not in parts[::2]:
        return None
    turns = zip(parts[::2], parts[1::2], strict=True)
    return [message(_ROLES[speaker.lower()], content) for speaker, content in turns]


def _parse_message(item: Any) -> Message:
    if not isinstance(item, dict):
        raise Malformed('is not an object with "role" and "content".')
    # A file that went through Arrow gives each message the keys of all the others.
    given = {name: value for name, value in item.items() if value is not None}
    speaker, content = given.pop("role", None), given.pop("content", None)
    speaker = given.pop("from", speaker)
    content = given.pop("value", content)
    if not isinstance(speaker, str):
        raise Malformed('has no "role".')
    if (role := _ROLES.get(speaker.strip().lower())) is None:
        known = (SYSTEM, USER, ASSISTANT, TOOL)
        raise Malformed(
            f"has the role {quoted(speaker)}.{did_you_mean(speaker, known)} "
            f"The roles are {', '.join(known)}."
        )
    calls = given.pop("tool_calls", None) or given.pop("function_call", None)
    if speaker == "function_call":
        calls, content = content, None
    if calls:
        if role != ASSISTANT:
            raise Malformed("calls a tool, which only the assistant can.")
        given["tool_calls"] = _parse_calls(calls)
    elif content is None:
        raise Malformed('has no "content".')
    if thoughts := [given[name] for name in _REASONING_NAMES if given.get(name)]:
        given |= dict.fromkeys((REASONING, "thinking"), thoughts[0])  # templates read either
    if given.get("weight", 1) not in (0, 1):
        raise Malformed('has a "weight" that is not 0 or 1. data.weight weighs conversations.')
    return message(role, _content(content, role)) | given


def _content(content: Any, role: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(isinstance(p, str) or _is_part(p) for p in content):
        return "".join(map(_part_text, content))
    if role == TOOL:
        return json.dumps(content, ensure_ascii=False)
    raise Malformed('has a "content" that is neither text nor a list of parts.')


def _is_part(part: Any) -> bool:
    return isinstance(part, dict) and ("type" in part or "text" in part)


def _part_text(part: str | dict[str, Any]) -> str:
    if isinstance(part, str):
        return part
    kind, text = part.get("type") or "text", part.get("text")
    if kind not in _TEXT_PARTS:
        raise Malformed(f"has a part of type {quoted(str(kind))}. Only text can be trained on.")
    if not isinstance(text, str):
        raise Malformed('has a part with no "text".')
    return text


def _parse_calls(calls: Any) -> list[dict[str, Any]]:
    """Give each call its arguments as an object, where OpenAI's files have them as a string."""
    parsed = []
    calls = _decoded(calls)
    for call in calls if isinstance(calls, list) else [calls]:
        nested = isinstance(call, dict) and isinstance(call.get("function"), dict)
        outer, function = (call, call["function"]) if nested else ({}, call)
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise Malformed('has a tool call with no "name".')
        function = function | {"arguments": _decoded(function.get("arguments") or {})}
        outer = {name: value for name, value in outer.items() if value is not None}
        parsed.append({"type": "function"} | outer | {"function": function})
    return parsed


def _decoded(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise Malformed(f"has a tool call that is not JSON: {quoted(value)}.") from None


def _check_characters(value: Any) -> None:
    if LONE_SURROGATE.search(json.dumps(value, ensure_ascii=False, default=str)):
        raise Malformed("The text holds half of a character. Correct it.")
