"""Committing the offers of one round in as few transactions as they allow.

An offer commits no sooner than those that its step has read, and in one transaction with the others of its
pact. Unrelated offers share a transaction only to spare the server: if it fails, each is sent again by
itself, and its fence keeps it from taking effect twice.

There is no task of the round's own. One of the waiting views is told to send each transaction.
"""

import asyncio
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from pymongo.errors import OperationFailure

from materializer.daemon.host import Host
from materializer.daemon.rounds.turn import Offer, Pact, Turn, TurnLost
from materializer.engine.signals import Withheld
from storage.errors import Overtaken
from storage.server.faults import calls_for_less

_PATIENCE, _TIMES_THE_FIRST = 0.025, 2
"""After an offer a round waits this many seconds for the next, or twice as long as the first one took."""
_MOST_PATIENCE = 0.25
_VIEWS_AT_ONCE = 50
_VIEWS_WITH_NOTICES = 4
"""A notice takes nearly half as much oplog as all else that a small step writes."""


@dataclass(eq=False)
class _Waiting:
    offer: Offer
    is_apart: bool = False
    """Whether a transaction that it shared has failed."""
    is_told: bool = False
    error: Exception | None = None
    to_send: Sequence["_Waiting"] = ()
    woken: asyncio.Event = field(default_factory=asyncio.Event)

    def tell(self, error: Exception | None) -> None:
        self.is_told, self.error = True, error
        self.woken.set()


class Gathering:
    """The offers of a round that have not committed yet."""

    def __init__(self, host: Host, go_on_without: Callable[[Turn], None]) -> None:
        self.awaited: set[Turn] = set()
        """The turns whose offers are worth a short wait."""
        self._host, self._go_on_without = host, go_on_without
        self._waiting: dict[Turn, _Waiting] = {}
        self._loop = asyncio.get_running_loop()
        self._began = self._loop.time()
        self._timer: asyncio.TimerHandle | None = None
        self._patience: float | None = None
        self._patient_until = math.inf

    async def commit(self, offer: Offer) -> None:
        """Raises what a transaction of these writes alone would."""
        turn = offer.turn
        own = self._waiting[turn] = _Waiting(offer)
        self._wait_no_longer_for(turn)
        try:
            self.advance()
            while not own.is_told:
                await own.woken.wait()
                own.woken.clear()
                if own.to_send:
                    await self._send(own)
        except asyncio.CancelledError:
            self._send_apart(each for each in own.to_send if each is not own)
            turn.lose()
            raise
        if own.error is not None:
            if not isinstance(own.error, Withheld):
                turn.withdraw(own.error)
            raise own.error

    def split(self, pact: Pact) -> None:
        pact.is_split = True
        self.advance()

    def advance(self) -> None:
        """Have every transaction sent that can be."""
        if self._timer and not self.awaited:
            self._timer.cancel()
            self._timer = None
        for turn in [each for each in self._waiting if each.is_lost or (each.pact and each.pact.is_split)]:
            self._waiting.pop(turn).tell(TurnLost() if turn.is_lost else Withheld())
        while not self.awaited and (batch := self._next_batch()):
            batch[0].to_send = batch
            batch[0].woken.set()

    def _wait_no_longer_for(self, turn: Turn) -> None:
        self.awaited.discard(turn)
        self._patient_until = math.inf
        if self.awaited and self._holds_up_any():
            now = self._loop.time()
            took = now - self._began
            self._patience = self._patience or min(max(_PATIENCE, _TIMES_THE_FIRST * took), _MOST_PATIENCE)
            self._patient_until = now + self._patience
            self._timer = self._timer or self._loop.call_at(self._patient_until, self._lose_patience)

    def _holds_up_any(self) -> bool:
        """Whether an offer waits for more than the turns of its own pact, which it needs in any case."""
        pacts = {each.pact for each in self._waiting}
        return any(pact is None or self.awaited.isdisjoint(pact.turns) for pact in pacts)

    def _lose_patience(self) -> None:
        self._timer = None
        if self._loop.time() < self._patient_until:  # a further offer has come since the timer was set
            if self._patient_until < math.inf:
                self._timer = self._loop.call_at(self._patient_until, self._lose_patience)
            return
        for turn in list(self.awaited):
            if turn.may_begin:  # else it is waiting for the one that is slow
                turn.seat.was_late(self._host.clock.now())
            self._go_on_without(turn)

    def _next_batch(self) -> list[_Waiting]:
        """Take the offers for one transaction, each after those that it has read."""
        batch: dict[Turn, _Waiting] = {}
        has_grown = True
        while has_grown:
            has_grown = False
            for turn in list(self._waiting):
                unit = turn.pact.turns if turn.pact else [turn]
                if not self._is_ready(unit, batch):
                    continue
                if not batch and turn.pact and not self._fits(unit, batch):
                    self.split(turn.pact)
                    return self._next_batch()
                is_apart = any(self._waiting[each].is_apart for each in unit)
                if batch and (is_apart or len(batch) >= _VIEWS_AT_ONCE or not self._fits(unit, batch)):
                    continue
                batch |= {each: self._waiting.pop(each) for each in unit}
                if is_apart:
                    return list(batch.values())
                has_grown = True
        return list(batch.values())

    def _is_ready(self, unit: Sequence[Turn], batch: dict[Turn, _Waiting]) -> bool:
        read = (offer.turn for each in unit for offer in each.read_offers)
        return all(each in self._waiting for each in unit) and all(
            above.is_done or above in batch or above in unit for above in read
        )

    def _fits(self, unit: Sequence[Turn], batch: dict[Turn, _Waiting]) -> bool:
        sizes = [each.offer.size for each in (*batch.values(), *(self._waiting[turn] for turn in unit))]
        rows, size = map(sum, zip(*sizes, strict=True))
        settings = self._host.settings
        return rows <= settings.max_transaction_rows and size <= settings.max_transaction_bytes

    async def _send(self, sender: _Waiting) -> None:
        batch = sender.to_send
        turns = [each.offer.turn for each in batch]
        writes = [write for each in batch for write in each.offer.writes]
        if len(batch) > _VIEWS_WITH_NOTICES:
            writes = [write.lean or write for write in writes]
        transactions = self._host.transactions([turn.seat.name for turn in turns])
        try:
            time = await transactions.commit(writes)
        except Exception as error:
            if len(batch) == 1:
                sender.tell(error)
            elif turns[0].pact and len(turns[0].pact.turns) == len(turns):
                await self._find_fault(turns[0].pact, batch, error)
            else:
                sender.to_send = ()
                return self._send_apart(batch)
        else:
            for each in batch:
                each.offer.turn.published(each.offer, time)
                each.tell(None)
        sender.to_send = ()
        return None

    async def _find_fault(self, pact: Pact, batch: Sequence[_Waiting], error: Exception) -> None:
        """Tell the view whose writes fail. The others wait, as it may go on without what was refused."""
        is_answer = isinstance(error, OperationFailure | Overtaken)
        if is_answer and calls_for_less(error, sum(each.offer.size.bytes for each in batch)):
            pact.is_split = True
            return self._send_apart(batch)
        for each in batch if is_answer else ():
            try:
                await each.offer.turn.transactions.try_out(each.offer.writes)
            except Exception as own_error:
                each.tell(own_error)
                return self._send_apart(other for other in batch if other is not each)
        for each in batch:
            each.tell(error)
        return None

    def _send_apart(self, batch: Iterable[_Waiting]) -> None:
        for each in batch:
            if not each.is_told:
                each.is_apart, self._waiting[each.offer.turn] = True, each
        self.advance()
