"""Reading the next messages of some views at one moment. Followers that ask for the same share one read."""

import asyncio
from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from itertools import compress
from typing import NamedTuple, TypeAlias
from weakref import WeakValueDictionary

from materializer.tasks import together
from materializer.web.feeds.logs import Location, ViewFacts, still_hold
from materializer.web.feeds.messages import Message, logs_of
from storage import Page, StorageError
from storage.log import Log
from storage.reading.shared_reads import SharedReads
from storage.reading.together import Reading, common_moment, read_together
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
            readings = [request.reading for request in requests]
            moment = await common_moment(readings, self._logs)
            # With a moment the pages are of a time that has passed, so their check need not wait for them.
            early = [
                each for each in requests if moment and moment.unread(each.reading.log, each.reading.since)
            ]
            pages, edited = await together(
                read_together(readings, self._logs, moment, max_bytes), self._edited(early)
            )
            with_entries = compress(requests, map(_has_entries, pages))
            edited |= await self._edited(each for each in with_entries if each not in early)
            outcomes: list[Outcome] = []
            for (view, reading, _), page in zip(requests, pages, strict=True):
                if isinstance(page, StorageError):
                    outcomes.append(page)
                elif view.name in edited:
                    outcomes.append(None)
                else:
                    outcomes.append(await Message.of(page, view, reading.log.form.partition))
            return outcomes

    async def _edited(self, requests: Iterable[Request]) -> set[str]:
        """The poll would notice an edit too, but only after users had been sent what followed it.

        Facts from the start of a build may still lack the order of the rows.
        """
        views = (request.view for request in requests)
        guarded = [view for view in views if view.readers is not None or view.state == "building"]
        return {view.name for view in guarded} - await still_hold(self._db, guarded) if guarded else set()


def _has_entries(page: Page | StorageError) -> bool:
    return isinstance(page, Page) and bool(page.changed or page.tombstones)
