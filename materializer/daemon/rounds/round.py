"""One round: the views that go to one cut, and what they share on the way."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from materializer.daemon.budget import avoidable
from materializer.daemon.host import Host
from materializer.daemon.rounds.gathering import Gathering
from materializer.daemon.rounds.turn import Turn
from materializer.engine.shared_reads import SharedReads

_MOST_CHARGED = 0.1
"""Seconds of one round that count against all views. The rest counts only against its own."""


class Round:
    """It waits only for its *expected* turns, which are likely to be quick. Others commit when they can."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self.began = host.clock.now()
        self.born = time.monotonic()
        self.reads = SharedReads(host.db_for, host.spawn)
        self.gathering = Gathering(host, self.go_on_without)
        self._changes = 0
        """The most changed documents that any expected turn has taken."""
        self._expected: set[Turn] = set()
        self._working = 0
        self._slot, self._taking_slot = AsyncExitStack(), asyncio.Lock()

    def expect(self, turn: Turn) -> None:
        self._expected.add(turn)
        self.gathering.awaited.add(turn)

    def is_expected(self, turn: Turn) -> bool:
        return turn in self._expected

    def took(self, turn: Turn, changes: int) -> None:
        if turn in self._expected:
            self._changes = max(self._changes, changes)

    def is_sharing(self, turn: Turn) -> bool:
        return len(self._expected) > 1 and turn in self._expected

    def go_on_without(self, turn: Turn) -> None:
        """Expect neither this turn any longer, nor those that wait for it."""
        if dropped := turn.with_dependents(self.is_expected):
            for each in dropped:
                self._drop(each)
            self.gathering.advance()

    def ended(self, turn: Turn) -> None:
        if turn in self._expected:
            self._drop(turn)
        self.gathering.advance()

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        """Hold the one slot in which the round's quick steps run."""
        async with self._taking_slot:
            if not self._working:
                await self._slot.enter_async_context(self.host.slots.take(slow=False))
            self._working += 1
        try:
            yield
        finally:
            self._working -= 1
            if not self._working:
                await self._slot.pop_all().aclose()

    def _drop(self, turn: Turn) -> None:
        self._expected.remove(turn)
        self.gathering.awaited.discard(turn)
        if not self._expected:
            seconds = avoidable(self.host.clock.now() - self.began, self._changes)
            self.host.budget.spend(min(seconds, _MOST_CHARGED))
