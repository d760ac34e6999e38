"""One rank's part of a model, on DTensor's tensor parallelism and FSDP2.

It owns no weights. torch's wrappers are pointed at plain local tensors, which is all that the
update, the checkpoints and recovery see.
"""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from trainer.distributed.collectives import (
    broadcast_tensors,
    describe_tensor,
    empty_as_described,
    receive_json,
    send_json,
)
from trainer.engine.lookups import sparse_tables
from trainer.parallel.lookups import ShardedLookups
from trainer.parallel.meta_model import zeros_view
from trainer.parallel.partition import Partition
from trainer.parallel.relay import Relay, sendable
from trainer.parallel.stage import Stage
from trainer.runtime.calling import Inputs, Outputs, map_tensors


class Network:
    """The module that computes on one rank of a sharded model."""

    def __init__(
        self, partition: Partition, relay: Relay, device: torch.device, shard_weights: bool
    ) -> None:
        self._partition = partition
        self._relay = relay
        self._device = device
        self.model = model = copy.deepcopy(partition.structure.meta_model.initial.model)
        self._held = partition.held(relay.place.pipeline)
        self._buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
        for name in self._buffers:
            self._put(name, model.get_buffer(name).to(device))
        for name, parameter in list(model.named_parameters(remove_duplicate=False)):
            if name not in self._held:
                self._put(name, nn.Parameter(zeros_view(parameter, device), requires_grad=False))
        tables = {n: layer for n, layer in sparse_tables(model).items() if n in self._held}
        for layer in model.modules():
            if isinstance(layer, nn.Embedding):
                layer.sparse = False  # FSDP2 takes no sparse gradient
        self.lookups = ShardedLookups(tables, partition.placements, relay)
        if partition.mesh.tensor > 1:
            self._divide_layers()
        self.stage = Stage(model, partition, relay.place.pipeline)
        self._units = self._shard(shard_weights) if partition.mesh.shard > 1 else []
        self._pointed: dict[str, Tensor] = {}
        self._padded: list[tuple[Tensor, Tensor]] = []
        self.parameters: dict[str, nn.Parameter] = {}
        """As FSDP2 and DTensor hold them between passes, each under its first name."""

    def point_at(self, tensors: Mapping[str, Tensor]) -> None:
        """Compute with these local tensors, by the names of the `state_dict`."""
        self.set_buffers({name: t for name, t in tensors.items() if name in self._buffers})
        weights = {name: t for name, t in tensors.items() if name not in self._buffers}
        if any(self._pointed.get(name) is not tensor for name, tensor in weights.items()):
            self._adopt(weights)
        for copied, tensor in self._padded:
            copied.copy_(tensor)

    def set_buffers(self, buffers: Mapping[str, Tensor]) -> None:
        for name, buffer in buffers.items():
            self._put(name, buffer)

    def hold_gradients(self, hold: bool) -> None:
        """Turn FSDP2's resharding and reduction off or on. While off, gradients add up whole."""
        if self._units:
            self._units[-1].set_requires_gradient_sync(not hold)
            self._units[-1].set_reshard_after_backward(not hold)

    @torch.no_grad()
    def infer(self, inputs: Inputs) -> Outputs:
        """Run the model in evaluation mode. Every rank that has these inputs gets the outputs."""
        relay = self._relay
        stages, number = relay.along("pipeline"), relay.place.pipeline
        states = None
        if number:
            states = empty_as_described(receive_json(stages, number - 1), self._device)
            stages.receive(states, number - 1)
        self.stage.eval()
        try:
            outputs = map_tensors(sendable, self.stage(inputs, states))
        finally:
            self.stage.train()
            for unit in self._units:
                unit.reshard()
        relay.check()
        if number < stages.size - 1:
            send_json(stages, describe_tensor(outputs), number + 1)
            stages.send(outputs, number + 1)
        return broadcast_tensors(stages, outputs, stages.size - 1, self._device)

    def _divide_layers(self) -> None:
        plan = self._partition.structure.tensor_plan
        gathered = None if plan.rows else Replicate()
        styles = {name: ColwiseParallel(output_layouts=gathered) for name in plan.columns} | {
            name: RowwiseParallel() for name in plan.rows
        }
        for name, style in styles.items():
            if f"{name}.weight" in self._held:
                layer = self.model.get_submodule(name)
                parallelize_module(layer, self._relay.devices("tensor"), style, src_data_rank=None)

    def _shard(self, shard_weights: bool) -> list[FSDPModule]:
        """Wrap the stage's units in FSDP2, and return them. The last is the stage itself."""
        # A module whose output is changed in place is no unit: see `Partition.units`.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
        ignored = {
            parameter
            for name, parameter in self.model.named_parameters()
            if name not in self._held or not parameter.ndim or name in self.lookups.layers
        }
        modules = [self.model.get_submodule(name) for name in self._partition.units]
        units = []
        for module in [*(m for m in modules if set(m.parameters()) - ignored), self.stage]:
            unit = fully_shard(
                module,
                mesh=self._relay.devices("shard"),
                reshard_after_forward=shard_weights,
                ignored_params=ignored,
            )
            # Gradients are sums, divided by the count of the whole batch in the update.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            units.append(unit)
        return units

    def _adopt(self, weights: dict[str, Tensor]) -> None:
        """Make these tensors the model's parameters."""
        first_names = self._partition.structure.first_names
        self.parameters = {}
        for name, tensor in weights.items():
            if (first := first_names[name]) not in self.parameters:
                old = self.model.get_parameter(name)
                self.parameters[first] = nn.Parameter(placed_like(old, tensor), old.requires_grad)
            self._put(name, self.parameters[first])
        self._pointed = weights
        if self._units:
            self.stage.load_state_dict({}, strict=False)  # FSDP2 then takes up the new parameters
        # It copies a slice that is shorter than the others, to pad it.
        pairs = [(local_of(p), weights[name]) for name, p in self.parameters.items()]
        self._padded = [(held, own) for held, own in pairs if held.data_ptr() != own.data_ptr()]

    def _put(self, name: str, tensor: Tensor) -> None:
        owner, _, attribute = name.rpartition(".")
        setattr(self.model.get_submodule(owner), attribute, tensor)


def placed_like(parameter: Tensor, local: Tensor) -> Tensor:
    """Wrap a local tensor as a DTensor with the placement of `parameter`, if that is one."""
    if not isinstance(parameter, DTensor):
        return local
    shape: dict[str, Any] = {"shape": parameter.shape, "stride": parameter.stride()}
    return DTensor.from_local(local, parameter.device_mesh, parameter.placements, **shape)


def local_of(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, detached."""
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()
