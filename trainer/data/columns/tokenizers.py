"""From text to token numbers and back. Each tokenizer is saved whole with its run."""

import hashlib
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import Field

from trainer import hub
from trainer.data.saved import Saved
from trainer.errors import nearest, refuse
from trainer.extras import require
from trainer.schema.data import TextSpec
from trainer.wording import printable

Tokens = NDArray[np.int32]
CutTokens = Iterator[tuple[Tokens, bool]]
"""Each text's tokens, and whether some were cut off."""

MAX_WORDS = 30_000
_TEXTS_AT_ONCE = 2**12
_RESERVED = 2
_PIECE_CHARACTERS = 2**18
# Signs, and the characters of scripts that are written without spaces, are words by themselves.
_LONE = r"[^\p{L}\p{N}\p{M}\s]|[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]"
# No common tokenizer joins a word to the space after it.
_SEAM = re.compile(r"(?<=\w)\s")


class _Fitted(Saved):
    """A vocabulary from the training text, after two tokens of our own."""

    padding: ClassVar[int] = 0
    unknown: ClassVar[int] = 1


class Characters(_Fitted):
    """A token for each character of the training text."""

    type: Literal["characters"] = "characters"
    alphabet: str = Field(min_length=1)
    end: Literal[0] | None = None
    """The token after each document. It is that of padding, which a language model never reads."""

    @property
    def start(self) -> int | None:
        """The token before a text. One document's end is the next one's start."""
        return self.end

    @classmethod
    def fit(cls, texts: Iterable[str]) -> Self:
        return cls(alphabet="".join(sorted(set(chain.from_iterable(texts)))))

    @property
    def size(self) -> int:
        return _RESERVED + len(self.alphabet)

    def describe(self) -> str:
        return f"{len(self.alphabet):,} characters"

    def numbers(self) -> Tokens:
        """Each code point's token. The last entry stands for all higher ones."""
        points = code_points(self.alphabet)
        numbers = np.full(points.max() + 2, self.unknown, dtype=np.int32)
        numbers[points] = np.arange(_RESERVED, self.size)
        return numbers

    def encode(self, blocks: Iterable[str]) -> Iterator[Tokens]:
        """The tokens of the running text that `blocks` make up, a part at a time."""
        numbers = self.numbers()
        return (numbers.take(code_points(piece), mode="clip") for piece in pieces_of(blocks))

    def encode_each(self, texts: Sequence[str], most: int) -> CutTokens:
        numbers = self.numbers()
        for text in texts:
            yield numbers.take(code_points(text[:most]), mode="clip"), len(text) > most

    def decode(self, tokens: Sequence[int]) -> str:
        spellings = "\N{REPLACEMENT CHARACTER}" * _RESERVED + self.alphabet
        return "".join(spellings[token] for token in tokens if token != self.end)

    def extended_by(self, new: Self) -> Self:
        return new.model_copy(
            update={"alphabet": "".join(dict.fromkeys(self.alphabet + new.alphabet))}
        )

    def token_names(self) -> list[Hashable]:
        return [(self.type, piece) for piece in (*range(_RESERVED), *self.alphabet)]


class Words(_Fitted):
    """A token for each common word. Case and spacing are lost, so it cannot write text."""

    type: Literal["words"] = "words"
    words: list[str] = Field(min_length=1)
    start: ClassVar[None] = None
    end: ClassVar[None] = None

    @classmethod
    def fit(cls, texts: Iterable[str]) -> Self:
        counts: Counter[str] = Counter()
        for batch in _batches(texts):
            words, times = _split_words(batch).flatten().value_counts().flatten()
            counts.update(dict(zip(words.to_pylist(), times.to_pylist(), strict=True)))
        commonest = sorted((-count, word) for word, count in counts.items())
        return cls(words=[word for _, word in commonest if word][:MAX_WORDS])

    @property
    def size(self) -> int:
        return _RESERVED + len(self.words)

    def describe(self) -> str:
        return f"{len(self.words):,} words"

    def encode_each(self, texts: Sequence[str], most: int) -> CutTokens:
        known = pa.array(self.words, pa.large_string())
        for batch in _batches(texts):
            split = _split_words(batch)
            found = pc.index_in(split.flatten(), known)
            tokens = found.fill_null(self.unknown - _RESERVED).to_numpy() + _RESERVED
            rows = np.split(tokens, split.offsets.to_numpy()[1:-1])
            for row, text in zip(rows, batch, strict=True):
                yield row[: most if text else 0], len(row) > most  # Arrow finds a word in no text

    def decode(self, tokens: Sequence[int]) -> str:
        return " ".join(self.words[t - _RESERVED] if t >= _RESERVED else "?" for t in tokens)

    def extended_by(self, new: Self) -> Self:
        return self.model_copy(
            update={"words": list(dict.fromkeys(self.words + new.words))[:MAX_WORDS]}
        )

    def token_names(self) -> list[Hashable]:
        return [(self.type, piece) for piece in (*range(_RESERVED), *self.words)]


class Pretrained(Saved):
    """A Hugging Face tokenizer."""

    type: Literal["pretrained"] = "pretrained"
    name: str
    definition: str
    """The content of a `tokenizer.json`."""
    size: int
    padding: int
    unknown: int | None
    end: int | None
    start: int | None = None
    """The token that the tokenizer puts before a text, if it puts any."""
    special: dict[str, str] = Field(default_factory=dict)
    """Its special tokens by role, as in `{"cls_token": "[CLS]"}`."""
    template: str | None = None
    """Its own chat template."""

    def describe(self) -> str:
        return f"{self.size:,} tokens of {printable(self.name)}"

    @property
    def backend(self) -> Any:
        """The library's tokenizer. It is shared, so its settings must stay as they are."""
        return _shared(self.definition)

    def for_plain_text(self) -> Any:
        """A copy of the library's tokenizer, which reads a "[PAD]" in a text as text."""
        tokenizer = parse_tokenizer(self.definition)
        tokenizer.encode_special_tokens = True
        return tokenizer

    # Texts are encoded one by one: a batch would start threads, and the supervisor forks.

    def encode(self, blocks: Iterable[str]) -> Iterator[Tokens]:
        pieces = (
            self.backend.encode(piece, add_special_tokens=False) for piece in pieces_of(blocks)
        )
        return (np.array(piece.ids, dtype=np.int32) for piece in pieces)

    def encode_each(self, texts: Sequence[str], most: int) -> CutTokens:
        """Tokenize each text, framed as in pretraining, such as by `[CLS]` and `[SEP]`."""
        tokenizer = self.for_plain_text()
        if most <= (frame := tokenizer.num_special_tokens_to_add(False)):
            raise refuse("data.context", f"The tokenizer's own {frame} tokens would fill it.")
        tokenizer.enable_truncation(most)
        for encoding in map(tokenizer.encode, texts):
            yield np.array(encoding.ids, dtype=np.int32), bool(encoding.overflowing)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.backend.decode(list(tokens)))

    def extended_by(self, new: Self) -> Self:
        return new

    def token_names(self) -> list[Hashable]:
        definition = hashlib.sha256(self.definition.encode()).digest()
        return [(definition, token) for token in range(self.size)]


Tokenizer = Annotated[Characters | Words | Pretrained, Field(discriminator="type")]
_KEY = "data.tokenizer"
_OWN: dict[str, type[Characters | Words]] = {"characters": Characters, "words": Words}
# A lone tokenizer.json does not say which of its tokens have a role.
_SPELLINGS = {
    "pad": ("[PAD]", "<pad>"),
    "unk": ("[UNK]", "<unk>"),
    "eos": ("<|endoftext|>", "</s>", "<eos>", "<|end_of_text|>", "<|eos|>", "[EOS]", "<EOS>"),
}


def parse_tokenizer(definition: str) -> Any:
    require(_KEY, "huggingface", "tokenizers")
    from tokenizers import Tokenizer

    try:
        return Tokenizer.from_str(definition)
    except Exception as error:  # It raises no narrower class.
        raise refuse(_KEY, f"The saved tokenizer is damaged: {error}") from None


_shared = lru_cache(maxsize=2)(parse_tokenizer)


def code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le"), dtype="<u4")


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    """Group texts into batches, as splitting takes many times their size in memory."""
    remaining = iter(texts)
    while batch := list(islice(remaining, _TEXTS_AT_ONCE)):
        yield batch


def _split_words(texts: Sequence[str]) -> pa.ListArray:
    plain = pc.utf8_lower(pc.utf8_normalize(pa.array(texts, pa.large_string()), "NFKC"))
    spaced = pc.replace_substring_regex(plain, _LONE, r" \0 ")
    return pc.utf8_split_whitespace(pc.utf8_trim_whitespace(spaced))


def pieces_of(blocks: Iterable[str]) -> Iterator[str]:
    """A long text in parts, as encoding takes many times a text's size in memory.

    They are the same parts wherever the blocks end.
    """
    text, start, longest = "", 0, 2 * _PIECE_CHARACTERS
    for block in chain(blocks, [None]):
        text, start = text[start:] + (block or ""), 0
        while len(text) - start > (0 if block is None else longest):
            seam = _SEAM.search(text, start + _PIECE_CHARACTERS, start + longest)
            end = seam.start() if seam else start + longest
            yield text[start:end]
            start = end


def make_tokenizer(spec: TextSpec, texts: Iterable[str]) -> Tokenizer:
    """Fit or load the tokenizer that `data.tokenizer` names. `texts` are the training split."""
    name = spec.tokenizer
    if name == "auto":
        name = "characters" if spec.running else "words"
    if name in _OWN:
        return _OWN[name].fit(texts)
    meant = nearest(name, [*_OWN, "auto"])
    if meant and name.isalpha() and not Path(name).exists():
        raise refuse(_KEY, f'Did you mean "{meant}"? A name on the Hub is OWNER/NAME.')
    return load_pretrained(name)


def load_pretrained(name: str) -> Pretrained:
    """Load a Hugging Face tokenizer by name, or from a folder or a `tokenizer.json`."""
    with hub.reading(_KEY, name, "tokenizer") as path:
        tokenizer, roles, settings = (_from_file if Path(path).is_file() else _from_model)(path)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        numbers = tokenizer.get_vocab().values()
    # transformers makes up an empty tokenizer for a folder that has none.
    if len(numbers) <= len(tokenizer.get_added_tokens_decoder()):
        raise refuse(_KEY, f"{name} has no vocabulary. Save its tokenizer there, or name another.")
    size = max(numbers) + 1
    start, end = _frame(tokenizer)
    padding = next(token for token in (roles["pad"], roles["eos"], size) if token is not None)
    return Pretrained(
        name=name,
        definition=tokenizer.to_str(),
        size=max(size, padding + 1),
        padding=padding,
        unknown=None if roles["unk"] == roles["eos"] else roles["unk"],
        end=end if roles["eos"] is None else roles["eos"],
        start=start,
        **settings,
    )


def _frame(tokenizer: Any) -> tuple[int | None, int | None]:
    """The tokens that a tokenizer puts before and after a text."""
    if not tokenizer.num_special_tokens_to_add(False):
        return None, None
    # A token of its own is a text that any tokenizer can encode.
    encoding = tokenizer.encode(tokenizer.id_to_token(max(tokenizer.get_vocab().values())))
    first, last = (encoding.ids[at] if encoding.special_tokens_mask[at] else None for at in (0, -1))
    return first, last


def _from_model(name: str) -> tuple[Any, dict[str, int | None], dict[str, Any]]:
    from transformers import AutoTokenizer

    loaded: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if not hasattr(loaded, "backend_tokenizer"):
        raise refuse(_KEY, f"{name} has no tokenizer.json, so it cannot be saved with the run.")
    roles = {role: getattr(loaded, f"{role}_token_id") for role in _SPELLINGS}
    special = {role: t for role, t in loaded.special_tokens_map.items() if isinstance(t, str)}
    template = loaded.chat_template
    template = template.get("default") if isinstance(template, dict) else template
    return loaded.backend_tokenizer, roles, {"special": special, "template": template}


def _from_file(path: str) -> tuple[Any, dict[str, int | None], dict[str, Any]]:
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(path)
    known = tokenizer.get_vocab()
    roles = {
        role: next((known[text] for text in spellings if text in known), None)
        for role, spellings in _SPELLINGS.items()
    }
    return tokenizer, roles, {}
