"""The lines of `logging.level=debug` and `trace`."""

import time

from trainer.console.screen import Screen
from trainer.process.channel import Message
from trainer.schema.logging import LoggingSpec
from trainer.supervisor.worker_pool import WorkerHandle


class DebugLog:
    """Prints what each worker does, from its messages."""

    def __init__(self, spec: LoggingSpec, screen: Screen) -> None:
        self._spec = spec
        self._screen = screen

    def log(self, worker: WorkerHandle, message: Message) -> None:
        spec = self._spec
        if spec.level not in ("debug", "trace"):
            return
        if (spec.ranks == "all" or worker.rank in spec.ranks) and (text := self._describe(message)):
            who = f"pid {worker.pid}" if worker.rank is None else f"rank {worker.rank}"
            self._screen.say(f"{time.strftime('%H:%M:%S')} [{who}] {text}")

    def _describe(self, message: Message) -> str | None:
        match message:
            case {"type": "spent", "activity": activity, "seconds": seconds}:
                return f"{activity} took {seconds:.3f} s"
            case {"type": "joined", "generation": group, "step": step, "origin": origin}:
                return f"joined group {group} at step {step:,} ({origin})"
            case {"type": "broken", "generation": group, "reason": reason}:
                return f"left group {group}: {reason}"
            case {"type": "event", "event": event, "fields": fields} if "message" not in fields:
                return " ".join([event, *(f"{name}={value}" for name, value in fields.items())])
            case {"type": "steps", "lap": dict(lap)} if self._spec.level == "trace":
                return (
                    f"steps {lap['step'] - lap['steps'] + 1:,} to {lap['step']:,} took "
                    f"{lap['seconds']:.3f} s: {lap['data_seconds']:.3f} for data, "
                    f"{lap['wait_seconds']:.3f} waiting"
                )
        return None
