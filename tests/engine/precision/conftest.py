import numpy as np
import pytest

from tests.engine.precision.running import MLP


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """The words for a tiny run of each kind of model."""
    folder, random = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    (folder / "story.txt").write_text("".join(random.choice(list("abcd \n"), 4000)))
    pixels = random.integers(256, size=(60, 8, 8), dtype=np.uint8)
    np.savez(folder / "pictures.npz", x=pixels, y=np.arange(60) % 3)
    pictures = "data=arrays", f"data.path={folder / 'pictures.npz'}", "batch_size=4"
    return {
        "mlp": MLP,
        "tabular": (*MLP[:2], "model=tabular", "model.width=8", "model.trees=1", "batch_size=8"),
        "cnn": (*pictures, "model=cnn"),
        "resnet": (*pictures, "model=resnet", "model.width=8", "model.blocks=[1,1]"),
        "gpt": (
            f"data.path={folder / 'story.txt'}",
            *["data.context=16", "batch_size=4", "model.dropout=0.1"],
            *["model.layers=3", "model.width=16", "model.heads=2"],
        ),
    }
