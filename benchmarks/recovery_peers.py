"""Workload M under torchrun and under torchft, for recovery.py. Both are tuned to recover fast.

Each worker appends a line to FOLDER/steps.jsonl for every step that it completes.
"""

import itertools
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from workloads import WORKLOADS

WORKERS = 3
CHECKPOINT_EVERY = 100
LIGHTHOUSE = "127.0.0.1:29510"


class Job:
    def __init__(self, folder: Path, rank: int) -> None:
        torch.set_num_threads(1)
        workload = WORKLOADS["M"]
        self.model = workload.model()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        self._inputs, self._labels = workload.data()
        self._share = workload.batch_size // WORKERS
        self._rank = rank
        self._log = (folder / "steps.jsonl").open("ab", buffering=0)

    def backward(self, model: torch.nn.Module) -> None:
        rows = torch.randint(len(self._labels), (self._share,))
        torch.nn.functional.cross_entropy(model(self._inputs[rows]), self._labels[rows]).backward()

    def completed(self, **fields: int) -> None:
        row = {"rank": self._rank, "pid": os.getpid(), **fields}
        self._log.write(json.dumps(row).encode() + b"\n")

    def state(self) -> dict:
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def restore(self, state: dict) -> None:
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])


def torchrun(folder: Path) -> None:
    options = ["--standalone", f"--nproc-per-node={WORKERS}", "--max-restarts=1000"]
    command = ["-m", "torch.distributed.run", *options, "--monitor-interval=0.05", __file__]
    # A store that outlives a restart would hand out the dead workers' addresses.
    environment = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with (folder / "output").open("wb") as output:
        worker = ["torchrun_worker", str(folder)]
        subprocess.run([sys.executable, *command, *worker], env=environment, stderr=output)


def torchrun_worker(folder: Path) -> None:
    dist.init_process_group("gloo")
    job, checkpoint, done = Job(folder, dist.get_rank()), folder / "checkpoint.pt", 0
    if checkpoint.exists():
        job.restore(state := torch.load(checkpoint))
        done = state["step"]
    model = torch.nn.parallel.DistributedDataParallel(job.model)
    restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    for step in itertools.count(done + 1):
        job.optimizer.zero_grad()
        job.backward(model)
        job.optimizer.step()
        job.completed(step=step, group=restarts, workers=WORKERS)
        if step % CHECKPOINT_EVERY == 0 and dist.get_rank() == 0:
            torch.save(job.state() | {"step": step}, partial := folder / "partial.pt")
            partial.replace(checkpoint)


def torchft(folder: Path) -> None:
    from torchft.coordination import LighthouseServer

    def keep_running(rank: int) -> None:
        with (folder / f"output-{rank}").open("wb") as output:
            while True:
                worker = [sys.executable, __file__, "torchft_worker", str(folder)]
                subprocess.run(worker, env=os.environ | {"REPLICA": str(rank)}, stderr=output)

    lighthouse = LighthouseServer(
        LIGHTHOUSE,
        min_replicas=WORKERS - 1,
        join_timeout_ms=100,
        quorum_tick_ms=10,
        heartbeat_timeout_ms=500,
    )
    with ThreadPoolExecutor(WORKERS) as pool:
        list(pool.map(keep_running, range(WORKERS)))
    lighthouse.shutdown()


def torchft_worker(folder: Path) -> None:
    from torchft import Manager, ProcessGroupGloo

    job, timeout = Job(folder, int(os.environ["REPLICA"])), timedelta(seconds=1)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = Manager(
        ProcessGroupGloo(timeout),
        job.restore,
        job.state,
        min_replica_size=WORKERS - 1,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=f"http://{LIGHTHOUSE}",
        replica_id=os.environ["REPLICA"],
    )
    parameters = list(job.model.parameters())
    while True:
        manager.start_quorum()
        job.optimizer.zero_grad()
        job.backward(job.model)
        # One bucket. With torchft's own DDP wrapper, survivors were seen to exit after a kill.
        bucket = torch.cat([parameter.grad.flatten() for parameter in parameters])
        manager.allreduce(bucket).wait()
        if manager.should_commit():
            pieces = bucket.split([parameter.numel() for parameter in parameters])
            for parameter, piece in zip(parameters, pieces, strict=True):
                parameter.grad = piece.view_as(parameter)
            job.optimizer.step()
            step, workers = manager.current_step(), manager.num_participants()
            job.completed(step=step, group=manager._quorum_id, workers=workers)


if __name__ == "__main__":
    roles = {role.__name__: role for role in (torchrun, torchrun_worker, torchft, torchft_worker)}
    os.environ.update(GLOO_SOCKET_IFNAME="lo", RUST_LOG="error")
    roles[sys.argv[1]](Path(sys.argv[2]))
