"""Reads a file of any size as stretches of documents."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO

import pyarrow as pa
from pyarrow import parquet

from trainer.data.formats import passage
from trainer.data.formats.documents.files import (
    JSON_SUFFIXES,
    PARQUET_SUFFIXES,
    TABLE_SUFFIXES,
    is_named_as_records,
    suffix_of,
)
from trainer.data.formats.documents.stretches import (
    Document,
    JsonLines,
    Stretch,
    Texts,
    parse_record,
)
from trainer.data.formats.documents.text_column import choose_column
from trainer.data.formats.other_tasks import refuse_tagged_words
from trainer.data.formats.tables.reading import read_table
from trainer.data.formats.text_files import to_text_blocks, unpacked_blocks
from trainer.data.formats.unpack import is_packed, open_unpacked, reading
from trainer.errors import refuse
from trainer.schema.data import TextSpec
from trainer.wording import quoted

BLOCK_BYTES = 2**22
MAX_LINE_BYTES = 2**28
LONGEST_DOCUMENT_BYTES = 2**23
"""A longer file of text is cut into sections."""

_SECTION_BYTES = 2**14
_FEWEST_SECTION_BYTES = 2**8
_SECTIONS_OF_A_LONE_TEXT = 32
_ROWS_AT_ONCE = 256
_PARQUET = re.compile(rb"PAR1\x15")
_LFS_POINTER = re.compile(rb"version \S*git-lfs\S*\r?\noid sha256:")
_WORKBOOK = re.compile(rb"PK\x03\x04")
_RECORD = re.compile(rb'(?:\xef\xbb\xbf)?\s*+(?:\[\s*+)*+\{\s*+"[^"\n]*+"\s*+:')
_PRETTY_JSON = re.compile(rb"\s*+(?:\[|\{[^\n]*[^}\s][ \t]*\n|\{\s*\n)")


def is_running_text(file: Path, key: str) -> bool:
    """Whether a path is one file of plain text, and short enough to be held in memory."""
    is_pattern = not os.path.lexists(file) and re.search(r"[*?[]", str(file))
    if is_pattern or os.path.isdir(file) or is_named_as_records(file):  # noqa: PTH112
        return False
    size = 0
    # A pipe can be read only once.
    for block in unpacked_blocks(file, key) if os.path.isfile(file) else ():  # noqa: PTH113
        if not size and any(kind.match(block) for kind in (_PARQUET, _WORKBOOK, _RECORD)):
            return False
        if (size := size + len(block)) > passage.MAX_BYTES:
            return False
    return True


@dataclass(frozen=True)
class DocumentFile:
    """A file of documents that config `key` names."""

    path: Path
    key: str
    spec: TextSpec
    notices: list[str]
    lone: bool = False
    """Whether it is all of a source to train on, so that even a short text needs sections."""

    def stretches(self) -> Iterator[tuple[Stretch, int]]:
        """Its stretches in order, each with about how many of the file's bytes are read by then."""
        with reading(self.key, str(self.path)), open_unpacked(self.path) as stream:
            start = stream.read(BLOCK_BYTES)
            blocks = chain([start], iter(partial(stream.read, BLOCK_BYTES), b""))
            if _LFS_POINTER.match(start):
                reason = f"{self.path} is only a pointer of Git LFS. Fetch the file: git lfs pull."
                raise refuse(self.key, reason)
            if _PARQUET.match(start) or suffix_of(self.path) in PARQUET_SUFFIXES:
                found = self._parquet(blocks)
            elif _WORKBOOK.match(start) or suffix_of(self.path) in TABLE_SUFFIXES:
                found = self._table()
            else:
                found = self._lines(blocks) if start else iter(())
            for stretch, reached in found:
                yield stretch, reached or _offset(stream)

    def _lines(self, raw: Iterator[bytes]) -> Iterator[tuple[Stretch, int]]:
        blocks = to_text_blocks(raw, self.path, self.key, self.spec.encoding, self.notices)
        start = next(blocks)
        blocks, suffix = chain([start], blocks), suffix_of(self.path)
        if suffix not in JSON_SUFFIXES and not _RECORD.match(start):
            refuse_tagged_words(start, self.path, self.key)
            return ((stretch, 0) for stretch in self._text(blocks))
        if _PRETTY_JSON.match(start) and (suffix == ".json" or start.lstrip().startswith(b"[")):
            return self._table()
        return ((stretch, 0) for stretch in self._json_lines(blocks))

    def _json_lines(self, blocks: Iterable[bytes]) -> Iterator[JsonLines]:
        number, column, begun = 1, None, bytearray()
        for block in blocks:
            if not (end := block.rfind(b"\n") + 1):
                begun += block
                if len(begun) > MAX_LINE_BYTES:
                    reason = f"The line has more than {MAX_LINE_BYTES:,} bytes, the limit."
                    raise refuse(f"{self.path}, line {number}", reason)
                continue
            lines, begun = b"".join([begun, memoryview(block)[:end]]), bytearray(block[end:])
            if column is None and (first := re.search(rb"\S[^\n]*", lines)):
                at = number + lines.count(b"\n", 0, first.start())
                column = self._column(list(parse_record(first[0], self.path, at)))
            if column is not None:
                yield JsonLines(self.path, lines, number, column)
            number += lines.count(b"\n")

    def _text(self, blocks: Iterator[bytes]) -> Iterator[Texts]:
        text = b""
        for block in blocks:
            if len(text := text + block) > LONGEST_DOCUMENT_BYTES:
                return self._sections(chain([text], blocks), _SECTION_BYTES)
        if not self.lone:
            return iter([Texts(self.path, [Document(1, text)])])
        size = max(_FEWEST_SECTION_BYTES, len(text) // _SECTIONS_OF_A_LONE_TEXT)
        return self._sections([text], min(size, _SECTION_BYTES))

    def _sections(self, blocks: Iterable[bytes], size: int) -> Iterator[Texts]:
        """Cut a text into `size` to twice as many bytes, wherever its blocks end."""
        text, line, opens = b"", 1, True
        for block in blocks:
            text, start, sections = text + block, 0, []
            while len(text) - start > 2 * size:
                end = _seam(text, start + size, start + 2 * size)
                sections.append(Document(line, text[start:end], opens, closes=False))
                line, start, opens = line + text.count(b"\n", start, end), end, False
            text = text[start:]
            yield Texts(self.path, sections)
        yield Texts(self.path, [Document(line, text, opens)])

    def _parquet(self, blocks: Iterable[bytes]) -> Iterator[tuple[Stretch, int]]:
        source = pa.BufferReader(b"".join(blocks)) if is_packed(self.path) else self.path
        with parquet.ParquetFile(source, pre_buffer=False, buffer_size=BLOCK_BYTES) as file:
            schema, done = file.schema_arrow, 0
            column = self._column([n for n in schema.names if not n.startswith("__index_level_")])
            if pa.types.is_dictionary(kind := schema.field(column).type):
                kind = kind.value_type
            if not re.search("^(large_)?(string|binary|null)", str(kind)):
                reason = f"Column {quoted(column)} of {self.path} holds {kind}, and no text."
                raise refuse("data.text", reason)
            size, rows = self.path.stat().st_size, file.metadata.num_rows
            for batch in file.iter_batches(_ROWS_AT_ONCE, columns=[column], use_threads=False):
                cells = batch[column].cast(pa.large_binary()).to_pylist()
                texts = [Document(row, cell or b"") for row, cell in enumerate(cells, done + 1)]
                done += len(cells)
                yield Texts(self.path, texts), max(1, size * done // rows)

    def _table(self) -> Iterator[tuple[Stretch, int]]:
        """Read any other table, which must fit in memory."""
        expected = [self.spec.text] if self.spec.text else []
        table = read_table(self.path, self.key, expected, self.notices, self.spec)
        usual_names = suffix_of(self.path) in JSON_SUFFIXES
        cells = table.columns[self._column(list(table.columns), usual_names)].cells
        size = self.path.stat().st_size
        for start in range(0, len(cells), _ROWS_AT_ONCE):
            texts = cells[start : start + _ROWS_AT_ONCE].cast(pa.binary()).to_pylist()
            lines = table.lines[start : start + _ROWS_AT_ONCE].tolist()
            yield (
                Texts(self.path, list(map(Document, lines, texts))),
                1 + size * start // len(cells),
            )

    def _column(self, names: list[str], usual_names: bool = True) -> str:
        column = choose_column(names, self.spec.text, self.path, self.key, usual_names=usual_names)
        if names != ["text"]:
            self.notices.append(
                f"With no data.label, a language model learns from column {quoted(column)} alone."
            )
        return column


def _offset(stream: IO[bytes]) -> int:
    """How far the file under a stream has been read, even if it is compressed."""
    return os.lseek(stream.fileno(), 0, os.SEEK_CUR)


def _seam(text: bytes, first: int, last: int) -> int:
    """Where to cut UTF-8: after a paragraph, after a line, before a word, or before a character."""
    for mark, after in ((b"\n\n", 2), (b"\n", 1), (b" ", 0)):
        if (at := text.find(mark, first, last)) >= 0:
            return at + after
    return next(at for at in range(first, last) if text[at] & 0xC0 != 0x80)
