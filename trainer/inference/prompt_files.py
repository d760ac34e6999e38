"""Reads what a language model is to answer: one text, or a file of prompts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import pyarrow as pa

from trainer.data import Preprocessing, open_rows
from trainer.data.formats.conversations import Conversation, Malformed
from trainer.data.formats.passage import read_passage
from trainer.data.formats.tables.reading import read_records, read_table
from trainer.data.formats.unpack import unpacked_name
from trainer.errors import InputError, refuse
from trainer.generation.prompts import Prompt, Prompter, prompts_of
from trainer.generation.writer import Writer
from trainer.schema.data.reading import ReadingSpec
from trainer.schema.run import RunSpec
from trainer.wording import HOLDS_LONE_SURROGATE, LONE_SURROGATE, counted, listing

_KEY = "input"
_TABLES = (".csv", ".tsv", ".tab", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx")
_TEXT_COLUMNS = ("prompt", "text")


@dataclass(frozen=True)
class PromptRows:
    """Prompts to answer, with the columns of text that their predictions repeat."""

    prompts: list[Prompt]
    carried: dict[str, list[str]]

    def __len__(self) -> int:
        return len(self.prompts)


def lone_text(spec: RunSpec, fitted: Preprocessing, notices: list[str]) -> str | None:
    """The command's one text: `prompt`, or the `input` of a run on running text, if no table."""
    if spec.input is None:
        return spec.prompt
    path = Path(spec.input)
    is_table = unpacked_name(path.name).lower().endswith(_TABLES)
    if is_table or fitted.features.type in ("chat", "seq2seq"):
        return None
    # The line feed that ends a file is the editor's.
    return "".join(read_passage(spec.data, path, _KEY, notices).blocks()).removesuffix("\n")


def text_as_prompt(text: str, place: str, spec: RunSpec, prompter: Prompter) -> Prompt:
    """Encode a text as a user's message, or as it is, by `generate.template`."""
    if LONE_SURROGATE.search(text):
        raise refuse(place, f"It {HOLDS_LONE_SURROGATE}")
    if not prompter.applies_template(text, spec.generate.template):
        return _encoded(text, place, prompter)
    try:
        return _encoded(prompter.asking(text), place, prompter)
    except Malformed as error:
        raise refuse(place, str(error)) from None


def read_prompts(
    given: Path | pa.Table,
    spec: RunSpec,
    fitted: Preprocessing,
    prompter: Prompter,
    notices: list[str],
) -> PromptRows:
    """Read conversations in any layout of `data=chat`, or for a base model a column of texts."""
    is_chat = prompter.applies_template("", spec.generate.template)
    if not is_chat and fitted.features.type != "chat":
        return _read_texts(given, cast(ReadingSpec, spec.data), prompter, notices)
    fitted = fitted.model_copy(update={"features": prompter.chat})
    rows = open_rows(spec.data, given, _KEY, fitted, notices)
    prompts = [
        _encoded(each.conversation if is_chat else each.conversation.text, each.place, prompter)
        for each in prompts_of(rows)
    ]
    return PromptRows(prompts, rows.carried)


def _read_texts(
    given: Path | pa.Table, options: ReadingSpec, prompter: Prompter, notices: list[str]
) -> PromptRows:
    if isinstance(given, Path):
        table = read_table(given, _KEY, _TEXT_COLUMNS, notices, options, verbatim=True)
    else:
        table = read_records(given, Path("records"), _KEY, notices, verbatim=True)
    if (texts := next(filter(None, map(table.find, _TEXT_COLUMNS)), None)) is None:
        raise refuse(
            _KEY,
            f"{table.path.name} has no column prompt or text, and this run has no chat template "
            f"in use, so it only continues texts.\nIts columns: {listing(list(table.columns))}",
        )
    rows = range(len(table))
    prompts = [_encoded(texts.text(row), texts.place(row), prompter) for row in rows]
    return PromptRows(prompts, {n: list(map(c.text, rows)) for n, c in table.columns.items()})


def _encoded(given: str | Conversation, place: str, prompter: Prompter) -> Prompt:
    try:
        prompt = prompter.encode(given, today=True)
    except InputError as error:
        moved = (replace(p, subject=place) if p.subject == "prompt" else p for p in error.problems)
        raise InputError(*moved) from None
    if not prompt.tokens:
        raise refuse(place, "The tokenizer finds no token in it.")
    return prompt


def prompt_notices(prompts: Sequence[Prompt], writer: Writer, most: int) -> list[str]:
    """Say what the model misses of prompts that it adds up to `most` tokens to."""
    seen = [writer.seen(prompt, most) for prompt in prompts]
    unknown = writer.prompter.tokenizer.unknown
    notices, alone = [], len(prompts) == 1
    cut = [(len(s), len(p.tokens)) for p, s in zip(prompts, seen, strict=True) if s != p.tokens]
    sees = f"The model sees only the {writer.prompter.keeps}"
    if cut and alone:
        notices.append(f"{sees} {cut[0][0]:,} of {cut[0][1]:,} tokens.")
    elif cut:
        which = counted(len(cut), "prompt")
        notices.append(f"{sees} {cut[0][0]:,} tokens of {which}.")
    if count := sum(tokens.count(unknown) for tokens in seen if unknown is not None):
        which = "prompt has" if alone else "prompts have"
        notices.append(f"The {which} {counted(count, 'token')} that the model does not know.")
    return notices
