"""Chooses the tokenizer, the template and the context for a new run's conversations."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from trainer.data.columns.chat import ChatFeatures, ChatModel
from trainer.data.columns.chat_template import ChatTemplate, load_template
from trainer.data.columns.chat_tokens import END_OF_TEXT
from trainer.data.columns.tokenizers import Characters, Pretrained, load_pretrained
from trainer.data.formats.conversations import Conversation, Malformed
from trainer.errors import nearest, refuse
from trainer.schema.data import ChatSpec

_SHORTEST_ROW = 256
_NEVER_CUT = 1024
_LONGEST_ROW = 8192
_SHARE_WHOLE = 0.99


def choose_encoding(
    spec: ChatSpec, model: ChatModel, conversations: Iterable[Conversation], system: str | None
) -> tuple[Characters | Pretrained, ChatTemplate]:
    """The tokenizer and the template. `system` is for conversations that have none."""
    earlier = getattr(model.earlier, "tokenizer", None)
    name = model.name if spec.tokenizer == "auto" else spec.tokenizer
    tokenizer: Pretrained | None = None
    if spec.tokenizer == "auto" and isinstance(earlier, Pretrained):
        tokenizer = earlier
    elif name and name != "characters":
        meant = nearest(name, ["characters", "auto"]) if name == spec.tokenizer else None
        if meant and name.isalpha() and not Path(name).exists():
            raise refuse("data.tokenizer", f'Did you mean "{meant}"?')
        tokenizer = load_pretrained(name)
    template = _template(spec, model, tokenizer, name)
    template = template.with_default_system(system) if system else template
    if tokenizer:
        return tokenizer, template
    letters = Characters.fit(_texts(template, conversations)).model_copy(update={"end": 0})
    return earlier.extended_by(letters) if isinstance(earlier, Characters) else letters, template


def choose_context(spec: ChatSpec, model: ChatModel, sizes: list[int]) -> int:
    """The length of a row, for training conversations of so many tokens."""
    if spec.context != "auto":
        return spec.context
    if model.longest and model.fixed_length:
        return model.longest
    usual = int(np.quantile(sizes, _SHARE_WHOLE, method="higher"))
    needed = max(_SHORTEST_ROW, usual, min(max(sizes), _NEVER_CUT))
    return min(1 << (needed - 1).bit_length(), _LONGEST_ROW, model.longest or _LONGEST_ROW)


def _template(
    spec: ChatSpec, model: ChatModel, tokenizer: Pretrained | None, name: str | None
) -> ChatTemplate:
    own, special = None, {"eos_token": END_OF_TEXT}
    if isinstance(model.earlier, ChatFeatures) and spec.tokenizer == "auto":
        own = model.earlier.template
        special = own.special
    elif tokenizer and name and not Path(name).is_file():
        own, special = load_template("data.tokenizer", name)
    elif tokenizer:
        special = _spelled(tokenizer)
    if spec.template not in ("auto", "plain"):
        return ChatTemplate.of_file(Path(spec.template), special)
    if own and spec.template == "auto":
        return own
    if tokenizer:  # a start token only where the tokenizer itself writes one
        special = {r: text for r, text in special.items() if r != "bos_token"} | _spelled(tokenizer)
    if "eos_token" not in special:
        reason = "It has no end-of-text token, so an answer could not end. Name another."
        raise refuse("data.tokenizer", reason)
    return ChatTemplate.plain(special)


def _spelled(tokenizer: Pretrained) -> dict[str, str]:
    roles = {"bos_token": tokenizer.start, "eos_token": tokenizer.end}
    return {role: tokenizer.backend.id_to_token(at) for role, at in roles.items() if at is not None}


def _texts(template: ChatTemplate, conversations: Iterable[Conversation]) -> Iterator[str]:
    yield "\n"  # an alphabet is never empty
    for conversation in conversations:
        with suppress(Malformed):  # it is refused with its line, once it is encoded
            yield template.render(conversation, generation_prompt=True)
