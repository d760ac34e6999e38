"""Stretches of a file that hold whole documents, and can be parsed apart from each other."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from trainer.errors import refuse
from trainer.wording import listing, quoted


class Document(NamedTuple):
    """A text as UTF-8, or a section of a long one."""

    line: int
    utf8: bytes
    opens: bool = True
    closes: bool = True
    """Whether it is the start and the end of its text."""


@dataclass(frozen=True)
class Texts:
    """Documents that need no more parsing."""

    path: Path
    texts: list[Document]

    def content(self) -> Iterator[bytes]:
        """All that its documents depend on."""
        for line, utf8, opens, closes in self.texts:
            yield b"%d %d %d %d\n" % (line, len(utf8), opens, closes)
            yield utf8

    def documents(self) -> Iterator[Document]:
        return iter(self.texts)


@dataclass(frozen=True)
class JsonLines:
    """Whole lines of JSON, with a document in a column of each."""

    path: Path
    lines: bytes
    first_line: int
    column: str

    def content(self) -> Iterator[bytes]:
        """All that its documents depend on."""
        yield json.dumps([self.first_line, self.column, len(self.lines)]).encode()
        yield self.lines

    def documents(self) -> Iterator[Document]:
        for number, line in enumerate(self.lines.split(b"\n"), self.first_line):
            if line and not line.isspace():
                yield Document(number, self._text(parse_record(line, self.path, number), number))

    def _text(self, record: dict[str, Any], number: int) -> bytes:
        text = record.get(self.column, record)
        if text is record:
            fault = f"is missing. This line has: {listing(list(record)) or 'nothing'}"
        elif not isinstance(text, str | None):
            fault = f"holds {quoted(json.dumps(text))}, and no text"
        else:
            try:
                return (text or "").encode()
            except UnicodeEncodeError as error:
                fault = f"holds half of a character, {quoted(error.object[error.start])}"
        raise refuse(f"{self.path}, line {number}", f"Column {quoted(self.column)} {fault}.")


Stretch = Texts | JsonLines


def parse_record(line: bytes, path: Path, number: int) -> dict[str, Any]:
    """Parse a line of JSON Lines."""
    try:
        # Files that were joined with `cat` have their byte order marks inside.
        record = json.loads(line.decode().removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        cause = str(error).replace("line 1 column", "character").partition(" (char")[0]
        raise refuse(f"{path}, line {number}", f"This is not valid JSON: {cause}.") from None
    if not isinstance(record, dict):
        reason = 'Each line must be an object, such as {"text": "..."}.'
        raise refuse(f"{path}, line {number}", reason)
    return record
