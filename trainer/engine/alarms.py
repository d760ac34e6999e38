"""Events that fall due by the clock or on request, and so not at the same step on every rank."""

import math
import time
from collections.abc import Callable, Mapping
from enum import Enum

from trainer.distributed.group import Group
from trainer.schema.interval import Interval


class Alarm(Enum):
    """What a timer or a request asks the loop to do."""

    EVALUATE = "evaluate"
    LOG = "log"
    SAVE = "save"
    STOP = "stop"


class Alarms:
    """Tracks the intervals that are given in seconds, and the request to stop."""

    def __init__(
        self,
        intervals: Mapping[Alarm, Interval | None],
        stop_requested: Callable[[], bool],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._periods = {a: i.seconds for a, i in intervals.items() if i and i.seconds}
        self._stop_requested = stop_requested
        self._clock = clock
        self._deadlines: dict[Alarm, float] = {}
        self.restart(frozenset(Alarm))

    def any_due(self) -> bool:
        """Whether an alarm is due on this rank. It is asked at every step."""
        return self._stop_requested() or self._clock() >= self._earliest

    def agree(self, group: Group) -> frozenset[Alarm]:
        """Return the alarms that are due on any rank. All ranks must call it at the same step."""
        now = self._clock()
        own = [
            self._stop_requested()
            if alarm is Alarm.STOP
            else now >= self._deadlines.get(alarm, math.inf)
            for alarm in Alarm
        ]
        votes = zip(*group.gather_ints([int(due) for due in own]), strict=True)
        return frozenset(alarm for alarm, vote in zip(Alarm, votes, strict=True) if any(vote))

    def restart(self, handled: frozenset[Alarm]) -> None:
        """Start the next periods from now, so that slow work still leaves time to train."""
        for alarm in handled & self._periods.keys():
            self._deadlines[alarm] = self._clock() + self._periods[alarm]
        self._earliest = min(self._deadlines.values(), default=math.inf)
