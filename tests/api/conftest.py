import numpy as np
import pandas as pd
import pytest

from tests.models.text.conftest import command, home

__all__ = ["command", "home"]


@pytest.fixture
def frame():
    """A table with a gap in its integers, and an index that is not the rows' numbers."""
    random, count = np.random.default_rng(0), 120
    size = random.normal(size=count).round(3)
    columns = {
        "id": [f"r{at}" for at in range(count)],
        "size": size,
        "legs": np.where(np.arange(count) % 9, random.integers(2, 9, count), np.nan),
        "town": pd.Categorical(random.choice(["oslo", "aix", None], count)),
        "shade": random.choice(list("abcdefghijkl"), count),
        "tame": random.random(count) < 0.5,
        "seen": pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(700, size=count), "D"),
        "kind": (size > 0).astype(int),
    }
    return pd.DataFrame(columns, index=np.arange(count)[::-1] * 2)
