"""`parallel`: the workers, and how they divide the work."""

from typing import Annotated

from pydantic import AfterValidator, Field

from trainer.spec.base import Auto, Count, Natural, PathText, Role, Spec

MAX_WORKERS_PER_HOST = 256


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError("Expected HOST:PORT, such as node1:29400.")
    return host.strip("[]"), int(port)


def _checked_address(address: str) -> str:
    split_address(address)
    return address


class ParallelSpec(Spec):
    """Data parallelism: each worker holds the whole model and takes a part of each batch."""

    workers: Annotated[Count, Field(le=MAX_WORKERS_PER_HOST), Role.NEUTRAL] = 1
    """Worker processes on each host. Changes bits, unless `reproducible` is set."""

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
