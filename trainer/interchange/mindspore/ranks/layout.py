"""Which slice of a tensor each rank of a pipeline stage holds."""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

MAX_RANKS = 2**20
UNCUT = -1
ALL_SHARERS = -1

Shape = tuple[int, ...]


class BadLayout(Exception):
    """A layout contradicts itself. The message is a clause: "its tensor map names no axis"."""


class Place(NamedTuple):
    """A slice of a tensor."""

    part: tuple[int, ...]
    """For each dimension, which of the tensor map's parts."""
    piece: int
    """Which of the pieces that optimizer sharding cuts that part into."""


@dataclass(frozen=True)
class Layout:
    """How a tensor is cut among the ranks of one stage. Making one may raise `BadLayout`."""

    device_matrix: tuple[int, ...]
    tensor_map: tuple[int, ...]
    """For each dimension, the axis of the matrix that cuts it, counted from the right."""
    rows: tuple[int, ...] = ()
    """The height of each part, if the first dimension is cut unevenly."""
    first_rows: tuple[int, ...] = ()
    shard_size: int = 1
    shape: Shape | None = None
    """That of the whole tensor, which only a JSON file gives."""

    def __post_init__(self) -> None:
        matrix, axes = self.device_matrix, [axis for axis in self.tensor_map if axis != UNCUT]
        if min(matrix, default=0) < 1 or self.ranks > MAX_RANKS:
            raise BadLayout(
                f"its device matrix {list(matrix)} is not one of 1 to {MAX_RANKS:,} ranks"
            )
        if len(set(axes)) < len(axes) or not set(axes) <= set(range(len(matrix))):
            raise BadLayout(
                f"its tensor map {list(self.tensor_map)} does not name distinct axes of the "
                f"device matrix {list(matrix)}"
            )
        if self.pieces < 1 or self._sharers % self.pieces:
            raise BadLayout(
                f"its optimizer shard of {self.shard_size} does not divide the {self._sharers} "
                "ranks that share a part"
            )
        if self.pieces > 1 and not self.tensor_map:
            raise BadLayout("it has an optimizer shard, but no dimension to cut")
        if self.rows or self.first_rows:
            self._check_rows()

    def _check_rows(self) -> None:
        if self.parts[:1] != (len(self.rows),) or len(self._tops) != len(self.rows):
            raise BadLayout("it does not give the rows of each part of its first dimension")
        if any(height < 0 or height % self.pieces for height in self.rows):
            raise BadLayout(f"its parts of {list(self.rows)} rows cannot be cut as it says")
        bottom = 0
        for top, height in sorted(zip(self._tops, self.rows, strict=True)):
            if top != bottom:
                raise BadLayout(f"its parts overlap or leave a gap at row {min(top, bottom)}")
            bottom += height

    @property
    def ranks(self) -> int:
        return math.prod(self.device_matrix)

    @property
    def parts(self) -> tuple[int, ...]:
        """Into how many parts the tensor map cuts each dimension."""
        return tuple(1 if at == UNCUT else self.device_matrix[-1 - at] for at in self.tensor_map)

    @property
    def pieces(self) -> int:
        return self._sharers if self.shard_size == ALL_SHARERS else self.shard_size

    @property
    def slices(self) -> int:
        return math.prod(self.parts) * self.pieces

    @property
    def _sharers(self) -> int:
        return self.ranks // math.prod(self.parts)

    @property
    def _tops(self) -> tuple[int, ...]:
        return self.first_rows or tuple(accumulate(self.rows[:-1], initial=0))

    def place_of(self, rank: int) -> Place:
        """Find the slice of a rank. Stages are equal blocks, so it may be counted over all."""
        coordinates, among_sharers, stride = [], 0, 1
        for axis, size in enumerate(reversed(self.device_matrix)):
            rank, coordinate = divmod(rank, size)
            coordinates.append(coordinate)
            if axis not in self.tensor_map:
                among_sharers += coordinate * stride
                stride *= size
        part = tuple(0 if axis == UNCUT else coordinates[axis] for axis in self.tensor_map)
        return Place(part, among_sharers % self.pieces)

    def is_empty(self, place: Place) -> bool:
        """Whether the slice has no rows. MindSpore leaves such a one out of its file."""
        return bool(self.rows) and not self.rows[place.part[0]]

    def whole_shape(self, of_a_slice: Shape) -> Shape:
        """Work out the shape of a cut tensor from that of any of its slices."""
        height, *rest = (size * parts for size, parts in zip(of_a_slice, self.parts, strict=True))
        return (sum(self.rows) if self.rows else height * self.pieces, *rest)

    def region(self, place: Place, whole: Shape) -> tuple[slice, ...]:
        """Find where a slice lies in the whole of a cut tensor."""
        sizes = [size // parts for size, parts in zip(whole, self.parts, strict=True)]
        starts = [size * part for size, part in zip(sizes, place.part, strict=True)]
        if self.rows:
            starts[0], sizes[0] = self._tops[place.part[0]], self.rows[place.part[0]]
        sizes[0] //= self.pieces
        starts[0] += place.piece * sizes[0]
        return tuple(slice(at, at + size) for at, size in zip(starts, sizes, strict=True))
