"""Eager training without fast kernels gives the bits of 0.1.0, on processors that are known.

To record another kind, run `python -m benchmarks.same_bits --against CHECKOUT` on it, with a
checkout of 0.1.0. It prints each digest.
"""

import pytest
import torch

from benchmarks import same_bits
from tests.launcher import train
from trainer.config.request import load_request
from trainer.launch.preparation import prepare_run
from trainer.models import tabular
from trainer.models.tabular import shared_layers
from trainer.rundir.paths import RunDir
from trainer.runtime.device import describe_machine

BITS = {
    ("2.13.0+cpu", "Intel AVX512, features 2e1e6935"): {
        "clipping": "862245c5cb254b39",
        "average": "d5c1d7ebc2f1c8ed",
        "fp16": "648a9ca0c2a06cab",
        "bf16": "da3e051178f053da",
        "micro_batches": "2f05b20b2a3b03d9",
        "two_workers": "0b874d9e8d2d8d44",
        "shard": "a6dd9364535f7593",
        "tabular_multilabel": "0cbb11a77d627d04",
        "tabular_regression": "a49e5dc47463edb5",
        "cnn": "c2c2603701b7ad37",
    },
}
"""By torch's version and the kind of processor. Never change an entry."""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    same_bits.write_data(folder := tmp_path_factory.mktemp("bits"))
    return folder


def store_with_the_released_network(words, path, monkeypatch):
    """Write the directory of a run that has taken no step, as the release would have."""
    monkeypatch.setattr(tabular, "design", shared_layers.design)
    monkeypatch.setattr(tabular, "default_folds", lambda spec, signature: 0)
    preparation = prepare_run(load_request(words, path.parent))
    path.mkdir()
    preparation.plan.dataset.preprocessing.save(RunDir(path).preprocessing)
    preparation.request.save(RunDir(path))


@pytest.mark.parametrize("name", dict.fromkeys(name for known in BITS.values() for name in known))
def test_a_new_run_has_the_bits_of_the_release(home, name, monkeypatch):
    machine = tuple(describe_machine(torch.device("cpu")).values())
    if name not in BITS.get(machine, {}):
        pytest.skip(f"no bits are recorded for {machine}")
    words = [
        *same_bits.words_of(same_bits.FEATURES[name]),
        same_bits.PLAIN_KERNELS,
        f"run_dir={name}",
    ]
    if name.startswith("tabular"):
        store_with_the_released_network(words, home / name, monkeypatch)
    train(*words, cwd=home)
    assert same_bits.bits(home / name) == BITS[machine][name]
