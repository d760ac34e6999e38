"""A plane through the space of the weights: two directions, a grid, and points projected on it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_CHUNK = 2**18
_MARGIN = 0.2
_NEGLIGIBLE = 1e-10


@dataclass(frozen=True)
class Plane:
    """Two directions in the space of the weights, a grid along them, and the path's places."""

    directions: Tensor
    """Two rows, each as long as the flat weights."""
    axes: Tensor
    """The grid's x and y. Both include 0, where the plane's origin is."""
    places: Tensor
    """Each point's x and y."""
    explained: list[float] | None = None


def principal(points: Sequence[Tensor], origin: Tensor, size: int) -> Plane | None:
    """Span a plane by the two directions in which `points` vary most. None if all are equal."""
    gram = torch.zeros(len(points), len(points), dtype=torch.float64)
    for _, part in _offsets(points, origin):
        part -= part.mean(dim=0)
        gram += part @ part.T
    variances, vectors = torch.linalg.eigh(gram)
    variances, vectors = variances.flip(0)[:2].clamp(min=0), vectors.flip(1)[:, :2]
    if not variances[0] > 0:
        return None
    # An eigenvector's sign is arbitrary. This one has the path run left to right, and upwards.
    vectors = vectors * torch.where(vectors[-1] < vectors[0], -1, 1)
    # A straight path has no second direction, and the surface is then flat along y.
    mix = torch.where(variances > _NEGLIGIBLE * variances[0], vectors / variances.sqrt(), 0)
    directions = torch.empty(2, len(origin))
    for span, part in _offsets(points, origin):
        directions[:, span] = mix.T @ (part - part.mean(dim=0))
    places = _projected(points, origin, directions)
    reach = float(places.abs().max())
    axes = torch.stack([_axis_around(column, reach, size) for column in places.T])
    return Plane(directions, axes, places, (variances / gram.trace()).tolist())


def at_random(
    points: Sequence[Tensor],
    origin: Tensor,
    shapes: Sequence[Sequence[int]],
    size: int,
    radius: float,
    seed: int,
) -> Plane:
    """Span a plane by two random directions, with filter normalization.

    Each filter's part of a direction is as long as that filter, so a layer's scale cancels.
    """
    directions = torch.randn(2, len(origin), generator=torch.Generator().manual_seed(seed))
    sizes = [math.prod(shape) for shape in shapes]
    for direction in directions:
        for shape, part, own in zip(
            shapes, direction.split(sizes), origin.split(sizes), strict=True
        ):
            if part.numel():
                filters = shape[0] if len(shape) > 1 else 1
                part, own = part.view(filters, -1), own.view(filters, -1)
                part *= (own.norm(dim=1) / part.norm(dim=1).clamp(min=_NEGLIGIBLE))[:, None]
    axis = (torch.arange(size, dtype=torch.float64) - size // 2) * radius / (size // 2)
    return Plane(directions, torch.stack([axis, axis]), _projected(points, origin, directions))


def _offsets(points: Sequence[Tensor], origin: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield the points' offsets from `origin`, in float64, a piece at a time."""
    for start in range(0, len(origin), _CHUNK):
        span = slice(start, start + _CHUNK)
        yield span, torch.stack([point[span] for point in points]).double() - origin[span]


def _projected(points: Sequence[Tensor], origin: Tensor, directions: Tensor) -> Tensor:
    """Project points by least squares, as random directions are not orthonormal."""
    products = torch.zeros(len(points), 2, dtype=torch.float64)
    gram = torch.zeros(2, 2, dtype=torch.float64)
    for span, part in _offsets(points, origin):
        along = directions[:, span].double()
        products += part @ along.T
        gram += along @ along.T
    return products.matmul(torch.linalg.pinv(gram, hermitian=True))


def _axis_around(places: Tensor, reach: float, size: int) -> Tensor:
    low, high = min(float(places.min()), 0.0), max(float(places.max()), 0.0)
    margin = _MARGIN * (high - low or reach)
    # One cell is spare, for the shift that puts 0 on the grid.
    spacing = (high - low + 2 * margin) / (size - 2)
    return (torch.arange(size, dtype=torch.float64) - math.ceil((margin - low) / spacing)) * spacing
