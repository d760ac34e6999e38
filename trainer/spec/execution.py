"""`sink`, `precision` and `parallel`: how and where steps are executed."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from trainer.spec.base import Auto, Count, Natural, PathText, Role, Spec

MAX_WORKERS_PER_HOST = 256


class SinkSpec(Spec):
    """The dataset sink: many steps for each round trip to the host."""

    size: Annotated[Count | Literal["auto", -1], Role.NEUTRAL] = "auto"
    """Steps per round trip; -1 is an epoch. A due save, evaluation or stop cuts a sink short."""

    compile: bool | Auto = "auto"
    """Compile the step to one graph. `auto` does so where the planned work repays it."""

    resident: Annotated[bool | Auto, Role.NEUTRAL] = "auto"
    """Keep the training data on the device. `auto` does so if it fits; if not, it is prefetched."""

    prefetch: Annotated[Natural, Field(le=64), Role.NEUTRAL] = 2
    """Blocks of batches that are gathered ahead, when the data is not resident."""


class PrecisionSpec(Spec):
    """The number format of the forward and backward pass."""

    type: Literal["fp32"] = "fp32"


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
