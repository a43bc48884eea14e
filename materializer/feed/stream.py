"""One change stream on the database, filtered and cut down on the server."""

import asyncio
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import bson
import structlog
from bson import Int64, ObjectId, Regex, Timestamp
from bson.errors import InvalidBSON
from pymongo import ReadPreference
from pymongo.errors import NetworkTimeout, PyMongoError
from pymongo.read_concern import ReadConcern

from materializer.feed.tokens import read_through
from materializer.records import DAEMONS, LEASES, NUDGE, REQUESTS, TABLES, TARGETS, TICKS, VIEWS
from materializer.records.table_names import OWNER_LENGTH, OWNER_START, SENTINEL_ID
from materializer.tasks import cancel
from storage.log import LOGS
from storage.server.driver import CODEC, RAW, Database, Document
from storage.server.faults import message_of
from storage.values.replies import cursor_id, may_wrap_a_symbol

log = structlog.get_logger()

BATCH = 1000
"""Larger batches stall the event loop while they are decoded."""
WRITES = ("insert", "update", "replace", "delete")
REMOVALS = ("drop", "rename", "dropDatabase")
INDEXING = ("createIndexes", "dropIndexes")
MARKERS = (LOGS, TARGETS)
"""A transaction that writes rows properly first writes to one of these."""

_OF_THE_CATALOG = (*REMOVALS, *INDEXING, "create", "modify")
_TABLE = {"$regex": rf"^{re.escape(TABLES)}\."}
_NUDGES = Regex(f"^{NUDGE}(/|$)")
_EVENTS = RAW.with_options(unicode_decode_error_handler="replace")
"""Leaves each id as its bytes. No view can name a field that is not UTF-8, so any decoding of one will do."""
_DECODED_EXACTLY = (int, Int64, ObjectId, str)
_ROOMY = 250_000
"""A reply of more bytes than this may have ended because the next event did not fit in its 16 MB."""
_OF_A_BACKLOG = 100_000
"""A reply of more bytes than this suggests that more events are waiting."""
_CURSOR = "$cmd.aggregate"
_AWAIT_MS, _BRIEF_AWAIT_MS = 5000, 5
_SHARDED_AWAIT_MS = 100
"""A shard tells mongos how far it has got only when a wait ends."""
_SILENCE, _REPLY_EXPECTED = 20.0, 0.2


@dataclass(frozen=True)
class Filter:
    daemon: str
    sessions: tuple[Any, ...]
    """The ids of this daemon's commit sessions, whose own writes to targets are filtered out."""
    sources: frozenset[str] = frozenset()
    targets: frozenset[str] = frozenset()
    owners: frozenset[str] = frozenset()
    """The views whose tables are watched, as the tables' names have them."""
    written: frozenset[str] = frozenset()
    """Every collection of rows or tombstones that those sessions may have written to, at any time."""

    def pipeline(self) -> list[Document]:
        return [{"$match": self._by_collection()}, {"$project": _EVENT}, {"$match": self._exactly()}]

    def _by_collection(self) -> Document:
        """A first filter, which the server applies to every write in the database's oplog.

        It is one expression because the server turns each condition of a query on `ns.coll` into several
        patterns. Those took longer for each inserted document than the insert itself.
        """
        names = [*self.sources, *self.targets, VIEWS, REQUESTS, TICKS, *MARKERS, LEASES, DAEMONS]
        start = {"$substrCP": ["$$name", 0, OWNER_START + OWNER_LENGTH]}
        is_watched = [_among("$$name", names), _among(start, [f"{TABLES}.{owner}" for owner in self.owners])]
        watched = {"$expr": {"$let": {"vars": {"name": "$ns.coll"}, "in": {"$or": is_watched}}}}
        wanted = {"$or": [{"operationType": {"$in": list(_OF_THE_CATALOG)}}, watched]}
        not_ours = {"lsid.id": {"$nin": list(self.sessions)}}
        # Only a condition on every event lets the server skip a transaction without unpacking it.
        if self.sources.isdisjoint(self.written):
            return {**not_ours, **wanted}
        return {"$and": [wanted, {"$or": [not_ours, {"$expr": _among("$ns.coll", self.sources)}]}]}

    def _exactly(self) -> Document:
        """The filter on what `_EVENT` makes of the events that passed the first."""
        not_ours = {"session": {"$nin": list(self.sessions)}}
        writes = [
            {"in": {"$in": [*self.sources, VIEWS, REQUESTS]}},
            {"in": TICKS, "id.k": {"$in": [self.daemon, _NUDGES]}, "op": {"$ne": "delete"}},
            {"in": {"$in": list(self.targets)}, **not_ours},
            {"in": _TABLE, "id.k": {"$ne": SENTINEL_ID}, **not_ours},
            {"in": {"$in": [*MARKERS, LEASES]}, "txn": {"$exists": True}, **not_ours},
            {"in": {"$in": [LEASES, DAEMONS]}, "op": {"$ne": "update"}},
            {"in": LEASES, "fields": "term"},
        ]
        catalog = {"op": {"$in": list(_OF_THE_CATALOG)}, "in": {"$not": _TABLE}}
        return {"$or": [{"op": {"$in": list(WRITES)}, "$or": writes}, catalog, {"op": "rename"}]}


class SourceFilter(Filter):
    """That of a source database, which has only `sources`."""

    def pipeline(self) -> list[Document]:
        is_write = {"operationType": {"$in": list(WRITES)}, "$expr": _among("$ns.coll", self.sources)}
        wanted = {"$or": [{"operationType": {"$in": list(_OF_THE_CATALOG)}}, is_write]}
        return [{"$match": wanted}, {"$project": _EVENT}]


def _among(value: Any, names: Iterable[str]) -> Document:
    return {"$in": [value, {"$literal": sorted(names)}]}


# Full paths of changed fields can pass 16 MB, and a shortened array shows only in `truncatedArrays`.
_CHANGED_PATHS = {
    "$concatArrays": [
        {"$map": {"input": {"$objectToArray": "$updateDescription.updatedFields"}, "in": "$$this.k"}},
        "$updateDescription.removedFields",
        {"$ifNull": ["$updateDescription.truncatedArrays.field", []]},
    ]
}
CHANGED_FIELDS = {
    "$setUnion": {"$map": {"input": _CHANGED_PATHS, "in": {"$first": {"$split": ["$$this", "."]}}}}
}
"""An expression for the top-level names that an update has changed."""
_EVENT = {
    "op": "$operationType",
    "in": "$ns.coll",
    "to": "$to.coll",
    "id": {"k": "$documentKey._id"},
    "index": "$operationDescription.index.name",
    "time": "$clusterTime",
    "wall": "$wallTime",
    "txn": "$txnNumber",
    "session": "$lsid.id",
    "fields": CHANGED_FIELDS,
}


class Reply(NamedTuple):
    """One reply of the server."""

    events: list[Document]
    may_be_full: bool
    clock: Timestamp | None
    """The latest time that the server had given to any write, finished or not, when it replied."""
    read_through: Timestamp | None = None
    """If known: the time up to which this reply and those before it have every event."""


class Stream(ABC):
    @staticmethod
    async def open(
        db: Database, wanted: Filter, after: Timestamp, *, sharded: bool, batch: int = BATCH
    ) -> "Stream":
        """Starting at a time, unlike at a token, works whatever the filter was before."""
        first = Timestamp(after.time, after.inc + 1)
        start = {"startAtOperationTime": first, "showExpandedEvents": True}
        pipeline = [{"$changeStream": start}, *wanted.pipeline()]
        db = db.with_options(_EVENTS, ReadPreference.PRIMARY, read_concern=ReadConcern())
        if sharded:
            options = {"batch_size": batch, "max_await_time_ms": _SHARDED_AWAIT_MS}
            return _Merged(
                await db.watch(
                    pipeline[1:], start_at_operation_time=first, show_expanded_events=True, **options
                )
            )
        stream = _OfOneOplog(db)
        try:
            await stream.begin(pipeline, batch)
        except BaseException:
            await stream.close()
            raise
        return stream

    @property
    @abstractmethod
    def ended(self) -> bool: ...

    async def reply(self, searching: float = 0, *, is_awaited: bool = False) -> Reply:
        """`searching` is how many more seconds the server may need, to get past writes that do not match.

        A reply that `is_awaited` comes soon even if it has no events.
        """
        try:
            async with asyncio.timeout(_SILENCE + searching):
                return await self._reply(is_awaited)
        except TimeoutError:
            raise NetworkTimeout("The change stream fell silent.") from None

    async def close(self) -> None:
        try:
            async with asyncio.timeout(1):
                await self._close()
        except (PyMongoError, TimeoutError) as error:  # the server ends an idle cursor by itself
            log.debug("closing_stream_failed", error=message_of(error))

    @abstractmethod
    async def _reply(self, is_awaited: bool) -> Reply: ...

    @abstractmethod
    async def _close(self) -> None: ...


class _OfOneOplog(Stream):
    """The stream of a replica set. It sends the commands itself, as cursors hide where a reply ends."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._session = db.client.start_session(causal_consistency=False)
        self._id = Int64(0)
        self._first: Any = None
        self._opening: asyncio.Task[Any] | None = None
        """It outlasts a cancellation, as only its reply tells which cursor to end."""
        self._following: asyncio.Task[Any] | None = None
        """In a backlog, the server prepares the next reply while the daemon goes through the last."""

    async def begin(self, pipeline: list[Document], batch: int) -> None:
        command = {"aggregate": 1, "pipeline": pipeline, "cursor": {"batchSize": batch}}
        self._opening = asyncio.create_task(self._ask(command))
        self._first = await asyncio.shield(self._opening)

    @property
    def ended(self) -> bool:
        return not self._id and self._first is None and self._following is None

    async def _reply(self, is_awaited: bool) -> Reply:
        first, self._first = self._first, None
        reply = await (self._following or self._more(is_awaited)) if first is None else first
        self._following, size = None, len(reply.raw)
        if self._id and size > _OF_A_BACKLOG:
            self._following = asyncio.create_task(self._more(is_awaited=True))
            await asyncio.sleep(0)  # so that the request is sent before decoding takes the processor
        reply, events = _decoded(reply, "nextBatch" if first is None else "firstBatch")
        may_be_full = len(events) >= BATCH or size > _ROOMY
        token = None if events else reply["cursor"].get("postBatchResumeToken")
        clock = reply.get("$clusterTime", {}).get("clusterTime")
        return Reply(events, may_be_full, clock, token and read_through(token, sharded=False))

    async def _more(self, is_awaited: bool) -> Any:
        wait = _BRIEF_AWAIT_MS if is_awaited else _AWAIT_MS
        return await self._ask(
            {"getMore": self._id, "collection": _CURSOR, "batchSize": BATCH, "maxTimeMS": wait}
        )

    async def _ask(self, command: Document) -> Any:
        reply = await self._db.command(command, session=self._session, codec_options=_EVENTS)
        self._id = cursor_id(bytes(reply.raw))
        return reply

    async def _close(self) -> None:
        try:
            await cancel([self._following] if self._following else [])
            if self._opening and not self._opening.done():
                await asyncio.wait([self._opening], timeout=_REPLY_EXPECTED)
            if self._id:
                await self._db.command("killCursors", _CURSOR, cursors=[self._id], session=self._session)
        finally:
            await cancel([self._opening] if self._opening else [])
            await self._session.end_session()


class _Merged(Stream):
    """The stream of a sharded cluster, where the end of a reply proves nothing. It keeps to one mongos."""

    def __init__(self, cursor: Any) -> None:
        self._cursor = cursor

    @property
    def ended(self) -> bool:
        return not self._cursor.alive

    async def _reply(self, is_awaited: bool) -> Reply:
        events: list[Document] = []
        deadline = time.monotonic() + _SHARDED_AWAIT_MS / 1000
        while (event := await self._cursor.try_next()) is not None:
            events.append(_exactly(event))
            if len(events) == BATCH or event.get("in") == TICKS or time.monotonic() > deadline:
                break
        token = self._cursor.resume_token if event is None and self._cursor.alive else None
        return Reply(events, True, None, token and read_through(token, sharded=True))

    async def _close(self) -> None:
        await self._cursor.close()


def _decoded(reply: Any, batch: str) -> tuple[Any, list[Document]]:
    """The reply, and its events with each `id` as bytes.

    Decoding a reply at once is several times faster than event by event, but only the usual ids survive it.
    """
    with suppress(InvalidBSON):
        whole = bson.decode(reply.raw, CODEC)
        events: list[Document] = whole["cursor"][batch]
        if not may_wrap_a_symbol(reply.raw) and all(
            type(e["id"].get("k")) in _DECODED_EXACTLY for e in events
        ):
            for event in events:
                event["id"] = bson.encode(event["id"])
            return whole, events
    return reply, list(map(_exactly, reply["cursor"][batch]))


def _exactly(event: Any) -> Document:
    return {**event, "id": bytes(event["id"].raw)}
