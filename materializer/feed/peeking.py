"""Asking the server at once how far a stream has no events. The stream tells that only after a wait."""

import asyncio
import time

from bson import Timestamp

from materializer.feed.stream import Filter, Stream
from storage.reading.stream import just_before
from storage.server.driver import Database

_REST, _LONGEST_REST = 3, 0.1
"""After a peek the next waits this many times as long as it took, so that steady writes share one."""


class Peeker:
    """Peeks at the oplog of a replica set, for one stream. Hold `lock` to do so."""

    def __init__(self, db: Database) -> None:
        self.lock = asyncio.Lock()
        self._db, self._not_before = db, 0.0

    async def quiet_until(self, wanted: Filter, after: Timestamp) -> Timestamp:
        """A time such that the filter passes no event after `after` and through it."""
        if (rest := self._not_before - time.monotonic()) > 0:
            await asyncio.sleep(rest)
        began = time.monotonic()
        stream = await Stream.open(self._db, wanted, after, sharded=False, batch=1)
        try:
            reply = await stream.reply()
        finally:
            await stream.close()
        self._not_before = time.monotonic() + min(_REST * (time.monotonic() - began), _LONGEST_REST)
        return just_before(reply.events[0]["time"]) if reply.events else reply.read_through or after
