"""From a sentence's words to tokens, with at least one for each word."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

from trainer.data.columns.tokenizers import Pretrained, load_pretrained
from trainer.data.saved import Saved

Pieces = list[list[int]]
"""The tokens of each word of a sentence."""

_RESERVED = 2
_MOST_TRAITS = 60_000
_STAND_IN = "_"
_DROPPED = {
    "\x01": r"\p{Cc}",
    "\u200b": r"\p{Cf}",
    "\ue000": r"\p{Co}",
    "\ufe0f": r"\p{Mn}",
    "\ufffd": "\ufffd",
    " ": r"\s",
}
"""Kinds of character that some tokenizers drop, each by an example."""


class WordTraits(Saved):
    """Three tokens for each word: itself, its shape such as `Xx`, and its last three letters.

    What training has only once is unknown, so that the model learns to tag new words too.
    """

    type: Literal["traits"] = "traits"
    traits: list[str]
    padding: ClassVar[int] = 0
    unknown: ClassVar[int] = 1

    @classmethod
    def fit(cls, sentences: Iterable[Sequence[str]]) -> Self:
        counts = Counter(t for words in sentences for word in words for t in _traits(word))
        commonest = sorted((-count, trait) for trait, count in counts.items() if count > 1)
        return cls(traits=[trait for _, trait in commonest[:_MOST_TRAITS]])

    @property
    def size(self) -> int:
        return _RESERVED + len(self.traits)

    def describe(self) -> str:
        return f"{len(self.traits):,} words, shapes and endings"

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {trait: number for number, trait in enumerate(self.traits, _RESERVED)}

    def pieces(self, words: Sequence[str]) -> Pieces:
        return [[self._numbers.get(t, self.unknown) for t in _traits(word)] for word in words]

    def decode(self, tokens: Sequence[int]) -> str:
        words = tokens[:: len(_traits(""))]
        return " ".join(self.traits[t - _RESERVED][1:] if t >= _RESERVED else "?" for t in words)

    def extended_by(self, new: Self) -> Self:
        return type(self)(traits=list(dict.fromkeys(self.traits + new.traits)))

    def token_names(self) -> list[Hashable]:
        return [(self.type, trait) for trait in (*range(_RESERVED), *self.traits)]


def _traits(word: str) -> tuple[str, str, str]:
    word = unicodedata.normalize("NFKC", word.strip())
    kinds = (
        "X" if c.isupper() else "x" if c.isalpha() else "0" if c.isdigit() else c for c in word
    )
    shape = re.sub(r"(.)\1+", r"\1", "".join(kinds))[:4]
    return f"w{word.lower()}", f"s{shape}", f"e{word.lower()[-3:]}"


def load_for_words(name: str) -> Pretrained:
    """Load a Hugging Face tokenizer, changed for words that come one by one.

    The changes are part of its definition, so an export has them too.
    """
    loaded = load_pretrained(name)
    definition, steps = json.loads(loaded.definition), list[dict[str, Any]]()
    byte_level = list(_nodes(definition["pre_tokenizer"], "ByteLevel"))
    if byte_level and not any(node["add_prefix_space"] for node in byte_level):
        # In pretraining a word came with the space before it. The flag would also put one
        # between the parts that an earlier step has cut a word into.
        steps.append({"type": "Prepend", "prepend": " "})
        for kind in ("ByteLevel", "RobertaProcessing"):
            for node in _nodes(definition["post_processor"], kind):
                node["add_prefix_space"] = True
    encode = loaded.backend.encode
    lost = [k for c, k in _DROPPED.items() if not encode([c], None, True, False).ids]
    if lost:
        pattern = {"Regex": rf"\A[{''.join(lost)}]+\z"}
        steps.insert(0, {"type": "Replace", "pattern": pattern, "content": _STAND_IN})
    if steps:
        own = [definition["normalizer"]] if definition["normalizer"] else []
        definition["normalizer"] = {"type": "Sequence", "normalizers": steps + own}
        for token in definition["added_tokens"]:
            token["normalized"] &= not token["special"]  # or "<pad>" would become " <pad>"
    return loaded.model_copy(update={"definition": json.dumps(definition, ensure_ascii=False)})


def _nodes(tree: Any, kind: str) -> Iterator[dict[str, Any]]:
    """The steps of one type in a part of a tokenizer's definition."""
    if isinstance(tree, dict) and tree.get("type") == kind:
        yield tree
    elif isinstance(tree, dict | list):
        for part in tree.values() if isinstance(tree, dict) else tree:
            yield from _nodes(part, kind)


class PretrainedPieces:
    """Cuts words as a Hugging Face tokenizer does under `is_split_into_words`."""

    def __init__(self, tokenizer: Pretrained) -> None:
        self._backend = tokenizer.for_plain_text()
        framed = self._backend.encode([_STAND_IN], is_pretokenized=True)
        own = [at for at, word in enumerate(framed.word_ids) if word is not None]
        start, end = (own[0], own[-1] + 1) if own else (len(framed.ids) // 2,) * 2
        self.frame: tuple[list[int], list[int]] = framed.ids[:start], framed.ids[end:]
        """The tokens before and after a text, such as `[CLS]` and `[SEP]`."""
        self._stand_in = framed.ids[start:end] or [tokenizer.unknown or 0]

    def pieces(self, words: Sequence[str]) -> Pieces:
        encoding = self._backend.encode(words, is_pretokenized=True, add_special_tokens=False)
        found: Pieces = [[] for _ in words]
        for token, word in zip(encoding.ids, encoding.word_ids, strict=True):
            found[word].append(token)
        return [tokens or self._stand_in for tokens in found]
