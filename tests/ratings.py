"""A generated table of ratings, for runs with embedding columns."""

import numpy as np


def write_ratings(path, rows=1500, users=500, items=150, seed=0):
    """Each rating is the sum of its user's and its item's bias, and a number."""
    draw, biases = np.random.default_rng(seed), np.random.default_rng(0).normal(size=(2, 2000))
    user, item, x = (
        draw.integers(users, size=rows),
        draw.integers(items, size=rows),
        draw.random(rows),
    )
    lines = (
        f"u{u},{i},{v:.3f},{biases[0, u] + biases[1, i] + v:.3f}\n"
        for u, i, v in zip(user, item, x, strict=True)
    )
    path.write_text("user,item_id,x,rating\n" + "".join(lines))
    return path


def ratings_run(path, width=4):
    """A run with no length yet. With a `width` of 512, its table counts as large."""
    return (
        *(f"data.path={path}", "data.label=rating", "device=cpu", "log_every=1", "batch_size=6"),
        *("model=mlp", "model.hidden=[8]", f"model.embedding_width={width}", "optimizer.lr=0.01"),
    )
