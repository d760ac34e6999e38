"""Small pictures with masks."""

import numpy as np

from tests.data.pictures import save


def shapes(seed, size=(20, 24)):
    """A mask with a disc of class 1, inside which is a smaller one of class 2."""
    chance, (rows, columns) = np.random.default_rng(seed), np.indices(size)
    down, right = chance.uniform(0.4, 0.6, 2) * size
    distance = np.hypot(rows - down, columns - right) / min(size)
    return (distance < chance.uniform(0.3, 0.38)).astype(np.uint8) + (distance < 0.17)


def picture_of(classes, seed=0):
    noise = np.random.default_rng(seed).integers(0, 40, (*classes.shape, 3))
    return (np.array([[20, 20, 20], [200, 30, 30], [30, 30, 200]])[classes] + noise).astype("u1")


def write_pairs(folder, count, sizes=((20, 24),), first=0, encode=np.asarray, ending="png", **kept):
    """Write `images/` and `masks/`, and return each picture's classes."""
    truths = [shapes(first + at, sizes[at % len(sizes)]) for at in range(count)]
    for at, classes in enumerate(truths):
        save(folder / "images" / f"{at:02}.png", picture_of(classes, first + at))
        save(folder / "masks" / f"{at:02}.{ending}", encode(classes), **kept)
    return truths
