"""Limiting how much work is in progress at once, and lending the sessions in which it commits."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext
from typing import Any

_AFTER_AN_UPGRADE = 2
"""How many views may be in a step of the rebuild that a change of the server asks of them all."""


class Slots:
    """A slot is for one slow step, or for the quick steps of one round.

    Slow steps may fill only three quarters of the slots, so that a quick view never waits for them.
    """

    def __init__(self, sessions: Sequence[Any]) -> None:
        self.session_ids = [session.session_id for session in sessions]
        self._idle, self._lent = list(sessions), asyncio.Semaphore(len(sessions))
        self._any = asyncio.Semaphore(len(sessions))
        self._slow = asyncio.Semaphore(max(1, len(sessions) * 3 // 4))
        self._upgrading = asyncio.Semaphore(_AFTER_AN_UPGRADE)

    @asynccontextmanager
    async def take(self, *, slow: bool, upgrading: bool = False) -> AsyncIterator[None]:
        async with (
            self._upgrading if upgrading else nullcontext(),
            self._slow if slow else nullcontext(),
            self._any,
        ):
            yield

    @asynccontextmanager
    async def session(self) -> AsyncIterator[Any]:
        """Borrow a session for one transaction or command."""
        async with self._lent:
            session = self._idle.pop()
            try:
                yield session
            finally:
                self._idle.append(session)
