"""A split model in use: rank 0 calls it as one function, and the other ranks serve those calls."""

from collections.abc import Mapping

import torch
from torch import Tensor

from trainer.parallel.network import Network
from trainer.parallel.partition import Partition
from trainer.parallel.relay import Relay
from trainer.runtime.group import Group
from trainer.runtime.talk import announce, raw


class Serving:
    def __init__(
        self, partition: Partition, slices: Mapping[str, Tensor], group: Group, device: torch.device
    ) -> None:
        """Collective. `slices` are this rank's, by the names of the `state_dict`."""
        self._example = partition.anatomy.example
        self._device = device
        self._relay = Relay(partition.mesh, group.rank, device)
        self._relay.bind(group)
        self._network = Network(partition, self._relay, device, shard_weights=True)
        self._network.point_at({name: tensor.to(device) for name, tensor in slices.items()})

    def forward(self, inputs: Tensor) -> Tensor:
        if not len(inputs):
            return self.forward(self._example)[:0]
        announce(self._relay.group, list(inputs.shape))
        return self._compute(inputs.to(self._example).contiguous()).to(self._device)

    def serve(self) -> None:
        """Until the group breaks."""
        while True:
            self._compute(self._example.new_empty(announce(self._relay.group, None)))

    def _compute(self, inputs: Tensor) -> Tensor:
        relay, count = self._relay, len(inputs)
        relay.group.broadcast(raw(inputs), 0)
        share = -(-count // relay.mesh.batch_parts)
        rows = (relay.mesh.batch_part(relay.rank) * share + torch.arange(share)) % count
        outputs = self._network.infer(inputs[rows].to(self._device))
        return relay.along("replicas", "shard").gather(outputs).flatten(0, 1)[:count]
