"""The side of every host but the first, in a run on several hosts."""

import secrets
import socket
import time
from collections import deque
from collections.abc import Callable

from trainer.builder.plan import Plan
from trainer.errors import EXIT_SIGNAL_BASE, InputError, RunError, refuse
from trainer.process.channel import Channel, Message
from trainer.process.signals import Signals
from trainer.schema.parallel import split_address
from trainer.schema.run import RunSpec
from trainer.supervisor.event_loop import EventLoop
from trainer.supervisor.host import LocalHost
from trainer.supervisor.rendezvous import PING_SECONDS, is_valid_proof, open_channel, proof

_RETRY_SECONDS = 0.3
_CONNECT_SECONDS = 2.0


class Agent:
    """Runs this host's workers for the first host's supervisor, and relays their messages."""

    def __init__(
        self,
        spec: RunSpec,
        token: bytes,
        build: Callable[[Message], Plan],
        say: Callable[[str], None],
    ) -> None:
        """`build` makes the plan from the first host's briefing."""
        assert spec.parallel.rendezvous is not None
        self._rendezvous = spec.parallel.rendezvous
        self._join_timeout = spec.fault_tolerance.join_timeout
        self._token = token
        self._build = build
        self._say = say
        self._briefed: tuple[Message, Plan] | None = None
        self._heard_at = time.monotonic()
        self._last_error = ""
        """Why the last attempt to join failed."""
        self._exit_status: int | None = None

    def run(self) -> int:
        """Serve until the run ends, joining again whenever the connection is lost."""
        self._say(f"Joining the run at {self._rendezvous}.")
        with Signals() as signals:
            while self._exit_status is None:
                if signals.received:
                    return EXIT_SIGNAL_BASE + signals.received
                if time.monotonic() - self._heard_at > self._join_timeout.amount:
                    raise RunError(
                        f"No run at {self._rendezvous} has taken this host for "
                        f"{self._join_timeout} (fault_tolerance.join_timeout): {self._last_error}."
                    )
                self._attempt(signals)
        self._say(f"The run has ended, with exit status {self._exit_status}.")
        return self._exit_status

    def _attempt(self, signals: Signals) -> None:
        try:
            address = split_address(self._rendezvous)
            with socket.create_connection(address, _CONNECT_SECONDS) as connection:
                channel = open_channel(connection)
                self._serve(channel, self._handshake(channel), signals)
        except OSError as error:
            self._last_error = error.strerror or str(error)
        if self._exit_status is None:
            time.sleep(_RETRY_SECONDS)

    def _handshake(self, channel: Channel) -> Plan:
        """Authenticate both sides, and build the plan that the first host describes."""
        inbox: deque[Message] = deque()

        def expect(kind: str) -> Message:
            while not inbox:
                if (messages := channel.receive()) is None:
                    raise ConnectionError("no run answers there")
                inbox.extend(messages)
            message = inbox.popleft()
            if message["type"] == "refused":
                raise refuse(
                    "parallel.token_file",
                    f"The run at {self._rendezvous} has another token. Every host needs the same "
                    "one, in this file or in $TRAIN_TOKEN.",
                )
            if message["type"] != kind:
                raise ConnectionError("no run answers there")
            return message

        challenge = secrets.token_hex(16)
        theirs = str(expect("challenge").get("challenge"))
        channel.send("proof", proof=proof(self._token, "host", theirs), challenge=challenge)
        if not is_valid_proof(expect("proof"), self._token, "first", challenge):
            raise refuse("parallel.rendezvous", "Whatever listens there does not have the token.")
        channel.trust()
        channel.send("brief")
        briefing = expect("briefing")
        if self._briefed is None or self._briefed[0] != briefing:
            try:
                self._briefed = briefing, self._build(briefing)
            except InputError as error:
                channel.send("unfit", reason=str(error))
                raise
            self._heard_at = time.monotonic()  # reading the data is no time spent waiting
        return self._briefed[1]

    def _serve(self, channel: Channel, plan: Plan, signals: Signals) -> None:
        event_loop = EventLoop()

        def relay(worker: int, message: Message) -> None:
            channel.send("relay", worker=worker, message=message)

        def handle(order: Message) -> None:
            if order["type"] == "full":
                self._last_error = "the run has all its parallel.nodes"
                return
            if self._heard_at < joined_at:
                self._say("Joined. The first host shows the progress.")
            self._heard_at, self._last_error = time.monotonic(), "the connection was lost"
            match order["type"]:
                case "start":
                    host.start(order["worker"])
                case "relay":
                    host.send(order["worker"], order["message"].pop("type"), **order["message"])
                case "end":
                    host.end(order["worker"], order["with_stack"])
                case "over":
                    self._exit_status = order["exit_status"]
                    event_loop.drop(channel)

        host = LocalHost(plan, event_loop, relay, address=channel.connection.getsockname()[0])
        event_loop.listen(channel, handle, on_end=lambda: None)
        channel.send("join")
        joined_at = pinged_at = time.monotonic()
        silence = plan.spec.fault_tolerance.hang_timeout.amount
        try:
            while channel.fileno() >= 0 and not signals.forced:
                event_loop.turn()
                host.tick()
                if time.monotonic() - pinged_at > PING_SECONDS:
                    if pinged_at - max(self._heard_at, joined_at) > silence:
                        break
                    pinged_at = time.monotonic()
                    channel.send("signal" if signals.received else "ping", number=signals.received)
        finally:
            event_loop.drop(channel)
            host.close()
        if self._exit_status is None and self._heard_at > joined_at:
            self._say("Lost the first host. Trying to join again.")
