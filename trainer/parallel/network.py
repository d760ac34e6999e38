"""One rank's part of a model, on DTensor's tensor parallelism and FSDP2.

It owns no weights. torch's wrappers are pointed at plain local tensors, which is all that the
update, the checkpoints and recovery see.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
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
from trainer.parallel.stage import Stage, StageNoise
from trainer.parallel.units import Units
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
        self._stage = Stage(model, partition, relay.place.pipeline)
        self._sharded = {
            name
            for name, parameter in model.named_parameters(remove_duplicate=False)
            if partition.mesh.shard > 1
            and parameter.ndim
            and name in self._held
            and name not in tables
        }
        """The parameters that FSDP2 gathers."""
        self.units = self._shard(shard_weights)
        self._gradients: Mapping[str, Tensor] = {}
        self._pointed: dict[str, Tensor] = {}
        self._padded: list[tuple[Tensor, Tensor]] = []
        self._parameters: dict[str, nn.Parameter] = {}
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

    @contextmanager
    def adding_gradients_to(self, gradients: Mapping[str, Tensor]) -> Iterator[None]:
        """Add the gradients of the passes within to these local tensors, by first names."""
        self._gradients = gradients
        whole = [(self._parameters[n], t) for n, t in gradients.items() if n not in self._sharded]
        for parameter, total in whole:
            parameter.grad = _placed_like(parameter, total)
        yield
        self.units.finish()
        for parameter, total in whole:
            found = total if parameter.grad is None else _local_of(parameter.grad)
            if found.data_ptr() != total.data_ptr():  # autograd does not promise to add in place
                total.copy_(found)

    def forward(
        self, inputs: Inputs, states: Tensor | None, noise: StageNoise | None = None
    ) -> Outputs:
        """Run this rank's stage, given the model's `inputs` and the last stage's `states`."""
        with self.units.forward_pass():
            return self._stage(inputs, states, noise)

    @torch.no_grad()
    def infer(self, inputs: Inputs) -> Outputs:
        """Run the model in evaluation mode. Every rank that has these inputs gets the outputs."""
        relay = self._relay
        stages, number = relay.along("pipeline"), relay.place.pipeline
        states = None
        if number:
            states = empty_as_described(receive_json(stages, number - 1), self._device)
            stages.receive(states, number - 1)
        self._stage.eval()
        try:
            outputs = map_tensors(sendable, self.forward(inputs, states))
        finally:
            self._stage.train()
            self.units.finish()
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

    def _shard(self, shard_weights: bool) -> Units:
        ignored = {p for name, p in self.model.named_parameters() if name not in self._sharded}
        modules: list[nn.Module] = []
        if self._partition.mesh.shard > 1:
            inner = map(self.model.get_submodule, self._partition.units)
            modules = [self._stage, *(m for m in inner if set(m.parameters()) - ignored)]
        return Units(modules, ignored, self._relay, shard_weights)

    def _adopt(self, weights: dict[str, Tensor]) -> None:
        """Make these tensors the model's parameters."""
        first_names = self._partition.structure.first_names
        self._parameters = {}
        for name, tensor in weights.items():
            if (first := first_names[name]) not in self._parameters:
                old = self.model.get_parameter(name)
                new = nn.Parameter(_placed_like(old, tensor), old.requires_grad)
                if new.requires_grad and name in self._sharded:
                    new.register_post_accumulate_grad_hook(partial(self._take_gradient, first))
                self._parameters[first] = new
            self._put(name, self._parameters[first])
        self._pointed = weights
        if self._sharded:
            self._stage.load_state_dict({}, strict=False)  # FSDP2 then takes up the new parameters
        # It copies a slice that is shorter than the others, to pad it.
        pairs = [(_local_of(p), weights[name]) for name, p in self._parameters.items()]
        self._padded = [(held, own) for held, own in pairs if held.data_ptr() != own.data_ptr()]

    def _take_gradient(self, name: str, parameter: Tensor) -> None:
        assert parameter.grad is not None
        self.units.reduction.add_later(self._gradients[name], _local_of(parameter.grad))
        parameter.grad = None

    def _put(self, name: str, tensor: Tensor) -> None:
        owner, _, attribute = name.rpartition(".")
        setattr(self.model.get_submodule(owner), attribute, tensor)


def _placed_like(parameter: Tensor, local: Tensor) -> Tensor:
    """Wrap a local tensor as a DTensor with the placement of `parameter`, if that is one."""
    if not isinstance(parameter, DTensor):
        return local
    shape: dict[str, Any] = {"shape": parameter.shape, "stride": parameter.stride()}
    return DTensor.from_local(local, parameter.device_mesh, parameter.placements, **shape)


def _local_of(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, detached."""
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()
