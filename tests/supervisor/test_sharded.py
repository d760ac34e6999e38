"""One model over two hosts, which share this machine's loopback."""

import pytest

from tests.checkpoint.stores import same_tensors, write_key
from tests.launcher import train
from tests.supervisor.recipe import RECIPE
from tests.support import events, rows
from trainer.checkpoint.format.encryption import load_key
from trainer.checkpoint.format.weights_file import read_safetensors

pytestmark = pytest.mark.slow

SHARDED = ("parallel.shard=2", "fault_tolerance.verify_every=10", "checkpoint.every=25")


def test_hosts_use_their_own_keys_and_the_first_ones_weights_and_one_is_lost(machines, tmp_path):
    train(*RECIPE, "steps=5", "seed=1", "run_dir=start", cwd=tmp_path)
    start = f"model.init_from={tmp_path / 'start'}"
    keys = [*SHARDED, "steps=150"]
    train(*RECIPE, *keys, start, "run_dir=alone", cwd=tmp_path)
    key_files = [write_key(home / "key") for home in machines.homes]

    first = machines.train(0, *keys, start, f"checkpoint.key_file={key_files[0]}")
    second = machines.train(1, *keys, "checkpoint.key_file=key")
    machines.wait_for_event("checkpoint_saved")
    second.kill()
    machines.train(1, *keys, "checkpoint.key_file=key").ends_with(0)
    first.ends_with(0)

    assert [row["source"] for row in events(machines.run, "recovered")] == ["snapshot"]
    assert rows(machines.run / "metrics.jsonl") == rows(tmp_path / "alone/metrics.jsonl")
    assert not list(machines.run.rglob("*.safetensors"))
    assert same_tensors(
        read_safetensors(machines.run / "model.safetensors.enc", load_key(key_files[0]))[0],
        read_safetensors(tmp_path / "alone/model.safetensors")[0],
    )


def test_a_host_without_the_key_is_refused_before_the_first_step(machines):
    first = machines.train(
        0, *SHARDED, f"checkpoint.key_file={write_key(machines.homes[0] / 'key')}"
    )
    second = machines.train(1, *SHARDED)
    assert "do not have the first host's key" in first.ends_with(2)
    second.ends_with(2)
    assert machines.step() == 0


def test_the_first_host_saves_the_slices_of_one_that_stays_away(machines):
    keys = [*SHARDED, "steps=100000", "checkpoint.every=null"]
    second = machines.train(1, *keys)
    first = machines.train(0, *keys, "fault_tolerance.join_timeout=30s")
    machines.wait_for_steps(15)
    second.kill()

    assert "Only 1 of 2 hosts" in first.ends_with(1)
    (saved,) = events(machines.run, "checkpoint_saved")
    assert saved["step"] >= 10 and saved["step"] % 10 == 0
