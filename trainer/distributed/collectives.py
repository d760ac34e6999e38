"""Collectives for JSON values, and for tensors of shapes that only the sender knows.

torch's own object collectives would unpickle.
"""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trainer.distributed.group import Group


def broadcast_json(group: Group, value: Any, source: int = 0) -> Any:
    """Broadcast the JSON `value` of rank `source`."""
    if group.size == 1:
        return value
    text = _encode(value if group.rank == source else None)
    length = torch.tensor(len(text))
    group.broadcast(length, source)
    text = text if group.rank == source else text.new_empty(int(length))
    group.broadcast(text, source)
    return _decode(text)


def gather_json(group: Group, value: Any) -> list[Any]:
    """Gather every rank's JSON `value`, in rank order."""
    text = _encode(value)
    lengths = [length for (length,) in group.gather_ints([len(text)])]
    texts = group.gather(torch.cat([text, text.new_zeros(max(lengths) - len(text))]))
    return [_decode(text[:length]) for text, length in zip(texts, lengths, strict=True)]


def send_json(group: Group, value: Any, rank: int) -> None:
    """Send a JSON value to `rank`."""
    text = _encode(value)
    group.send(torch.tensor([len(text)]), rank)
    group.send(text, rank)


def receive_json(group: Group, rank: int) -> Any:
    """Receive a JSON value from `rank`."""
    group.receive(length := torch.tensor([0]), rank)
    group.receive(text := torch.empty(int(length), dtype=torch.uint8), rank)
    return _decode(text)


def as_bytes(tensor: Tensor) -> Tensor:
    """View a contiguous tensor's memory as bytes, which every backend can send."""
    return tensor.detach().view(-1).view(torch.uint8)


def _encode(value: Any) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def _decode(text: Tensor) -> Any:
    return json.loads(text.numpy().tobytes())


def describe_tensor(tensor: Tensor) -> list[Any]:
    """Describe a tensor's dtype and shape as JSON."""
    return [str(tensor.dtype).removeprefix("torch."), list(tensor.shape)]


def empty_as_described(form: list[Any], device: torch.device) -> Tensor:
    """Allocate a tensor from what `describe_tensor` returned."""
    return torch.empty(form[1], dtype=getattr(torch, form[0]), device=device)


def broadcast_tensors(group: Group, tensors: Any, source: int, device: torch.device) -> Any:
    """Give every rank the tensor, or the tuple or mapping of tensors, that `source` has."""
    if group.size == 1:
        return tensors
    named: dict[str, Tensor] = {}
    kind = "mapping" if isinstance(tensors, Mapping) else type(tensors).__name__
    if group.rank == source:
        several = [tensors] if isinstance(tensors, Tensor) else tensors
        items = tensors.items() if kind == "mapping" else enumerate(several)
        named = {str(name): t.contiguous() for name, t in items if isinstance(t, Tensor)}
    kind, forms = broadcast_json(
        group, [kind, [(n, describe_tensor(t)) for n, t in named.items()]], source
    )
    if group.rank != source:
        named = {name: empty_as_described(form, device) for name, form in forms}
    for tensor in named.values():
        group.broadcast(as_bytes(tensor), source)
    if kind == "mapping":
        return named
    return named["0"] if kind == "Tensor" else tuple(named.values())
