"""Plain JSON between ranks. torch's own object collectives would unpickle."""

import json
from typing import Any

import torch
from torch import Tensor

from trainer.runtime.group import Group


def announce(group: Group, value: Any, source: int = 0) -> Any:
    """The `value` of rank `source`, on every rank."""
    if group.size == 1:
        return value
    text = _encode(value if group.rank == source else None)
    length = torch.tensor(len(text))
    group.broadcast(length, source)
    text = text if group.rank == source else text.new_empty(int(length))
    group.broadcast(text, source)
    return _decode(text)


def poll(group: Group, value: Any) -> list[Any]:
    """Every rank's `value`, in rank order."""
    text = _encode(value)
    lengths = [length for (length,) in group.share([len(text)])]
    texts = group.gather(torch.cat([text, text.new_zeros(max(lengths) - len(text))]))
    return [_decode(text[:length]) for text, length in zip(texts, lengths, strict=True)]


def tell(group: Group, value: Any, rank: int) -> None:
    text = _encode(value)
    group.send(torch.tensor([len(text)]), rank)
    group.send(text, rank)


def hear(group: Group, rank: int) -> Any:
    group.receive(length := torch.tensor([0]), rank)
    group.receive(text := torch.empty(int(length), dtype=torch.uint8), rank)
    return _decode(text)


def raw(tensor: Tensor) -> Tensor:
    """A contiguous tensor's memory as bytes, which every backend can send."""
    return tensor.detach().view(-1).view(torch.uint8)


def _encode(value: Any) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def _decode(text: Tensor) -> Any:
    return json.loads(text.numpy().tobytes())
