import socket

import pytest

from trainer.errors import InputError
from trainer.schema.parallel import ParallelSpec
from trainer.supervisor import cluster

SRUN = {
    "SLURM_JOB_ID": "1234567",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "gpu[03-04]",
    "SLURM_NODEID": "1",
    "SLURM_LOCALID": "0",
}


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("gpu[03-04]", "gpu03"),
        ("a,b", "a"),
        ("n[007,009-011],m1", "n007"),
        ("rack[1-2]-n[05,07].ib", "rack1-n05.ib"),
        ("login,gpu[1,2]", "login"),
    ],
)
def test_srun_settles_the_parallel_keys(nodes, first):
    assert cluster.placement(ParallelSpec(), SRUN | {"SLURM_STEP_NODELIST": nodes}) == {
        "parallel.nodes": 2,
        "parallel.node_rank": 1,
        "parallel.workers": 4,
        "parallel.rendezvous": f"{first}:24567",
    }


def test_a_task_for_each_host_leaves_the_workers_and_a_given_rendezvous_alone():
    spec = ParallelSpec(workers=4, rendezvous="head:1234")
    placed = cluster.placement(spec, SRUN | {"SLURM_STEP_NUM_TASKS": "2"})
    assert placed == {"parallel.nodes": 2, "parallel.node_rank": 1}


@pytest.mark.parametrize(
    "environ", [{"SLURM_JOB_ID": "1", "SLURM_NTASKS": "8"}, SRUN | {"SLURM_STEP_NUM_TASKS": "1"}]
)
def test_a_batch_script_or_a_single_task_settles_nothing(environ):
    assert cluster.placement(ParallelSpec(nodes=3), environ) == {}
    assert not cluster.is_surplus_task(environ)


def test_only_the_first_task_of_a_host_stays():
    assert not cluster.is_surplus_task(SRUN)
    assert cluster.is_surplus_task(SRUN | {"SLURM_LOCALID": "1"})


@pytest.mark.parametrize(
    ("spec", "change", "named"),
    [
        (ParallelSpec(), {"SLURM_STEP_NUM_TASKS": "3"}, "do not divide"),
        (ParallelSpec(), {"SLURM_STEP_NUM_NODES": "0"}, "SLURM_STEP_NUM_NODES=0"),
        (ParallelSpec(), {"SLURM_STEP_NODELIST": ""}, "SLURM_STEP_NODELIST"),
        (ParallelSpec(nodes=3), {}, "parallel.nodes"),
    ],
)
def test_a_job_that_makes_no_sense_is_refused(spec, change, named):
    with pytest.raises(InputError, match=named):
        cluster.placement(spec, SRUN | change)


@pytest.mark.parametrize("environ", [{}, {"TRAIN_TOKEN": "short"}])
def test_several_hosts_need_a_token(environ):
    with pytest.raises(InputError, match="TRAIN_TOKEN"):
        cluster.read_token(ParallelSpec(nodes=2, rendezvous="head:1234"), environ)


@pytest.mark.parametrize(("host", "address"), [("node1", "127.0.1.1"), ("0.0.0.0", "0.0.0.0")])
def test_an_address_that_others_cannot_reach_is_refused(monkeypatch, host, address):
    found = [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (address, 1234))]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    monkeypatch.delattr(socket, "create_server")
    with pytest.raises(InputError, match="no address that other hosts can reach"):
        cluster.listen_if_first(ParallelSpec(nodes=2, rendezvous=f"{host}:1234"))
