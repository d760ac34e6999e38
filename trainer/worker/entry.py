"""The entry point of a worker's process."""

import contextlib
import os
import signal
from typing import NoReturn

from trainer.builder.plan import Plan
from trainer.process.channel import Channel
from trainer.process.heartbeat import Heartbeat
from trainer.worker.fault_report import describe_error
from trainer.worker.link import Link
from trainer.worker.worker import Worker


def run_worker(plan: Plan, channel: Channel, slot: int, address: str) -> NoReturn:
    """Serve until the supervisor ends this process. `address` is where peers can reach it."""
    if plan.ranks > 1:
        # On shared cores, waking peers would preempt each other in the middle of a collective.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    heartbeat = Heartbeat()
    plan.dataset.train.start_readers(heartbeat)  # now, as the link starts threads
    link = Link(channel, heartbeat)
    signal.signal(signal.SIGTERM, lambda number, _: setattr(link, "signal_received", number))
    try:
        with heartbeat.slow_work("starting"):
            worker = Worker(plan, link, heartbeat, slot, address)
    except Exception as error:
        link.send("raised", **describe_error(error))
        with heartbeat:
            while True:
                signal.pause()
    worker.serve()
