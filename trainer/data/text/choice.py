"""The tokenizer that `data.tokenizer` names."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trainer.data.text.tokenizers import Characters, Pretrained, Tokenizer, Words
from trainer.errors import nearest, refuse
from trainer.hub import reading
from trainer.schema.data import TextSpec

_KEY = "data.tokenizer"
_OWN: dict[str, type[Characters | Words]] = {"characters": Characters, "words": Words}
# A lone tokenizer.json does not say which of its tokens have a role.
_SPELLINGS = {
    "pad": ("[PAD]", "<pad>"),
    "unk": ("[UNK]", "<unk>"),
    "eos": ("<|endoftext|>", "</s>", "<eos>"),
}


def make_tokenizer(spec: TextSpec, texts: Iterable[str]) -> Tokenizer:
    """`texts` are those of the training split."""
    name = spec.tokenizer
    if name == "auto":
        name = "words" if spec.label else "characters"
    if name in _OWN:
        return _OWN[name].fit(texts)
    meant = nearest(name, [*_OWN, "auto"])
    if meant and name.isalpha() and not Path(name).exists():
        raise refuse(_KEY, f'Did you mean "{meant}"? A name on the Hub is OWNER/NAME.')
    return _load(name)


def _load(name: str) -> Pretrained:
    with reading(_KEY, name, "tokenizer") as path:
        tokenizer, roles = _from_file(path) if Path(path).is_file() else _from_model(path)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        numbers = tokenizer.get_vocab().values()
    # transformers makes up an empty tokenizer for a folder that has none.
    if len(numbers) <= len(tokenizer.get_added_tokens_decoder()):
        raise refuse(_KEY, f"{name} has no vocabulary. Save its tokenizer there, or name another.")
    size = max(numbers) + 1
    padding = next(token for token in (roles["pad"], roles["eos"], size) if token is not None)
    return Pretrained(
        name=name,
        definition=tokenizer.to_str(),
        size=max(size, padding + 1),
        padding=padding,
        unknown=None if roles["unk"] == roles["eos"] else roles["unk"],
        end=roles["eos"],
    )


def _from_model(name: str) -> tuple[Any, dict[str, int | None]]:
    from transformers import AutoTokenizer

    loaded: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if not hasattr(loaded, "backend_tokenizer"):
        raise refuse(_KEY, f"{name} has no tokenizer.json, so it cannot be saved with the run.")
    roles = {role: getattr(loaded, f"{role}_token_id") for role in _SPELLINGS}
    return loaded.backend_tokenizer, roles


def _from_file(path: str) -> tuple[Any, dict[str, int | None]]:
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(path)
    known = tokenizer.get_vocab()
    return tokenizer, {
        role: next((known[text] for text in spellings if text in known), None)
        for role, spellings in _SPELLINGS.items()
    }
