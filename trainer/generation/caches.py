"""Key-value caches: a model reads each token of a batch of texts once."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

CACHE_NAMES = ("cache", "past_key_values")
_PROBE_TOLERANCE = 1e-3


class CachedTexts(ABC):
    """A batch of texts that a model has read. They are padded on the left, so they end together."""

    def __init__(self, model: Any, vocabulary: int, device: torch.device) -> None:
        self._model, self._vocabulary, self._device = model, vocabulary, device
        self._real: Tensor | None = None

    @property
    def width(self) -> int:
        """The places that each text takes, with its padding."""
        return 0 if self._real is None else self._real.shape[1]

    def attend(self, sources: Sequence[Sequence[int]]) -> None:
        """Before the first tokens, read each text's `Order.source`, if the model has an encoder."""
        return

    def extend(self, texts: Sequence[Sequence[int]]) -> Tensor:
        """Add tokens to each text, and return the logits of the token that follows it."""
        length = max(map(len, texts))
        padded = [[-1] * (length - len(text)) + [*text] for text in texts]
        tokens = torch.tensor(padded, device=self._device)
        real = tokens >= 0
        self._real = real = real if self._real is None else torch.cat([self._real, real], dim=1)
        positions = (real.cumsum(dim=1)[:, -length:] - 1).clamp(min=0)
        return self._read(tokens.clamp(min=0), positions, real)[:, : self._vocabulary]

    def keep(self, texts: list[int]) -> None:
        """Drop all texts but these."""
        assert self._real is not None
        rows = torch.tensor(texts, device=self._device)
        self._real = self._real[rows]
        self._keep(rows)

    @abstractmethod
    def _read(self, tokens: Tensor, positions: Tensor, real: Tensor) -> Tensor:
        """Run the model on new tokens. `real` is false for padding, among the old ones too."""

    @abstractmethod
    def _keep(self, rows: Tensor) -> None: ...


class DecoderTexts(CachedTexts):
    """The cache of `model=decoder`, whose attention layers call `update`."""

    def __init__(self, model: Any, vocabulary: int, device: torch.device) -> None:
        super().__init__(model, vocabulary, device)
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def update(self, key: Tensor, value: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        """Add a layer's new keys and values, `[texts, heads, tokens, width]`, and return all."""
        if layer in self._layers:
            keys, values = self._layers[layer]
            key, value = torch.cat([keys, key], dim=2), torch.cat([values, value], dim=2)
        self._layers[layer] = key, value
        return key, value

    def _read(self, tokens: Tensor, positions: Tensor, real: Tensor) -> Tensor:
        places = torch.arange(real.shape[1], device=self._device)
        queries = places[-tokens.shape[1] :, None]
        # Padding sees itself, as attention to nothing is not a number.
        visible = (real[:, None, None] & (places <= queries)) | (places == queries)
        logits: Tensor = self._model.next_logits(tokens, positions, visible, self)
        return logits

    def _keep(self, rows: Tensor) -> None:
        self._layers = {
            at: (keys[rows], values[rows]) for at, (keys, values) in self._layers.items()
        }


class TransformersTexts(CachedTexts):
    """The cache of `model=huggingface`, which transformers makes to suit the architecture."""

    _cache: Any = None

    def _read(self, tokens: Tensor, positions: Tensor, real: Tensor) -> Tensor:
        forward = self._model.network.forward
        # Architectures differ in what they take, and in what they call their cache.
        offered = {"position_ids": positions, "logits_to_keep": 1}
        offered |= dict.fromkeys(CACHE_NAMES, self._cache)
        outputs = forward(
            self._model,
            input_ids=tokens,
            attention_mask=real.long(),
            use_cache=True,
            return_dict=True,
            **{name: offered[name] for name in offered.keys() & signature(forward).parameters},
        )
        self._cache = next((outputs[name] for name in CACHE_NAMES if name in [*outputs]), None)
        logits: Tensor = outputs.logits[:, -1]
        return logits

    def _keep(self, rows: Tensor) -> None:
        self._cache.reorder_cache(rows)


@torch.no_grad()
def cache_for(
    kind: str, model: nn.Module, vocabulary: int, device: torch.device
) -> Callable[[], CachedTexts] | None:
    """Return what starts a cache for a model of this `model.type`, or None if it has no cache."""
    if kind == "decoder":
        return partial(DecoderTexts, model, vocabulary, device)
    if kind != "huggingface":
        return None
    start = partial(TransformersTexts, model, vocabulary, device)
    return start if _agrees(start(), model, vocabulary, device) else None


def _agrees(texts: CachedTexts, model: nn.Module, vocabulary: int, device: torch.device) -> bool:
    """Try a cache on a padded text. Some architectures have none, or count padding as places."""
    first, second, third = (vocabulary * share // 4 for share in (1, 2, 3))
    expected = model(torch.tensor([[first, second]], dtype=torch.int32, device=device))[0, -1]
    try:
        texts.extend([[third, second, first], [first]])
        texts.keep([1])
        found = texts.extend([[second]])[0]
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        return False
    return bool((found - expected).abs().max() <= _PROBE_TOLERANCE * expected.std())
