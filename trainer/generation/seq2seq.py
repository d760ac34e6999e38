"""What writing with an encoder-decoder needs: its prompts, and its cache."""

from collections.abc import Sequence
from inspect import signature
from typing import Any, Literal, cast

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainer.data import Preprocessing
from trainer.data.columns.seq2seq import Seq2SeqFeatures
from trainer.data.formats.conversations import Conversation, Malformed
from trainer.data.formats.seq2seq_table import filled
from trainer.generation.caches import CACHE_NAMES, TransformersTexts
from trainer.generation.prompts import Prompt, Prompter
from trainer.models.huggingface.seq2seq import encoder_arguments
from trainer.wording import quoted


def prompter_for(fitted: Preprocessing) -> Prompter:
    """The prompter of a run whose task generates."""
    is_seq2seq = isinstance(fitted.features, Seq2SeqFeatures)
    return Seq2SeqPrompter(fitted) if is_seq2seq else Prompter(fitted)


class Seq2SeqPrompter(Prompter):
    """`data.prompt` is its template, and a conversation is one message that has been through it."""

    template = None
    takes_messages = True
    keeps = "first"
    temperature = 0.0

    def __init__(self, fitted: Preprocessing) -> None:
        super().__init__(fitted)
        self.features = cast(Seq2SeqFeatures, fitted.features)
        self.starts: list[int] = fitted.blueprint["starts"]
        """The tokens that the decoder reads before it writes."""
        self.answer_window, self.window = self.window, self.features.context

    @property
    def chat(self) -> Any:
        return self.features

    def applies_template(self, text: str, setting: Literal["auto"] | bool) -> bool:
        return bool(setting)

    def asking(self, text: str) -> Conversation:
        if not text.strip():
            raise Malformed("It is empty.")
        template = self.features.prompt
        if (whole := filled(template, text) if template else text) is None:
            raise Malformed(
                f"The run's prompt, {quoted(str(template))}, has several columns. Give them in a "
                "row, or give the whole text with generate.template=false."
            )
        return Conversation.of_text(whole)

    def ends_of(self, prompt: Prompt) -> frozenset[int]:
        return frozenset(self.ends)

    def encode(self, given: str | Conversation, today: bool = False) -> Prompt:
        text = given if isinstance(given, str) else given.text
        return Prompt(self.features.prompt_tokens(text.strip()).tolist(), is_chat=True)


class EncoderDecoderTexts(TransformersTexts):
    """Answers under way, beside the encoder's states of their prompts."""

    def attend(self, sources: Sequence[Sequence[int]]) -> None:
        rows = [torch.tensor(tokens, device=self._device) for tokens in sources]
        given = encoder_arguments(pad_sequence(rows, batch_first=True, padding_value=-1))
        self._encoded = self._model.get_encoder()(**given, return_dict=True)
        self._mask = given["attention_mask"]

    def _read(self, tokens: Tensor, positions: Tensor, real: Tensor) -> Tensor:
        forward = self._model.network.forward
        name = next(name for name in CACHE_NAMES if name in signature(forward).parameters)
        # All answers start together, so none has padding.
        outputs = forward(
            self._model,
            encoder_outputs=self._encoded,
            attention_mask=self._mask,
            decoder_input_ids=tokens,
            use_cache=True,
            return_dict=True,
            **{name: self._cache},
        )
        self._cache = outputs[name]
        logits: Tensor = outputs.logits[:, -1]
        return logits

    def _keep(self, rows: Tensor) -> None:
        super()._keep(rows)
        self._encoded.last_hidden_state = self._encoded.last_hidden_state[rows]
        self._mask = self._mask[rows]
