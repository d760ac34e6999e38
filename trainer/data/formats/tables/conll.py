"""Reads CoNLL: a word and its tags on each line, and an empty line after each sentence.

It gives a table with a row for each sentence, whose cells are JSON lists.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from trainer.data.cells import Column, Table
from trainer.data.formats.tables.table_file import TableFile
from trainer.data.formats.tagged_words import TAGS, TEXT, TOKENS, is_conll, is_one_of
from trainer.data.formats.unpack import unpacked_name
from trainer.data.splits import TRAIN
from trainer.errors import refuse
from trainer.wording import counted, quoted

CONLL = "CoNLL"
"""The `Table.separator` of such a file."""

_CONLLU = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_OWN_COLUMNS = re.compile(r"# global\.columns *= *(.+)")
_NO_WORD = re.compile(r"\d+[-.]\d+")
"""In CoNLL-U, a range such as `1-2` or an empty node such as `1.1`."""
_COMMENT = re.compile(r"#[^\t]* ")
_QUOTED = re.compile(r'"(?:[^"]|"")+"')
_MEMORY_PER_BYTE = 40


class _Line(NamedTuple):
    number: int
    text: str
    cells: list[str]


_Sentence = list[_Line]


def read_sentences(data: bytes, file: TableFile) -> Table | None:
    """Read CoNLL, or for `input` a text with a sentence on each line. None if it is a table."""
    name = unpacked_name(file.path.name).lower()
    if name.endswith(".csv"):
        return None
    file.check_memory(_MEMORY_PER_BYTE * len(data))
    blocks = list(_blocks(data.decode()))
    lines = [line for block in blocks for line in block]
    if not lines:
        return Table(file.path, {}, np.zeros(0, np.int64))
    if not is_conll(data, file.path):
        if name.endswith((".tsv", ".tab")) and (len(blocks) == 1 or _has_lists(lines)):
            return None
        if file.key == "input" and not _are_in_columns(blocks):
            file.notices.append(f"{file.path.name} was read as a sentence on each line.")
            return _table(file.path, {TEXT: [line.text for line in lines]}, lines, "")
    return _conll_table(blocks, file)


def _blocks(text: str) -> Iterator[_Sentence]:
    """Cut a text at its empty lines. With tabs between the cells, a word may hold spaces."""
    block: _Sentence = []
    for number, line in enumerate(f"{text}\n".split("\n"), start=1):
        line = line.removeprefix("\ufeff").rstrip(" \t")  # joined files have a mark each
        if not line.strip() or line.lstrip().startswith("-DOCSTART-"):
            if block:
                yield block
            block = []
        elif "\t" in line:
            block.append(_Line(number, line, [cell.strip(" ") for cell in line.split("\t")]))
        else:
            block.append(_Line(number, line, [cell for cell in line.split(" ") if cell]))


def _has_lists(lines: list[_Line]) -> bool:
    listing = sum(" " in line.cells[-1] or line.cells[-1].startswith("[") for line in lines)
    return 2 * listing > len(lines)


def _are_in_columns(blocks: list[_Sentence]) -> bool:
    """Whether the lines are lone words, or words with tags after a tab, and not sentences."""
    lines = [line for block in blocks for line in block if not _COMMENT.match(line.text)]
    if all(len(line.cells) == 1 for line in lines):
        return 1 < len(blocks) < len(lines)
    return all("\t" in line.text for line in lines)


def _conll_table(blocks: list[_Sentence], file: TableFile) -> Table:
    declared = _OWN_COLUMNS.fullmatch(blocks[0][0].text)
    if not (sentences := _without_comments(blocks)):
        return Table(file.path, {}, np.zeros(0, np.int64))
    first = sentences[0][0]
    names = declared[1].lower().split() if declared else _header(first, file)
    if names and not declared:
        sentences = [rest for rest in (sentences[0][1:], *sentences[1:]) if rest]
    if numbered := all(re.fullmatch(r"[01]([-.]\d+)?", s[0].cells[0]) for s in sentences):
        words = [[n for n in s if not _NO_WORD.fullmatch(n.cells[0])] for s in sentences]
        # With two columns, they may be words that are numbers, and their tags.
        has_ids = len(first.cells) > 2 or (len(first.cells) == 2 and _count_up(words))
        numbered = has_ids and all(n.cells[0].isdigit() for s in words for n in s)
        sentences = list(filter(None, words)) if numbered else sentences
    width = _check_widths(sentences, len(names), file)
    if not names:
        names = [f"column_{at + 1}" for at in range(width)]
        if numbered:
            names = list(_CONLLU) if width == len(_CONLLU) else ["id", "form", *names[2:]]
    columns = {}
    for at, name in enumerate(names):
        lists = _unquoted([[line.cells[at] for line in s] for s in sentences], file)
        columns[name] = [json.dumps(each, ensure_ascii=False) for each in lists]
    return _table(file.path, columns, [sentence[0] for sentence in sentences], CONLL)


def _count_up(sentences: list[_Sentence]) -> bool:
    """Whether the first cells number the lines of each sentence, from 0 or 1."""
    firsts = ([line.cells[0] for line in sentence] for sentence in sentences)
    return any(sentence[1:] for sentence in sentences) and all(
        any(cells == [str(at + start) for at in range(len(cells))] for start in (0, 1))
        for cells in firsts
    )


def _without_comments(blocks: list[_Sentence]) -> list[_Sentence]:
    """Drop the comments above each sentence. A line that has a tag is a word such as `#`."""
    endings = {
        (len(line.cells), line.cells[-1])
        for block in blocks
        for line in block
        if not _COMMENT.match(line.text)
    }
    width = max(endings, default=(0,))[0]

    def is_comment(line: _Line) -> bool:
        if not _COMMENT.match(line.text):
            return line.text == "#" and width > 1
        if len(line.cells) != width:
            return True
        is_hashtag = line.cells[0] != "#" and " " not in line.cells[0] and "=" not in line.text
        return not (is_hashtag or line.cells[-1] == "#" or (width, line.cells[-1]) in endings)

    firsts = (next((at for at, n in enumerate(b) if not is_comment(n)), len(b)) for b in blocks)
    return [block[at:] for block, at in zip(blocks, firsts, strict=True) if at < len(block)]


def _header(first: _Line, file: TableFile) -> list[str]:
    """The names in the first line, if it is a header."""
    cells, stated = first.cells, file.options.header
    names_words = any(is_one_of(cell, TOKENS) for cell in cells)
    names_tags = any(is_one_of(cell, (*TAGS, *file.expected)) for cell in cells[1:])
    if not (names_words and names_tags) and (stated == "auto" or file.key != TRAIN):
        return []
    if len(set(cells)) < len(cells):
        raise file.refuse("has two columns of one name. Give each its own name.")
    return cells if stated else []


def _check_widths(sentences: list[_Sentence], named: int, file: TableFile) -> int:
    """Return the number of columns, and refuse a line that has another."""
    widths = Counter(len(line.cells) for sentence in sentences for line in sentence)
    width = named or widths.most_common(1)[0][0]
    file.check_size(len(sentences), width)
    if odd := [line for sentence in sentences for line in sentence if len(line.cells) != width]:
        more = f" So it is with {counted(len(odd) - 1, 'more line')}." if odd[1:] else ""
        raise refuse(
            f"{file.path}, line {odd[0].number}",
            f"{quoted(odd[0].text)} has {counted(len(odd[0].cells), 'column')}, and not {width}."
            f"{more} Give each word a line with its tags, and end a sentence with an empty line.",
        )
    return width


def _unquoted(lists: list[list[str]], file: TableFile) -> list[list[str]]:
    """Undo the quoting of a spreadsheet or a CSV library, in which no quote stands bare."""
    with_quotes = [cell for each in lists for cell in each if '"' in cell]
    if not (file.options.quotes and with_quotes and all(map(_QUOTED.fullmatch, with_quotes))):
        return lists
    return [[c[1:-1].replace('""', '"') if '"' in c else c for c in each] for each in lists]


def _table(path: Path, cells: dict[str, list[str]], firsts: list[_Line], kind: str) -> Table:
    lines = np.array([line.number for line in firsts], np.int64)
    columns = {n: Column(path, n, pa.array(each, pa.string()), lines) for n, each in cells.items()}
    return Table(path, columns, lines, kind)
