"""Transactions in the daemon's own sessions, by which its change stream knows them from other writes."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any

from bson import Timestamp

from storage.server.driver import Database
from storage.server.statements import Write
from storage.server.transaction import Backoff, transact, try_out


@dataclass(frozen=True)
class Transactions:
    """Runs transactions, each in a session that it borrows for so long."""

    db: Database
    session: Callable[[], AbstractAsyncContextManager[Any]]
    backoff: Backoff

    async def commit(self, writes: Sequence[Write]) -> Timestamp:
        """Gives the time of a snapshot that has the writes."""
        async with self.session() as session:
            await transact(self.db, session, writes, self.backoff)
            time: Timestamp = session.operation_time
            return time

    async def try_out(self, writes: Sequence[Write]) -> None:
        """Raise what the writes would raise, and leave no trace of them."""
        async with self.session() as session:
            await try_out(self.db, session, [write for write in writes if write.items])
