"""Threads for ranks, any of which can die between two transfers, and a state for them to hold."""

import math
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from trainer.checkpoint.format.regions import whole
from trainer.checkpoint.format.streaming import ReadTarget
from trainer.distributed.group import Group, GroupBrokenError
from trainer.layout.placement import Cut, Layout, Placement, shape_of


class Died(BaseException):
    pass


class Wires:
    def __init__(self, lives):
        self.lives = dict(lives)
        """By rank, how many transfers it lives to make."""
        self.broken = threading.Event()
        self._queues = {}

    def put(self, rank, line, value):
        self._age(rank)
        self._queues.setdefault(line, queue.SimpleQueue()).put(value)

    def get(self, rank, line):
        self._age(rank)
        waiting = self._queues.setdefault(line, queue.SimpleQueue())
        for _ in range(3000):
            broken = self.broken.is_set()
            try:
                return waiting.get(timeout=0 if broken else 0.02)
            except queue.Empty:
                if broken:
                    break
        raise GroupBrokenError("interrupted")

    def _age(self, rank):
        self.lives[rank] = self.lives.get(rank, math.inf) - 1
        if self.lives[rank] < 0:
            raise Died


class Threads(Group):
    """It is its rank's mail too."""

    def __init__(self, wires, members, own):
        self.rank, self.size = members.index(own), len(members)
        self._wires, self._members, self._own = wires, members, own

    def send(self, tensor, rank):
        self._wires.put(self._own, (self._members, self.rank, rank), tensor.clone())

    def receive(self, tensor, rank):
        tensor.copy_(self._wires.get(self._own, (self._members, rank, self.rank)))

    def broadcast(self, tensor, source):
        if self.rank != source:
            self.receive(tensor, source)
            return
        for rank in sorted(set(range(self.size)) - {source}):
            self.send(tensor, rank)

    def gather(self, tensor):
        stacked = torch.stack([tensor] * self.size)
        for rank, row in enumerate(stacked):
            self.broadcast(row, rank)
        return stacked

    def subgroup(self, ranks):
        return Threads(self._wires, tuple(ranks), self._own)

    def post(self, topic, value):
        self._wires.put(self._own, topic, value)

    def collect(self, topic):
        return [self._wires.get(self._own, topic) for _ in range(self.size - 1)]


def together(size, act, lives=()):
    """What `act(group)` returns or raises on each rank."""
    wires = Wires(lives)

    def live(rank):
        try:
            return act(Threads(wires, tuple(range(size)), rank))
        except (Died, GroupBrokenError) as error:
            wires.broken.set()
            return error
        except Exception as error:
            return error  # the others may be about to raise it too

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(live, range(size)))


def whole_state(seed):
    """Sizes that divide badly, a tie, a fused layer, a scalar and a tensor of no values."""
    generator = torch.Generator().manual_seed(seed)
    shapes = {"embed": (13, 4), "fused": (12, 5), "out": (7, 6), "bias": (1,), "none": (0, 3)}
    tensors = {"guard/mean": torch.tensor(seed)}
    for prefix, dtype in [("model/", torch.float32), ("optimizer/moment/", torch.bfloat16)]:
        for name, shape in shapes.items():
            tensors[prefix + name] = torch.randn(shape, generator=generator).to(dtype)
    return tensors | {"model/head": tensors["model/embed"]}


def layout_on(mesh):
    last, rows = mesh.pipeline - 1, Cut("shard", 0)
    ends = tuple(sorted({0, last}))
    ways = {
        "embed": ((rows,), ends),
        "head": ((rows,), ends),
        "fused": ((Cut("tensor", 0, sections=3), rows), (0,)),
        "out": ((Cut("tensor", 1), rows), (last,)),
        "bias": ((rows,), (last,)),
        "none": ((rows,), (0,)),
        "mean": ((), None),
    }
    return Layout(
        mesh,
        {
            name: Placement(tuple(tensor.shape), *ways[name.rpartition("/")[2]])
            for name, tensor in whole_state(0).items()
        },
    )


def slices_of(tensors, layout, rank):
    slices = {}
    for name, tensor in tensors.items():
        if (region := layout.placements[name].region(layout.mesh, rank)) is not None:
            slices[name] = tensor.new_zeros(shape_of(region))
            ReadTarget(region, slices[name]).take(whole(tensor.shape), tensor)
    return slices | ({"model/head": slices["model/embed"]} if "model/head" in slices else {})
