"""Finds the entities that tags mark, as the CoNLL evaluation script and seqeval do."""

import torch
from torch import Tensor

from trainer.signature import TagRole


def entity_counts(
    true: Tensor, predicted: Tensor, sentences: Tensor, shape: tuple[int, int]
) -> Tensor:
    """Count the entities that are rightly predicted, true and predicted.

    The arguments have an item for each word: the `TagRole.code` of its tags, and its sentence's
    number. The result is `[sentences, types, 3]`. The last type stands for all higher ones too.
    """
    (types, ends), (own_types, own_ends) = (
        _entities(each, sentences) for each in (true, predicted)
    )
    is_right = (ends >= 0) & (ends == own_ends) & (types == own_types)
    found = (types, is_right), (types, ends >= 0), (own_types, own_ends >= 0)
    return torch.stack([tally(sentences[at], kinds[at], shape) for kinds, at in found], dim=-1)


def tally(sentences: Tensor, kinds: Tensor, shape: tuple[int, int]) -> Tensor:
    """Count items by sentence and kind. The last kind stands for all higher ones too."""
    cells = sentences * shape[1] + kinds.clamp(max=shape[1] - 1)
    return cells.bincount(minlength=shape[0] * shape[1]).view(shape)


def _entities(codes: Tensor, sentences: Tensor) -> tuple[Tensor, Tensor]:
    """Each word's type, and where the entity ends that it begins, or else -1."""
    types, joins, is_open = TagRole.parts_of(codes)
    goes_on = torch.zeros_like(joins)
    alike = (types[1:] == types[:-1]) & (sentences[1:] == sentences[:-1])
    goes_on[1:] = alike & joins[1:] & is_open[:-1]
    inside, ends = types >= 0, torch.full_like(codes, -1)
    ends[inside & ~goes_on] = (inside & ~goes_on.roll(-1)).nonzero()[:, 0]
    return types, ends
