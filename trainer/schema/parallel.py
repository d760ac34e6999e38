"""`parallel`: the workers, and how they divide the work."""

import math
from typing import Annotated, Any

from pydantic import AfterValidator, Field, model_validator

from trainer.layout.mesh import Mesh
from trainer.schema.base import Auto, Count, Natural, PathText, Role, Spec, Text

MAX_WORKERS_PER_HOST = 256
MAX_RANKS = 2**16

DEGREES = ("pipeline", "shard", "tensor")
_SERVES = {"shard_weights": "shard", "columns": "tensor", "rows": "tensor", "layers": "pipeline"}
Degree = Annotated[Count, Field(le=MAX_RANKS)]


def split_address(address: str) -> tuple[str, int]:
    """Parse `HOST:PORT`. Raises `ValueError`."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError("Expected HOST:PORT, such as node1:29400.")
    return host.strip("[]"), int(port)


def _checked_address(address: str) -> str:
    split_address(address)
    return address


class ParallelSpec(Spec):
    """`shard × tensor × pipeline` workers hold one copy of the model. The rest are replicas."""

    workers: Annotated[Degree, Role.NEUTRAL] = 1
    """Worker processes on each host, at most 256; if left out, enough for one copy of the model.
    Changes bits, unless `reproducible` is set."""

    shard: Degree = 1
    """Workers that each hold a slice of every tensor, and take a part of each batch."""

    shard_weights: bool = True
    """False shards the optimizer alone: weights and gradients are whole for the length of a step,
    which takes more memory and less traffic."""

    tensor: Degree = 1
    """Workers that each compute a part of every large layer, on the same examples."""

    columns: list[Text] = Field(default_factory=list)
    """For `tensor`: patterns of the dense layers whose outputs are divided, such as `*.query`.
    `decoder`, `gpt` and `mlp` need none."""

    rows: list[Text] = Field(default_factory=list)
    """For `tensor`: patterns of the dense layers that take those divided outputs."""

    pipeline: Degree = 1
    """Workers that each hold a stage: some consecutive layers."""

    layers: list[Text] = Field(default_factory=list)
    """For `pipeline`: patterns of the modules at which a stage may begin, such as `*.layers.*`.
    `decoder`, `gpt` and `mlp` need none."""

    nodes: Annotated[Count, Role.PLACEMENT] = 1
    """Hosts. Each runs the same command."""

    node_rank: Annotated[Natural | Auto, Role.PLACEMENT] = "auto"
    """This host's number. `auto`: 0 for the host that owns the rendezvous address."""

    rendezvous: Annotated[
        Annotated[str, AfterValidator(_checked_address)] | None, Role.PLACEMENT
    ] = None
    """`HOST:PORT` where the first host listens and the others join."""

    token_file: Annotated[PathText | None, Role.PLACEMENT] = None
    """A file with the secret that hosts need to join. Without it, `$TRAIN_TOKEN` is the secret."""

    reproducible: bool = False
    """Sum gradients in an order that ignores the number of workers. Needs `micro_batch_size`."""

    @model_validator(mode="before")
    @classmethod
    def _enough_workers(cls, values: Any) -> Any:
        if not isinstance(values, dict) or "workers" in values:
            return values
        nodes, *degrees = (values.get(name, 1) for name in ("nodes", *DEGREES))
        if not all(type(number) is int and number > 0 for number in (nodes, *degrees)):
            return values
        return values | {"workers": min(math.lcm(math.prod(degrees), nodes) // nodes, MAX_RANKS)}

    @property
    def ranks(self) -> int:
        return self.workers * self.nodes

    @property
    def ranks_per_copy(self) -> int:
        """The workers that hold one copy of the model. Above 1, it is sharded."""
        return self.shard * self.tensor * self.pipeline

    def idle_keys(self) -> dict[str, str]:
        """The keys that are set and have no effect, with the degree that each is for."""
        fields = type(self).model_fields
        return {
            key: degree
            for key, degree in _SERVES.items()
            if getattr(self, degree) == 1
            and getattr(self, key) != fields[key].get_default(call_default_factory=True)
        }

    def mesh(self) -> Mesh:
        replicas = max(1, self.ranks // self.ranks_per_copy)
        return Mesh(self.pipeline, replicas, self.shard, self.tensor)
