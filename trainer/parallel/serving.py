"""Runs a sharded model for inference: rank 0 calls it, and the other ranks serve those calls."""

from collections.abc import Mapping

import torch
from torch import Tensor

from trainer.distributed.collectives import broadcast_tensors
from trainer.distributed.group import Group
from trainer.parallel.network import Network
from trainer.parallel.partition import Partition
from trainer.parallel.relay import Relay
from trainer.runtime.calling import Inputs, Outputs, inputs_of, map_tensors, tensors_in

_CPU = torch.device("cpu")


class Serving:
    """One rank's part in calls of a sharded model."""

    def __init__(
        self, partition: Partition, slices: Mapping[str, Tensor], group: Group, device: torch.device
    ) -> None:
        """A collective. `slices` are this rank's, by the names of the `state_dict`."""
        self._device = device
        self._divides_batches = True
        self._relay = Relay(partition.mesh, group.rank, device)
        self._relay.bind(group)
        self._network = Network(partition, self._relay, device, shard_weights=True)
        self._network.point_at({name: tensor.to(device) for name, tensor in slices.items()})

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Outputs:
        """Call the model from rank 0, as if it were whole."""
        inputs = inputs_of(args, kwargs)
        if not len(tensors_in(inputs)[0]):
            one = map_tensors(lambda tensor: tensor.new_ones(1, *tensor.shape[1:]), inputs)
            return map_tensors(lambda out: out[:0] if out.ndim else out, self._compute(one))
        return self._compute(inputs)

    def serve(self) -> None:
        """Take part in rank 0's calls until the group breaks."""
        while True:
            self._compute(None)

    def _compute(self, given: Inputs | None) -> Outputs:
        relay, device = self._relay, self._device
        inputs = broadcast_tensors(relay.group, map_tensors(Tensor.cpu, given), 0, _CPU)
        count = len(tensors_in(inputs)[0])
        share = -(-count // relay.mesh.batch_parts)

        def joined(part: Tensor) -> Tensor:
            return relay.along("replicas", "shard").gather(part).flatten(0, 1)[:count].to(device)

        if self._divides_batches:
            rows = (relay.mesh.batch_part(relay.rank) * share + torch.arange(share)) % count
            outputs = self._network.infer(map_tensors(lambda t: t[rows].to(device), inputs))
            if all(output.shape[:1] == (share,) for output in tensors_in(outputs)):
                return map_tensors(joined, outputs)
            # An output such as a mean over the batch cannot be put together from parts.
            self._divides_batches = False
        return self._network.infer(map_tensors(lambda tensor: tensor.to(device), inputs))
