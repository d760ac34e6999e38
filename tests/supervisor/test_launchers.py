"""Under the real torchrun, and under the variables that srun documents."""

import sys

from tests.launcher import TRAIN
from tests.supervisor.recipe import RECIPE, outcome
from tests.support import events

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
PROGRAM = ["-m", "trainer", *RECIPE, "run_dir=run"]


def test_torchrun_on_one_host(network, on_one_host):
    # In a namespace, because torchrun's own store listens on every address.
    place = ["--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=29500"]
    network.execute(0, [*TORCHRUN, *place, *PROGRAM]).ends_with(0)
    assert outcome(network.run) == on_one_host


def test_torchrun_on_two_hosts(network, on_one_host):
    place = ["--nnodes=2", f"--master-addr={network.address}", "--master-port=29500"]
    kill = "fault_tolerance.inject=[{kind: kill, step: 40, rank: 1}]"
    commands = [
        network.execute(host, [*TORCHRUN, *place, f"--node-rank={host}", *PROGRAM, kill])
        for host in (0, 1)
    ]
    for command in commands:
        command.ends_with(0)
    assert len(events(network.run, "host_joined")) == len(events(network.run, "recovered")) == 1
    assert outcome(network.run) == on_one_host


def test_slurm_variables_place_two_hosts(network, on_one_host):
    step = {
        "SLURM_JOB_ID": "4812",
        "SLURM_NTASKS": "2",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NUM_NODES": "2",
        "SLURM_STEP_NODELIST": "192.0.2.[1-2]",
        "SLURM_LOCALID": "0",
    }
    commands = [
        network.execute(host, [*TRAIN, *RECIPE], **step, SLURM_NODEID=str(host)) for host in (0, 1)
    ]
    for command in commands:
        command.ends_with(0)
    assert outcome(network.homes[0] / "runs" / "digits" / "4812") == on_one_host
