"""Reading the next messages of some views at one moment. Followers that ask for the same share one read."""

import asyncio
from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias
from weakref import WeakValueDictionary

from materializer.web.feeds.logs import Location, ViewFacts, still_hold
from materializer.web.feeds.messages import Message, logs_of
from storage import Page, StorageError
from storage.log import Log
from storage.reading.shared_reads import SharedReads
from storage.reading.together import Reading, read_together
from storage.server.driver import Database
from storage.server.retries import may_retry, outlast

_AT_ONCE = 16
"""It bounds the memory that reads take, and leaves connections for the daemon's other requests."""

Outcome: TypeAlias = Message | StorageError | None
"""None if the view was edited or lost its target before its page was read, which may not be for users."""


class Request(NamedTuple):
    view: ViewFacts
    reading: Reading
    cause: object
    """The follower's last wake. A read that another began after the same one has missed nothing."""

    @property
    def key(self) -> Hashable:
        log, *how = self.reading
        return self.view.name, self.view.reading, log.id, self.cause, *how


class Reads:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._logs = logs_of(db)
        self._shared = SharedReads[list[Outcome]]()
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._known: WeakValueDictionary[Hashable, Log] = WeakValueDictionary()

    def log_at(self, location: Location) -> Log:
        """Followers of one log share the object, which then has to look up its form only once."""
        log = location.log(self._db)
        return self._known.setdefault((log.id, location.partition_field), log)

    async def read(self, requests: Sequence[Request], max_bytes: int) -> list[Outcome]:
        """It waits out a failover."""
        what = f"Reading the view {requests[0].view.name!r}"
        attempt = partial(self._attempt, requests, max_bytes)
        key = max_bytes, *(request.key for request in requests)
        return await self._shared.get(key, partial(outlast, self._db, what, attempt, may_retry))

    async def _attempt(self, requests: Sequence[Request], max_bytes: int) -> list[Outcome]:
        async with self._turns:
            pages = await read_together([request.reading for request in requests], self._logs, max_bytes)
            # The poll would notice an edit too, but only after users had been sent what followed it.
            guarded = [
                view
                for (view, _, _), page in zip(requests, pages, strict=True)
                if view.readers is not None and isinstance(page, Page) and (page.changed or page.tombstones)
            ]
            holding = await still_hold(self._db, guarded) if guarded else set()
            edited = {view.name for view in guarded} - holding
            outcomes: list[Outcome] = []
            for (view, reading, _), page in zip(requests, pages, strict=True):
                if isinstance(page, StorageError):
                    outcomes.append(page)
                elif view.name in edited:
                    outcomes.append(None)
                else:
                    outcomes.append(await Message.of(page, view, reading.log.form.partition))
            return outcomes
