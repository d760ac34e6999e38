"""From the rows of a table to conversations: which column is what, and how they are joined."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from trainer.data.cells import Column, Table
from trainer.data.formats import chat_columns as names
from trainer.data.formats.conversations import (
    ASSISTANT,
    SYSTEM,
    USER,
    Conversation,
    Malformed,
    Message,
    decode_cell,
    message,
    parse_messages,
    parse_tools,
    parse_transcript,
    untrained,
)
from trainer.data.spelling import name_key
from trainer.errors import InputError, refuse
from trainer.schema.data import ChatSpec
from trainer.wording import listing, quoted

KEYS = ("prompt", "response", "chosen", "rejected", "system")
"""Those of `data` that name columns."""

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\\n|\{([^{}]+)\}")
_ESCAPES = {"{{": "{", "}}": "}", "\\n": "\n"}
_MESSAGE_LIST = (
    r"""(?s)\s*\[\s*\{.*["'](?:role|from)["']\s*:\s*["'](?i:user|human|assistant|gpt).*"""
)
_OPTIONS = "chat_template_kwargs."


class Part:
    """One part of each row, such as its prompt: text and columns, end to end."""

    def __init__(self, pieces: Sequence[str | Column], listed: bool = False) -> None:
        """With `listed`, its one column must hold a list of messages in every row."""
        self.pieces, self.listed = pieces, listed
        self.columns = [piece for piece in pieces if isinstance(piece, Column)]
        self.holds_messages = listed or (
            len(pieces) == len(self.columns) == 1 and self.columns[0].mostly_matches(_MESSAGE_LIST)
        )

    def text(self, row: int) -> str:
        return "".join(p if isinstance(p, str) else p.text(row) for p in self.pieces)

    def value(self, row: int) -> str | list[Message]:
        """The row's text or messages."""
        text = self.text(row)
        if not self.holds_messages or not (text.lstrip().startswith("[") or self.listed):
            return text
        try:
            return parse_messages(decode_cell(text)) if text.strip() else []
        except Malformed as error:
            raise refuse(self.columns[0].place(row), str(error)) from None


@dataclass(frozen=True)
class ChatLayout:
    """What the columns of one table stand for."""

    table: Table
    prompt: Part | None
    """It may be a whole conversation. None if the two answers of a pair begin with it."""
    additions: list[Column]
    answers: list[Part]
    """None, one, or the chosen and the rejected."""
    system: Part | None
    default_system: str | None
    """`data.system`, if it names no column."""
    history: Column | None
    tools: Column | None
    options: list[Column]
    stated: list[str]
    """The keys of `data` that apply to this table, such as `prompt`."""

    @property
    def used(self) -> list[Column]:
        parts = filter(None, (self.system, self.prompt))
        columns = [*(column for part in parts for column in part.columns), *self.additions]
        columns += [column for part in self.answers for column in part.columns]
        return [*columns, *filter(None, (self.history, self.tools)), *self.options]

    def conversations(self, row: int) -> list[Conversation]:
        """A row's conversation, or the two of a pair. Only their answers are trained on."""
        try:
            prompt, answers = self._prompt(row), [part.value(row) for part in self.answers]
            if len(answers) == 2:
                prompt, answers = _with_shared_start(prompt, answers, self.prompt is None)
            opening = self._history(row)
            system = self.system.text(row) if self.system else ""
            if system.strip() and not (prompt and prompt[0]["role"] == SYSTEM):
                opening.insert(0, message(SYSTEM, system))
            listed_tools = self.tools.text(row).strip() if self.tools else ""
            tools = parse_tools(decode_cell(listed_tools)) if listed_tools else None
        except Malformed as error:
            raise refuse(self.table.any_column.row_place(row), str(error)) from None
        if answers:
            prompt = untrained(prompt)
        endings = [[message(ASSISTANT, a)] if isinstance(a, str) else a for a in answers] or [[]]
        cells = {c.name.removeprefix(_OPTIONS): c.text(row) for c in self.options}
        options = {name: _as_value(text) for name, text in cells.items() if text}
        return [Conversation([*opening, *prompt, *ending], tools, options) for ending in endings]

    def _prompt(self, row: int) -> list[Message]:
        prompt = self.prompt.value(row) if self.prompt else []
        if not isinstance(prompt, str):
            return prompt
        texts = [prompt]
        for column in self.additions:
            # A `prompt` is often made from the `question` beside it.
            if name_key(column.name) in names.ADDITIONS or column.text(row) not in prompt:
                texts.append(column.text(row))
        whole = "\n\n".join(text for text in texts if text.strip())
        return [message(USER, whole)] if whole else []

    def _history(self, row: int) -> list[Message]:
        """Alpaca's earlier turns, which are pairs of a prompt and its answer."""
        if not (text := self.history.text(row).strip() if self.history else ""):
            return []
        turns = decode_cell(text)
        if isinstance(turns, list) and all(isinstance(t, list) and len(t) == 2 for t in turns):
            turns = [
                m for asked, said in turns for m in (message(USER, asked), message(ASSISTANT, said))
            ]
        earlier = parse_messages(turns)
        return untrained(earlier) if len(self.answers) == 2 else earlier


def find_layout(table: Table, spec: ChatSpec, key: str, needs_answers: bool = True) -> ChatLayout:
    """Tell the layout from the config and the columns' names.

    A file other than `data.path` need not have the columns that the config names.
    """

    def stated(name: str) -> Part | None:
        if (template := getattr(spec, name)) is None:
            return None
        try:
            return _stated_part(table, template, f"data.{name}")
        except InputError:
            present = (table.find(found) for found in _PLACEHOLDER.findall(template) if found)
            wanted = needs_answers or name in ("prompt", "system")
            if key == "data.path" or (wanted and any(present)):
                raise
            return None

    parts = {name: part for name in KEYS if (part := stated(name))}
    prompt, response, chosen, rejected, system = map(parts.get, KEYS)
    taken = {column.name for part in parts.values() for column in part.columns}

    taken |= {c.name for name in (spec.time, spec.weight) if name and (c := table.find(name))}

    def found(choices: Sequence[str]) -> list[Column]:
        return [c for c in map(table.find, choices) if c and c.name not in taken]

    def usual(choices: Sequence[str], listed: bool = False) -> Part | None:
        columns = found(choices)[:1] or _content_of_one_message(table, choices)
        taken.update(column.name for column in columns)
        return Part(columns, listed) if columns else None

    if not response:
        chosen, rejected = chosen or usual(names.CHOSEN), rejected or usual(names.REJECTED)
    answers = [chosen, rejected] if chosen and rejected else []
    if (chosen or rejected) and not answers:
        lacking = "rejected" if chosen else "chosen"
        raise _unknown(table, f"data.{lacking}", f"no column of {lacking} answers")
    additions: list[Column] = []
    # Beside a pair, `messages` is often the chosen conversation again.
    whole = not prompt and not (answers and found(names.PROMPTS[:-1])) and found(names.MESSAGES)
    if whole:
        prompt = usual(names.MESSAGES, listed=True)
    elif not prompt and (prompt := usual(names.PROMPTS)) and not prompt.holds_messages:
        additions = found(list(dict.fromkeys((*names.PROMPTS, *names.ADDITIONS))))
    complete = whole and prompt and not _awaits_answers(prompt)
    if not answers and (response := response or (None if complete else usual(names.RESPONSES))):
        answers = [response]
    if not prompt and not answers and not needs_answers:
        prompt = usual(["text"])
    if not prompt and len(answers) < 2:
        if spec.prompt and key != "data.path":
            raise _lacking(table, key, "prompts", f"data.prompt={quoted(spec.prompt)}")
        raise _unknown(table, "data.prompt" if key == "data.path" else key, "no column of prompts")
    if needs_answers and not answers and not (prompt and prompt.holds_messages):
        if spec.response and key != "data.path":
            raise _lacking(table, key, "answers", quoted(spec.response))
        subject = "data.response" if key == "data.path" else key
        raise _unknown(table, subject, "no column of answers")
    history, tools = (next(iter(found([name])), None) for name in ("history", "tools"))
    options = [column for name, column in table.columns.items() if name.startswith(_OPTIONS)]
    default = system.text(0) if system and not system.columns else None
    system = system if system and system.columns else usual(names.SYSTEMS)
    return ChatLayout(
        table, prompt, additions, answers, system, default, history, tools, options, [*parts]
    )


def template_columns(template: str) -> list[str]:
    """The names that a template has in braces."""
    return [name.strip() for name in _PLACEHOLDER.findall(template) if name]


def template_filled(template: str, text: str) -> str:
    """A template with `text` in the place of every column."""
    return _PLACEHOLDER.sub(lambda found: text if found[1] else _ESCAPES[found[0]], template)


def _stated_part(table: Table, template: str, key: str) -> Part:
    """Read a column's name, or a template in which `{name}` stands for a column."""
    if column := table.find(template):
        return Part([column])
    pieces: list[str | Column] = []
    end = 0
    for found in _PLACEHOLDER.finditer(template):
        pieces.append(template[end : found.start()])
        pieces.append(table.named(found[1].strip(), key) if found[1] else _ESCAPES[found[0]])
        end = found.end()
    part = Part([piece for piece in (*pieces, template[end:]) if piece != ""])
    # One word is meant for a column.
    if not part.columns and (key != "data.system" or template.isidentifier()):
        table.named(template, key)
    return part


def _awaits_answers(conversations: Part) -> bool:
    """Whether the first conversation ends with the user, so that another column may answer it."""
    with suppress(InputError):  # it is refused with the others
        messages = conversations.value(0)
        return isinstance(messages, list) and [m["role"] for m in messages[-1:]] == [USER]
    return False


def _content_of_one_message(table: Table, choices: Sequence[str]) -> list[Column]:
    """The text of a cell that is one message, which reading has spread over several columns."""
    columns = (table.find(f"{name}.{key}") for name in choices for key in ("content", "value"))
    return [column for column in columns if column][:1]


def _lacking(table: Table, key: str, what: str, stated: str) -> InputError:
    return refuse(
        key,
        f"{table.path.name} has no column of {what}. The run takes them from {stated}."
        f"\nIts columns: {listing(list(table.columns), most=30)}",
    )


def _unknown(table: Table, key: str, lack: str) -> InputError:
    return refuse(
        key,
        f"{table.path.name} has {lack} under a usual name. Name the columns, as in "
        "data.prompt=question data.response=answer, or data.chosen and data.rejected for pairs."
        f"\nIts columns: {listing(list(table.columns), most=30)}",
    )


def _with_shared_start(
    prompt: list[Message], answers: list[str | list[Message]], implicit: bool
) -> tuple[list[Message], list[str | list[Message]]]:
    """Take the prompt from the two answers of a pair, where they are whole conversations."""
    texts = [answer for answer in answers if isinstance(answer, str)]
    if implicit and len(texts) == 2:
        transcripts = [parse_transcript(text) for text in texts]
        if not all(transcripts):
            return _split_texts(*texts)
        answers = [transcript or [] for transcript in transcripts]
    lists = [each for each in answers if isinstance(each, list) and each]
    if len(lists) < 2 or (prompt and all(each[0]["role"] == ASSISTANT for each in lists)):
        if implicit and all(answers):
            raise Malformed("One answer is text and the other messages, and there is no prompt.")
        return prompt, answers
    chosen, rejected = lists
    shared, most = 0, min(len(chosen), len(rejected)) - 1
    while shared < most and chosen[shared] == rejected[shared]:
        shared += 1
    if not shared or any(each[shared]["role"] != ASSISTANT for each in lists):
        raise Malformed(
            f"The two conversations part at message {shared + 1}. They must share their prompt, "
            "and part at an answer of the assistant."
        )
    return chosen[:shared], [chosen[shared:], rejected[shared:]]


def _split_texts(chosen: str, rejected: str) -> tuple[list[Message], list[str | list[Message]]]:
    """The words with which both texts begin are the prompt."""
    shared = re.match(r"(?s).*\s", commonprefix([chosen, rejected]))  # noqa: RUF071
    if not shared or not shared[0].strip():
        raise Malformed(
            f"There is no prompt: no such column, and {quoted(chosen)} and {quoted(rejected)} do "
            "not begin alike. Name its column in data.prompt."
        )
    return [message(USER, shared[0].rstrip())], [chosen[shared.end() :], rejected[shared.end() :]]


def _as_value(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return text
