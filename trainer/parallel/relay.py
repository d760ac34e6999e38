"""torch.distributed's process groups, relayed to whichever group this worker is in now.

FSDP2, DTensor and pipelining keep their process groups for good. These own no connection, so a new
group of workers changes nothing that those libraries hold.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from trainer.distributed.group import Group, GroupBrokenError, Wait
from trainer.layout.mesh import AXES, Axis, Mesh
from trainer.torch_internals import HashStore, ProcessGroup, Work, work_from_future

_BACKEND = "relay"


class Relay:
    """One rank's place in a mesh, and its process groups. A process has one at a time."""

    def __init__(self, mesh: Mesh, rank: int, device: torch.device) -> None:
        self.mesh = mesh
        self.rank = rank
        self.place = mesh.coordinates(rank)
        self.group = Group()
        self._failure: str | None = None
        if dist.is_initialized():
            dist.destroy_process_group()
        dist.Backend.register_backend(
            _BACKEND, self._process_group, extended_api=True, devices=["cpu", "cuda"]
        )
        dist.init_process_group(_BACKEND, rank=rank, world_size=mesh.size, store=HashStore())
        # DTensor caches by a mesh's names and not by rank, and a worker may change its rank.
        self._devices = init_device_mesh(
            device.type,
            tuple(map(mesh.degree, AXES)),
            mesh_dim_names=tuple(f"{axis}@{rank}" for axis in AXES),
        )

    def devices(self, axis: Axis) -> DeviceMesh:
        return self._devices[f"{axis}@{self.rank}"]

    def bind(self, group: Group) -> None:
        """Send collectives through `group` from now on. A collective, if the group is new."""
        if group is not self.group:
            self.group, self._failure = group, None
            # Connected here, as FSDP2 and DTensor could not be told that it failed.
            self.along("shard")
            self.along("tensor")

    def along(self, *axes: Axis) -> Group:
        """The ranks that differ from this one only along `axes`."""
        return self.group.subgroup(self.mesh.neighbours(self.rank, *axes))

    def check(self) -> None:
        """Raise if the group broke during a pass, whose results then mean nothing."""
        if self._failure is not None:
            raise GroupBrokenError(self._failure)

    def attempt(self, operation: Callable[[], object], *results: Tensor) -> None:
        """Run a collective. If the group is broken, fill `results` with ones until `check`.

        An error would leave FSDP2 or the pipeline in the middle of a pass.
        """
        if self._failure is None:
            try:
                operation()
                return
            except GroupBrokenError as error:
                self._failure = str(error)
            self.group.interrupt()
        for tensor in results:
            tensor.detach().fill_(1)

    def start(self, start: Callable[[Group], Wait], *results: Tensor) -> Wait:
        """Start a collective or a transfer. Both that and the wait for it are an `attempt`."""
        waits: list[Wait] = []
        self.attempt(lambda: waits.append(start(self.group)))
        return lambda: self.attempt(lambda: waits.pop()(), *results)

    def _process_group(self, options: Any, _: Any) -> ProcessGroup:
        ranks = options.global_ranks_in_group or range(options.group_size)
        return _Relayed(self, ranks, options.group_id)


def sendable(tensor: Tensor) -> Tensor:
    """A plain, contiguous copy. A DTensor's result may have no memory, which crashes a backend."""
    return tensor.detach().clone(memory_format=torch.contiguous_format)


class Pending(Work):
    """A `Wait`, as torch.distributed knows it."""

    def __init__(self, finish: Wait) -> None:
        super().__init__()
        self._finish: Wait | None = finish

    def wait(self, timeout: Any = None) -> bool:
        finish, self._finish = self._finish, None
        if finish:
            finish()
        return True


class _Relayed(ProcessGroup):
    """A process group with just what DTensor and pipelining use. FSDP2's part is in `overlap`."""

    def __init__(self, relay: Relay, ranks: Sequence[int], name: str) -> None:
        super().__init__(ranks.index(relay.rank), len(ranks))  # type: ignore[call-arg]
        self._relay = relay
        self._ranks = tuple(ranks)
        self._name = name

    @property
    def group_name(self) -> Any:
        return self._name

    def getBackendName(self) -> str:
        return _BACKEND

    def _get_backend(self, device: torch.device) -> Any:
        return self  # torch 2.16 asks it whether transfers can be batched

    def allreduce(self, tensors: Any, options: Any = None) -> Work:  # type: ignore[override]
        (tensor,) = tensors
        return self._now(lambda group: group.sum(tensor), tensor)

    def all_gather_single(self, whole: Tensor, part: Tensor, options: Any = None) -> Work:
        return self._now(lambda group: group.start_gather(whole, part)(), whole)

    def all_gather_single_coalesced(self, wholes: Any, parts: Any, options: Any = None) -> Work:
        (whole,), (part,) = wholes, parts
        return self.all_gather_single(whole, part)

    # torch 2.11 calls them by these names.
    _allgather_base = all_gather_single  # type: ignore[assignment]
    allgather_into_tensor_coalesced = all_gather_single_coalesced  # type: ignore[assignment]

    def send(self, tensors: Any, rank: int, tag: int) -> Work:
        tensor = sendable(tensors[0])
        return Pending(self._relay.start(lambda group: group.start_send(tensor, self._ranks[rank])))

    def recv(self, tensors: Any, rank: int, tag: int) -> Work:
        tensor, source = tensors[0].detach(), self._ranks[rank]
        return Pending(self._relay.start(lambda group: group.start_receive(tensor, source), tensor))

    def _now(self, operation: Callable[[Group], None], result: Tensor) -> Work:
        relay = self._relay
        relay.attempt(lambda: operation(relay.group.subgroup(self._ranks)), result)
        done: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        done.set_result([])
        work: Work = work_from_future(done)
        return work
