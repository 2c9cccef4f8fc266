"""An answer on its way from an engine to whoever asked for it. Every token passes here."""

from typing import Protocol

from engines.base import Sink
from engines.messages import Delta, Finish, Generation
from engines.transcript import Transcript
from gateway.runtime.desk import Turn
from gateway.runtime.job import Route
from gateway.runtime.passage import Passage


class Recipient(Sink, Protocol):
    def routed(self, route: Route) -> None:
        """A variant has begun to answer. After a failover, the next one says so too."""


class Collector:
    """A recipient that keeps the answer of the last variant to give one."""

    route: Route
    deltas: list[Delta]

    def routed(self, route: Route) -> None:
        self.route, self.deltas = route, []

    def take(self, delta: Delta) -> bool:
        self.deltas.append(delta)
        return True

    async def drain(self) -> None:
        pass


class Delivery:
    """One turn's sink. It keeps the books, and passes each delta on."""

    def __init__(
        self, passage: Passage, turn: Turn, transcript: Transcript, recipient: Recipient
    ) -> None:
        self._passage, self._turn = passage, turn
        self._transcript, self._recipient = transcript, recipient

    async def of(self, request: Generation) -> Finish:
        turn = self._turn
        finish = await turn.watch.wait(turn.run.instance.deliver(request, self))
        if turn.first_event is None:
            self._recipient.routed(self._passage.answering(turn))
        return finish

    def take(self, delta: Delta) -> bool:
        turn = self._turn
        if turn.first_event is None:
            self._recipient.routed(self._passage.answering(turn))
        self._transcript.add(delta)
        turn.replica.output_tokens += 1
        turn.watch.heard(listening=True)
        return self._recipient.take(delta)

    async def drain(self) -> None:
        self._turn.watch.heard()  # An engine that waits for the client has not stalled.
        await self._recipient.drain()
        self._turn.watch.listen()
