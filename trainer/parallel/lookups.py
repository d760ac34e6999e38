"""Look-ups in embedding tables that are cut by rows. Only row numbers and their vectors travel."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from trainer.distributed.ragged import RaggedGather
from trainer.engine.lookups import Lookups, RowExchange, RowGradient, RowSums, add_up
from trainer.layout.placement import Placement
from trainer.parallel.relay import Relay


class ShardedLookups(Lookups):
    """Takes over the `forward` of one rank's tables for good, and makes it a collective."""

    def __init__(
        self, layers: Mapping[str, nn.Embedding], placements: Mapping[str, Placement], relay: Relay
    ) -> None:
        super().__init__(layers)
        self._relay = relay
        self._gather, self._exchange = RaggedGather(), RowExchange()
        self._owned: dict[str, range] = {}
        for name, layer in layers.items():
            region = placements[name].region(relay.mesh, relay.rank)
            self._owned[name] = region[0][0] if region and region[0] else range(0)
            vars(layer)["forward"] = partial(self._look_up, name)

    def forget(self) -> None:
        self._made = []

    def own_gradients(self) -> dict[str, RowGradient]:
        """The gradients of this rank's passes, once they have run backward."""
        return self.gradients([leaf.grad for leaf in self.leaves])

    def total(self, own: Mapping[str, RowGradient]) -> dict[str, RowSums]:
        """The whole batch's gradient in this rank's rows, numbered from its first. A collective."""
        sums = {}
        for name, total in self._exchange.total(
            self._relay.along("replicas", "shard"), own
        ).items():
            rows, is_owned = self._local(name, total.rows)
            sums[name] = add_up(RowGradient(rows, total.values).only(is_owned))
        return sums

    def _fetch(self, name: str, rows: Tensor) -> Tensor:
        """Every rank answers all ranks for the rows that it has, and the answers are added up."""
        layer, group = self.layers[name], self._relay.along("shard")
        if ((rows < 0) | (rows >= layer.num_embeddings)).any():
            raise IndexError(f"an index is outside the {layer.num_embeddings:,} rows of {name}")
        asked = self._gather(group, rows.reshape(-1).long())
        weight = layer.weight.detach()
        answers = weight.new_zeros(group.size, max(map(len, asked)), layer.embedding_dim)
        for answer, wanted in zip(answers, asked, strict=True):
            local, is_owned = self._local(name, wanted)
            answer[: len(wanted)][is_owned] = weight[local[is_owned]]
        group.start_scatter_sum(own := torch.empty_like(answers[0]), answers)()
        return own[: rows.numel()].view(*rows.shape, layer.embedding_dim).detach()

    def _local(self, name: str, rows: Tensor) -> tuple[Tensor, Tensor]:
        owned = self._owned[name]
        return rows - owned.start, (rows >= owned.start) & (rows < owned.stop)

    def _is_trained(self, name: str) -> bool:
        return self.layers[name].weight.requires_grad
