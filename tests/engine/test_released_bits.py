"""Eager training from step 0 gives the weights and losses of 0.1.0, on processors that are known.

To record another kind, run `python -m benchmarks.same_bits --against CHECKOUT` on it, with a
checkout of 0.1.0. It prints each digest.
"""

import pytest
import torch

from benchmarks import same_bits
from tests.launcher import train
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


@pytest.mark.parametrize("name", dict.fromkeys(name for known in BITS.values() for name in known))
def test_a_new_run_has_the_bits_of_the_release(home, name):
    machine = tuple(describe_machine(torch.device("cpu")).values())
    if name not in BITS.get(machine, {}):
        pytest.skip(f"no bits are recorded for {machine}")
    train(*same_bits.words_of(same_bits.FEATURES[name]), f"run_dir={name}", cwd=home)
    assert same_bits.bits(home / name) == BITS[machine][name]
