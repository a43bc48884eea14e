"""One change stream on the database, filtered and cut down on the server."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from bson import Timestamp
from pymongo.errors import NetworkTimeout, PyMongoError

from materializer.records import DAEMONS, LEASES, NUDGE, REQUESTS, TARGETS, TICKS, VIEWS
from storage.driver import Database, Document
from storage.log import LOGS

BATCH = 1000
"""Larger batches stall the event loop while they are decoded."""
WRITES = ("insert", "update", "replace", "delete")
REMOVALS = ("drop", "rename", "dropDatabase")
MARKERS = (LOGS, TARGETS)
"""A transaction that writes rows properly first writes to one of these."""

_AWAIT_MS = 5000
_SHARDED_AWAIT_MS = 100
"""A shard tells mongos how far it has got only when a wait ends."""
_SILENCE = 20.0


@dataclass(frozen=True)
class Filter:
    daemon: str
    sessions: tuple[Any, ...]
    """The ids of this daemon's commit sessions, whose writes to targets are no news."""
    sources: frozenset[str] = frozenset()
    targets: frozenset[str] = frozenset()
    written: frozenset[str] = frozenset()
    """Every collection of rows or tombstones that those sessions may have written to, at any time."""

    def pipeline(self) -> list[Document]:
        not_ours = {"lsid.id": {"$nin": list(self.sessions)}}
        wanted = [
            {"ns.coll": {"$in": [*self.sources, VIEWS, REQUESTS]}},
            {
                "ns.coll": TICKS,
                "documentKey._id": {"$in": [self.daemon, NUDGE]},
                "operationType": {"$ne": "delete"},
            },
            {"ns.coll": {"$in": list(self.targets)}, **not_ours},
            {"ns.coll": {"$in": list(MARKERS)}, "txnNumber": {"$exists": True}, **not_ours},
            {"ns.coll": {"$in": [LEASES, DAEMONS]}, "operationType": {"$ne": "update"}},
            {"ns.coll": LEASES, "updateDescription.updatedFields.term": {"$exists": True}},
        ]
        catalog = {"operationType": {"$in": [*REMOVALS, "create", "modify"]}}
        # Only a condition on every event lets the server skip a transaction without unpacking it.
        always = not_ours if self.sources.isdisjoint(self.written) else {}
        return [
            {"$match": {**always, "$or": [{"operationType": {"$in": list(WRITES)}, "$or": wanted}, catalog]}},
            {"$project": _EVENT},
        ]


# Full paths of changed fields can pass 16 MB, and a shortened array shows only in `truncatedArrays`.
_CHANGED_PATHS = {
    "$concatArrays": [
        {"$map": {"input": {"$objectToArray": "$updateDescription.updatedFields"}, "in": "$$this.k"}},
        "$updateDescription.removedFields",
        {"$ifNull": ["$updateDescription.truncatedArrays.field", []]},
    ]
}
_EVENT = {
    "op": "$operationType",
    "in": "$ns.coll",
    "to": "$to.coll",
    "id": "$documentKey._id",
    "time": "$clusterTime",
    "wall": "$wallTime",
    "txn": "$txnNumber",
    "session": "$lsid.id",
    "fields": {
        "$setUnion": {"$map": {"input": _CHANGED_PATHS, "in": {"$first": {"$split": ["$$this", "."]}}}}
    },
}


class Stream:
    def __init__(self, cursor: Any) -> None:
        self._cursor = cursor

    @classmethod
    async def open(cls, db: Database, wanted: Filter, after: Timestamp, *, sharded: bool) -> Self:
        """Starting at a time, unlike at a token, works whatever the filter was before."""
        start = {"startAtOperationTime": Timestamp(after.time, after.inc + 1), "showExpandedEvents": True}
        pipeline = [{"$changeStream": start}, *wanted.pipeline()]
        wait = _SHARDED_AWAIT_MS if sharded else _AWAIT_MS
        return cls(await db.aggregate(pipeline, batchSize=BATCH, maxAwaitTimeMS=wait))

    @property
    def ended(self) -> bool:
        return not self._cursor.alive

    async def batch(self) -> list[Document]:
        """The events of one reply of the server."""
        try:
            async with asyncio.timeout(_SILENCE):
                first = await self._cursor.try_next()
        except TimeoutError:
            raise NetworkTimeout("The change stream fell silent.") from None
        events = [] if first is None else [first]
        while self._cursor._has_next():  # no public method tells where a reply ends
            events.append(await self._cursor.try_next())
        return events

    async def close(self) -> None:
        with suppress(PyMongoError, TimeoutError):
            async with asyncio.timeout(1):
                await self._cursor.close()
