"""A learner that holds one rank's slices."""

from collections.abc import Mapping

import torch
from torch import Tensor

from trainer.engine.learner import Learner
from trainer.engine.loss_scale import scaler_for
from trainer.layout.placement import shape_of
from trainer.optim.optimizer import Optimizer, trainable_shapes
from trainer.parallel.network import Network
from trainer.parallel.partition import Partition
from trainer.parallel.relay import Relay
from trainer.parallel.slices import paired
from trainer.parallel.state_layout import holder_of, plain_name
from trainer.runtime.calling import Forward, Outputs, inputs_of
from trainer.schema.run import RunSpec
from trainer.state import Progress


class ShardedLearner(Learner):
    """A learner of one rank's slices. `model` only holds them, and `network` computes."""

    def __init__(
        self, spec: RunSpec, partition: Partition, whole: Optimizer, rank: int, device: torch.device
    ) -> None:
        """`whole` is the whole model's optimizer. The tensors are zeros until `initialize`."""
        self.partition = partition
        self.relay = Relay(partition.mesh, rank, device)
        self._shard_weights = spec.parallel.shard_weights
        shapes = partition.local_shapes(rank)
        # Other stages' parameters are there, empty, for the optimizer's patterns to find.
        holder = holder_of(partition.structure.model, lambda name: shapes.get(name, (0,)))
        optimizer = whole.over(trainable_shapes(holder))
        super().__init__(holder, optimizer, device, scaler_for(spec), spec.ema)
        for tensors in (self.current, self.average, self.best, self.buffers, self.frozen):
            for name in tensors.keys() - shapes.keys():
                del tensors[name]
        self.embeddings.keep_only(shapes)
        self.state.tensors = {
            name: tensor
            for name, tensor in self.state.tensors.items()
            if (plain := plain_name(name)) is None or plain in shapes
        }
        self._guards = {
            n: t.clone() for n, t in self.state.tensors.items() if plain_name(n) is None
        }
        self.rebuild_network()

    def rebuild_network(self) -> None:
        """Build the network anew, as an error in a pass leaves torch's engines halfway."""
        self.network = Network(self.partition, self.relay, self.device, self._shard_weights)

    @torch.no_grad()
    def initialize(self, with_frozen: bool = True) -> None:
        """Make the state that of step 0: the same values as on one worker."""
        structure = self.partition.structure
        initial = structure.meta_model.initial
        buffers = dict(initial.model.named_buffers())
        names = self.current if with_frozen else self._without_frozen(self.current)
        for name in dict.fromkeys(structure.first_names[name] for name in names):
            whole = buffers[name] if name in buffers else initial.value(name)
            region = self.partition.placements[name].region(self.relay.mesh, self.relay.rank)
            for source, target in paired(whole, self.current[name], region or ()):
                target.copy_(source)
        for copies in (self.best, self.average):
            for name, tensor in self._without_frozen(copies).items():
                tensor.copy_(self.current[name])
        for slot in (*self.slots, *self.embeddings.state().values()):
            slot.zero_()
        self.embeddings.note_restored()
        for name, value in self._guards.items():
            self.state.tensors[name].copy_(value)
        self.state.progress = Progress()

    def forward_with(self, tensors: Mapping[str, Tensor]) -> Forward:
        """Make a collective forward function. Ranks of one batch part give the same inputs."""
        on_device = {name: tensor.to(self.device) for name, tensor in tensors.items()}

        def forward(*args: Tensor, **kwargs: Tensor) -> Outputs:
            self.network.point_at(on_device)
            return self.network.infer(inputs_of(args, kwargs))

        return forward

    def whole(self, name: str) -> Tensor:
        """Gather a tensor of the state on every rank, as a collective."""
        plain = plain_name(name)
        local = self.stored_tensors().get(name)
        return self.state.tensors[name] if plain is None else self.gathered(plain, local)

    def gathered(self, name: str, local: Tensor | None) -> Tensor:
        """Gather a tensor that is sharded as the model's `name` is, as a collective."""
        relay, placement = self.relay, self.partition.placements[name]
        dtype = self._dtypes[name]
        whole = torch.empty(placement.shape, dtype=dtype, device=self.device)
        for region, (source, *_) in placement.holders(relay.mesh).items():
            piece = whole.new_empty(shape_of(region))
            if source == relay.rank and local is not None:
                piece.copy_(local)
            relay.group.broadcast(piece, source)
            for target, part in paired(whole, piece, region):
                target.copy_(part)
        return whole

    @property
    def _dtypes(self) -> dict[str, torch.dtype]:
        return {name: t.dtype for name, t in self.model.state_dict(keep_vars=True).items()}
