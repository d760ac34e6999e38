"""The tokens of a few megabytes of documents: a header, an index of the documents, and tokens."""

import hashlib
import json
import string
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data.columns.tokenizers import Characters, Pretrained, code_points, pieces_of
from trainer.data.corpus.checked_file import CheckedFile
from trainer.data.formats.documents.stretches import Document, Stretch
from trainer.errors import refuse

DocumentTokenizer = Characters | Pretrained
Index = NDArray[np.void]

_INDEX = np.dtype(
    [("text", "<u8"), ("line", "<i8"), ("file", "<u4"), ("size", "<u4"), ("checksum", "<u4")]
)
"""Of each document: a hash that its copies share, its place, and its tokens' number and CRC."""
_LENGTH = 4
_LOWER_CASE = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
_SPACES = string.whitespace.encode()
_END_OF_CHARACTERS = np.zeros(1, np.uint8)
_COUNTED_AT_ONCE = 2**15


@dataclass(frozen=True)
class Header:
    documents: int
    tokens: int
    dtype: str
    empty: int
    """How many documents were skipped, as they have no text."""
    unknown: int
    """How many tokens a pretrained tokenizer does not know."""
    alphabet: str
    """Under `characters`, those that occur."""


class TokenFile:
    """Reads what `tokenize` made.

    Under `characters` it holds code points plus one, with 0 after each document. So it can be made
    before the alphabet is known, and serves any alphabet.
    """

    __slots__ = ("_dtype", "_index_at", "content", "documents", "paths")

    def __init__(self, content: CheckedFile, paths: Sequence[Path]) -> None:
        """`paths` are the files that the index refers to."""
        self.content, self.paths = content, paths
        self._index_at = _LENGTH + int.from_bytes(content.read(0, _LENGTH), "little")
        header = self.header()
        self.documents, self._dtype = header.documents, np.dtype(header.dtype)

    def header(self) -> Header:
        return Header(**json.loads(self.content.read(_LENGTH, self._index_at - _LENGTH)))

    def index(self, first: int = 0, most: int | None = None) -> Index:
        """The entries of the documents from `first` on."""
        count = min(self.documents - first, most or self.documents)
        offset = self._index_at + first * _INDEX.itemsize
        return np.frombuffer(self.content.read(offset, count * _INDEX.itemsize), _INDEX)

    def tokens(self, first: int, count: int) -> NDArray[Any]:
        each = self._dtype.itemsize
        offset = self._index_at + self.documents * _INDEX.itemsize + first * each
        return np.frombuffer(self.content.read(offset, count * each), self._dtype)


def tokenize(stretches: Iterable[tuple[int, Stretch]], tokenizer: DocumentTokenizer) -> bytes:
    """Make the content of a `TokenFile`. Each stretch comes with the number of its file."""
    entries, pieces, empty = [], [np.zeros(0, np.uint8)], 0
    for file, stretch in stretches:
        for document in stretch.documents():
            bare = document.utf8.translate(_LOWER_CASE, _SPACES)
            if not bare or not len(own := _encode(document, stretch.path, tokenizer)):
                empty += 1
                continue
            text = int.from_bytes(hashlib.sha256(bare).digest()[:8], "little")
            entries.append((text, document.line, file, len(own), zlib.crc32(own.data)))
            pieces.append(own)
    tokens = np.concatenate(pieces)
    largest = int(tokens.max(initial=0))
    tokens = tokens.astype(np.min_scalar_type(largest).newbyteorder("<"), copy=False)
    unknown, alphabet = 0, ""
    if isinstance(tokenizer, Characters):
        occurs = np.zeros(largest + 1, bool)
        for start in range(0, len(tokens), _COUNTED_AT_ONCE):  # an index takes 8 bytes
            occurs[tokens[start : start + _COUNTED_AT_ONCE].astype(np.intp)] = True
        alphabet = "".join(map(chr, np.flatnonzero(occurs[1:])))
    elif tokenizer.unknown is not None:
        unknown = int(np.count_nonzero(tokens == tokenizer.unknown))
    facts = Header(len(entries), len(tokens), tokens.dtype.str, empty, unknown, alphabet)
    header = json.dumps(asdict(facts)).encode()
    index = np.array(entries, _INDEX).tobytes()
    return b"".join([len(header).to_bytes(_LENGTH, "little"), header, index, tokens.data])


def stored_numbers(tokenizer: DocumentTokenizer) -> NDArray[np.int32] | None:
    """The token that each stored number stands for, if not itself. The last is for all higher."""
    if isinstance(tokenizer, Pretrained):
        return None
    numbers = tokenizer.numbers()
    # A model of running text has no end token, and knows only of lines that end.
    end = numbers.take(ord("\n"), mode="clip") if tokenizer.end is None else tokenizer.end
    return np.append(np.int32(end), numbers)


def _encode(document: Document, path: Path, tokenizer: DocumentTokenizer) -> NDArray[Any]:
    """A document's tokens, between the start and the end token unless it spells them itself."""
    try:
        text = document.utf8.decode()
    except UnicodeDecodeError:
        raise refuse(f"{path}, row {document.line}", "The text is not UTF-8.") from None
    if isinstance(tokenizer, Characters):
        points = np.frombuffer(document.utf8, np.uint8) if text.isascii() else code_points(text)
        return np.concatenate([points + 1, _END_OF_CHARACTERS[: document.closes]])
    tokens: list[int] = []
    for piece in pieces_of([text]):
        tokens += tokenizer.backend.encode_batch_fast([piece], add_special_tokens=False)[0].ids
    if tokens and document.opens and tokenizer.start not in (None, tokens[0]):
        tokens.insert(0, tokenizer.start)
    if tokens and document.closes and tokenizer.end not in (None, tokens[-1]):
        tokens.append(tokenizer.end)
    return np.array(tokens, np.uint32)
