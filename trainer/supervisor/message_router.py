"""Messages that a worker needs passed on or answered, and that change nothing in a run's course."""

from trainer.process.channel import Message
from trainer.schema.fault_tolerance import FaultToleranceSpec
from trainer.supervisor.group_manager import GroupManager
from trainer.supervisor.recorder import Recorder
from trainer.supervisor.worker_pool import WorkerHandle, WorkerPool


class MessageRouter:
    """Has a handler for each such type of message."""

    def __init__(
        self, spec: FaultToleranceSpec, pool: WorkerPool, groups: GroupManager, recorder: Recorder
    ) -> None:
        self._spec = spec
        self._pool = pool
        self._groups = groups
        self._recorder = recorder
        self.handlers = {
            "publish": self._publish,
            "mail": self._mail,
            "note": self._note,
            "flush": self._flush,
            "claim": self._claim,
            "last_holder": self._last_holder,
        }

    def _publish(self, worker: WorkerHandle, message: Message) -> None:
        """Pass a rendezvous key and its value to every rank."""
        if self._groups.is_current(message):
            for peer in self._pool.ranked:
                peer.send("published", key=message["key"], value=message["value"])

    def _mail(self, worker: WorkerHandle, message: Message) -> None:
        """Pass a value to rank 0."""
        if self._groups.is_current(message):
            for peer in self._pool.ranked:
                if peer.rank == 0:
                    peer.send("mail", topic=message["topic"], value=message["value"])

    def _note(self, worker: WorkerHandle, message: Message) -> None:
        """Pass a callback's message to the observers."""
        if worker.rank is not None:
            self._recorder.note(worker.rank, message["topic"], message["fields"])

    def _flush(self, worker: WorkerHandle, message: Message) -> None:
        """Sync the metrics log before a save."""
        self._recorder.check_directory()  # a save follows
        worker.send("reply", number=message["number"], answer=None)
        self._recorder.sync()

    def _claim(self, worker: WorkerHandle, message: Message) -> None:
        """Answer whether an injected fault has yet to fire."""
        entries = self._spec.inject
        entry = entries[message["index"]]
        repeat = entries[: message["index"]].count(entry)
        answer = self._recorder.claim(entry.model_dump() | {"repeat": repeat})
        worker.send("reply", number=message["number"], answer=answer)

    def _last_holder(self, worker: WorkerHandle, message: Message) -> None:
        """Answer whether a worker that raised should save before it is replaced."""
        worker.holds_state = False
        alone = not any(other.holds_state for other in self._pool)
        answer = alone and self._spec.save_on_failure and self._pool.is_local(worker)
        worker.send("reply", number=message["number"], answer=answer)
