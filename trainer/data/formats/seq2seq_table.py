"""From the rows of a table to the prompt and the answer of an encoder-decoder."""

from collections.abc import Iterable
from dataclasses import replace

from trainer.data.cells import Column, Table
from trainer.data.formats import chat_columns
from trainer.data.formats.chat_examples import ChatExamples
from trainer.data.formats.chat_table import ChatLayout, template_columns, template_filled
from trainer.data.formats.conversations import ASSISTANT, SYSTEM, USER, Malformed
from trainer.data.spelling import name_key
from trainer.errors import refuse
from trainer.wording import listing, quoted

_LETTERS = r"(?s).*\pL.*"
_SEVERAL_WORDS = r"(?s).*(?:\pL\S*\s.*\pL|[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]).*"
_LIST_OF_TEXTS = r"""(?s)\s*\[\s*["'].*["']\s*\]\s*"""


def with_names(table: Table, templates: Iterable[str]) -> Table:
    """Rename columns, so that `fr` and `translation.fr` each find the other."""
    columns = dict(table.columns)
    wanted = {name for each in templates for name in template_columns(each) or [each]}
    for name in sorted(name for name in wanted if not table.find(name)):
        alike = [own for own in columns if name.endswith(f".{own}") or own.endswith(f".{name}")]
        if len(alike) == 1 and alike[0] not in wanted:
            columns[name] = replace(columns.pop(alike[0]), name=name)
    return replace(table, columns=columns)


def prompt_column(table: Table, taken: Iterable[Column | None]) -> str | None:
    """The one column of texts besides the `taken` ones. None if there is one of a usual name."""
    names = {column.name for column in taken if column}
    others = [column for name, column in table.columns.items() if name not in names]
    usual = set(map(name_key, (*chat_columns.PROMPTS, *chat_columns.MESSAGES)))
    if any(name_key(column.name) in usual for column in others):
        return None
    for pattern in (_LETTERS, _SEVERAL_WORDS):
        if len(others) > 1:
            others = [column for column in others if column.mostly_matches(pattern)]
    if len(others) != 1:
        raise refuse(
            "data.prompt",
            f"It is not clear which column of {table.path.name} the model is to read. Name it, or "
            f"give a template such as 'summarize: {{text}}'.\nIts columns: "
            f"{listing(list(table.columns), most=30)}",
        )
    return others[0].name


def check_layout(layout: ChatLayout, response: str | None) -> None:
    """Refuse answers that would be learnt as something they are not."""
    if len(layout.answers) == 2:
        reason = "It holds chosen and rejected answers, and an encoder-decoder learns one."
        raise refuse(str(layout.table.path), f"{reason} Name it in data.response.")
    if layout.prompt and layout.prompt.columns and layout.answers:
        read = {column.name for column in layout.prompt.columns}
        if read >= {column.name for column in layout.answers[0].columns} and not any(
            isinstance(piece, str) for piece in layout.answers[0].pieces
        ):
            reason = "It reads the column of the answers, which would be copied."
            raise refuse("data.prompt", reason)
    if template_columns(response or ""):
        return
    for column in (column for part in layout.answers for column in part.columns):
        if column.mostly_matches(_LIST_OF_TEXTS):
            raise refuse(
                column.place(int(column.matches(_LIST_OF_TEXTS).argmax())),
                f"Column {quoted(column.name)} holds lists. If they are several right answers, "
                "give each a row of its own, with the same prompt. To learn to write the lists, "
                f"set data.response='{{{column.name}}}'.",
            )


class Seq2SeqExamples(ChatExamples):
    """A prompt and its answer in each row, in any layout of `data=chat` that has one turn."""

    def texts(self, row: int) -> tuple[str, str]:
        """The row's whole prompt and its answer. Either is empty if its cells are."""
        layout, own = self._find(row)
        conversation = layout.conversations(own)[0]
        said = {role: list[str]() for role in (SYSTEM, USER, ASSISTANT)}
        for each in conversation.messages:
            said.setdefault(each["role"], []).append(each["content"])
        if len(said) > 3 or len(said[USER]) > 1 or len(said[ASSISTANT]) > 1 or conversation.tools:
            raise Malformed("It has several turns or tools. An encoder-decoder answers one text.")
        prompt, answer = "".join(said[USER]), "".join(said[ASSISTANT]).strip()
        cells = layout.prompt.columns if layout.prompt else []
        if not prompt.strip() or (cells and not any(cell.text(own).strip() for cell in cells)):
            return "", answer
        if self._spec.prompt and "prompt" not in layout.stated:
            prompt = filled(self._spec.prompt, prompt) or prompt
        return "\n\n".join([*said[SYSTEM], prompt]).strip(), answer


def filled(template: str, text: str) -> str | None:
    """Put a text in the place of the one column of `data.prompt`. None if that has several."""
    names = set(template_columns(template))
    if len(names) > 1:
        return None
    return template_filled(template, text) if names else text
