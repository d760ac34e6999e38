"""The one thread that runs the model. It takes all the requests that wait as one batch."""

import asyncio
import queue
import threading
from collections.abc import Callable
from typing import Any

Work = Callable[[list["Job"]], None]
"""Answers jobs of one kind, by `send` on each."""


class Job:
    """A request's work. The model's thread sends it results, which the request awaits."""

    def __init__(self, work: Work, given: Any) -> None:
        self.work, self.given = work, given
        self.is_wanted = True
        """False once its request has ended."""
        self._loop = asyncio.get_running_loop()
        self._results: asyncio.Queue[Any] = asyncio.Queue()

    def send(self, result: Any) -> None:
        """Pass on a result, or an exception to raise in the request."""
        if self.is_wanted:
            self._loop.call_soon_threadsafe(self._results.put_nowait, result)

    async def receive(self) -> Any:
        if isinstance(result := await self._results.get(), Exception):
            raise result
        return result


class ModelThread:
    """Runs jobs in the order of their arrival. None waits for a batch to fill up."""

    def __init__(self) -> None:
        self._waiting: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="model", daemon=True)
        self._thread.start()

    def submit(self, work: Work, given: Any) -> Job:
        self._waiting.put(job := Job(work, given))
        return job

    def close(self) -> None:
        self._waiting.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            jobs = [
                self._waiting.get(),
                *(self._waiting.get() for _ in range(self._waiting.qsize())),
            ]
            batches: dict[Work, list[Job]] = {}
            for job in jobs:
                if job and job.is_wanted:
                    batches.setdefault(job.work, []).append(job)
            for work, batch in batches.items():
                try:
                    work(batch)
                except Exception as error:  # The server outlives any request.
                    for job in batch:
                        job.send(error)
            if None in jobs:
                return
