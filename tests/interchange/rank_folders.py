"""Folders of `rank_N/` and their strategy files, cut and encoded without the product's code."""

import json
import math
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from tests.interchange.ckpt_bytes import entry, sized, varint

NAME = "net-3_20.ckpt"


@dataclass
class Cut:
    matrix: list
    tensor_map: list
    shard: int = 0
    rows: tuple = ()
    stage: int = 0
    field: int = 0
    first_rows: tuple | None = None

    @property
    def tops(self):
        return list(self.first_rows or accumulate(self.rows, initial=0))[: len(self.rows)]

    def part(self, rank):
        coordinates = np.unravel_index(rank, self.matrix)[::-1]
        return tuple(None if axis == -1 else coordinates[axis] for axis in self.tensor_map)

    def slice_of(self, whole, rank):
        """A rank's slice, and a key that its copies share."""
        part = self.part(rank)
        for dimension, (axis, index) in enumerate(zip(self.tensor_map, part, strict=True)):
            if dimension == 0 and self.rows:
                whole = whole[self.tops[index] :][: self.rows[index]]
            elif axis != -1:
                whole = np.split(whole, self.matrix[::-1][axis], dimension)[index]
        if not self.shard:
            return whole, part
        sharers = [each for each in range(math.prod(self.matrix)) if self.part(each) == part]
        size = len(sharers) if self.shard == -1 else self.shard
        piece = sharers.index(rank) % size
        return np.split(whole, size)[piece], (part, piece)


def number(field, value):
    return bytes([field * 8]) + varint(value)


def numbers(field, values):
    return sized(field, b"".join(number(1, value) for value in values))


def strategy_bytes(cuts, stage=0, more=b""):
    """`more` is added to each layout."""
    operator = sized(1, b"op") + sized(2, number(1, stage) + sized(2, number(1, 1)))
    content = number(1, 1) + sized(2, operator)
    for name, cut in cuts.items():
        layout = numbers(1, cut.matrix) + numbers(2, cut.tensor_map)
        layout += numbers(3, cut.rows) + numbers(4, cut.tops) + number(5, cut.field)
        layout += number(6, bool(cut.shard)) + number(7, cut.shard) + more
        content += sized(3, sized(1, name.encode()) + sized(2, layout))
    return content


def strategy_json(cuts, shapes, stage=0):
    layouts = {
        name: {
            "dev_matrix": cut.matrix,
            "tensor_map": cut.tensor_map,
            "field": cut.field,
            "opt_weight_shard_step": int(bool(cut.shard)),
            "opt_weight_shard_size": cut.shard,
            "tensor_shape": shapes[name],
            **({"param_split_shape": cut.rows, "indices_offset": cut.tops} if cut.rows else {}),
        }
        for name, cut in cuts.items()
    }
    operators = {"op": {"stage": stage, "parallel_strategy": [[1]]}}
    file = {"current_stage": 1, "parallel_strategy_item": operators}
    return json.dumps(file | {"parallel_layout_item": layouts}).encode()


def ckpt(tensors):
    return b"".join(
        entry(name, [0], "str", each.encode("utf-32-le"))
        if isinstance(each, str)
        else entry(name, each.shape, each.dtype.name.title().replace("Ui", "UI"), each.tobytes())
        for name, each in tensors.items()
    )


def deal(wholes, cuts, thinning=None):
    """Each rank's tensors. With `thinning`, a generator, each slice goes to one rank only."""
    size = math.prod(next(iter(cuts.values())).matrix)
    ranks = [{} for _ in range(size * (1 + max(cut.stage for cut in cuts.values())))]
    for name, whole in wholes.items():
        if (cut := cuts.get(name)) is None:
            for tensors in ranks:
                tensors[name] = whole
            continue
        seen = set()
        for rank in thinning.permutation(size) if thinning else range(size):
            part, key = cut.slice_of(whole, rank)
            if part.size and not (thinning and key in seen):
                ranks[cut.stage * size + rank][name] = part
            seen.add(key)
    return ranks


def save(folder, ranks, name=NAME, encode=ckpt):
    """Write the files of a list of ranks, where None is one that saved nothing."""
    for rank, tensors in enumerate(ranks):
        if tensors is not None:
            (folder / f"rank_{rank}").mkdir(parents=True, exist_ok=True)
            (folder / f"rank_{rank}" / name).write_bytes(encode(tensors))
    return folder


def bits(tensors):
    arrays = {name: np.asarray(tensor) for name, tensor in tensors.items()}
    return {name: (each.dtype, each.shape, each.tobytes()) for name, each in arrays.items()}
