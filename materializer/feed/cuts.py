"""Cuts: a cluster time, with everything that changed since the one before.

A time is a cut once every event up to it has arrived, and the snapshot at it holds the writes of all
those events. "Cuts" in docs/explanation/architecture.md says how each is known.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, TypeAlias

from bson import Timestamp

from materializer.databases import qualified
from materializer.feed.stream import INDEXING, MARKERS, REMOVALS, WRITES, Filter, Reply
from materializer.feed.touched import MAX_IDS, Fields, Touched
from materializer.records import BUILDS, DAEMONS, LEASES, NUDGE, REQUESTS, TICKS, VIEWS
from materializer.records.table_names import owner_of_table
from storage.reading.stream import just_before
from storage.server.driver import Document
from storage.values import raw

_CONTROL = (VIEWS, REQUESTS, LEASES, DAEMONS, TICKS)

_Transaction: TypeAlias = tuple[Any, int | None]
"""A session and a number, which are both None for a write outside a transaction."""
AreVisible: TypeAlias = Callable[[Sequence[Document]], Awaitable[bool]]
"""Whether the documents of these insert events are in the snapshot at the time that the events share."""


@dataclass
class Cut:
    previous: Timestamp
    time: Timestamp
    first_wall: datetime | None = None
    last_wall: datetime | None = None
    written: dict[str, Touched] = field(default_factory=dict)
    tampered: dict[str, Touched] = field(default_factory=dict)
    """Writes to targets that bypassed the storage, and writes to tables that no daemon made."""
    control: defaultdict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    """The `_id`s of changed documents in the daemons' own collections."""
    redefined: set[str] = field(default_factory=set)
    """Collections and standard views that were created, modified, dropped or renamed."""
    removed: set[str] = field(default_factory=set)
    """Those of the above that lost their documents."""
    filled: set[tuple[str, str]] = field(default_factory=set)
    """Hidden collections of first rows, each with the target that it replaced. These are not `removed`."""
    reindexed: set[str] = field(default_factory=set)
    """Collections on which an index was created, dropped, hidden or otherwise modified."""
    gap: bool = False
    """Anything may have happened: the database was dropped, or events were lost."""
    lost: set[str] = field(default_factory=set)
    """The source databases of which the same is true."""
    refused: set[str] = field(default_factory=set)
    """The source databases that the daemon's user may no longer follow."""

    @property
    def has_news(self) -> bool:
        changed = self.written or self.tampered or self.redefined or self.reindexed
        return bool(changed or self.gap or self.control.keys() - {TICKS})

    @property
    def nudges(self) -> list[str]:
        """For each tick of a waiting client, the view that it names, or else an empty text."""
        ticks = (tick.partition("/") for tick in self.control.get(TICKS, ()))
        return [view for start, _, view in ticks if start == NUDGE]

    def in_database(self, database: str) -> "Cut":
        """This cut of a source database's stream, with qualified names."""
        named = partial(qualified, database)
        return Cut(
            self.previous,
            self.time,
            self.first_wall,
            self.last_wall,
            {named(name): touched for name, touched in self.written.items()},
            redefined=set(map(named, self.redefined)),
            removed=set(map(named, self.removed.union(target for _, target in self.filled))),
            reindexed=set(map(named, self.reindexed)),
            lost={database} if self.gap else set(),
        )

    def followed_by(self, later: "Cut") -> "Cut":
        """Become the cut that covers both."""
        self.time, self.gap = later.time, self.gap or later.gap
        self.first_wall, self.last_wall = (
            self.first_wall or later.first_wall,
            later.last_wall or self.last_wall,
        )
        self.absorb(later.written, later.tampered)
        for collection, ids in later.control.items():
            self.control[collection] += ids
        self.redefined |= later.redefined
        self.removed |= later.removed
        self.filled |= later.filled
        self.reindexed |= later.reindexed
        return self

    def absorb(self, written: Mapping[str, Touched], tampered: Mapping[str, Touched] | None = None) -> None:
        for own, others in ((self.written, written), (self.tampered, tampered or {})):
            for collection, touched in others.items():
                own.setdefault(collection, Touched(touched.max_ids)).absorb(touched)


class Cutter:
    """Turns events, in stream order, into cuts."""

    def __init__(
        self, wanted: Filter, after: Timestamp, are_visible: AreVisible, *, sharded: bool, max_ids: int
    ) -> None:
        self._wanted = wanted
        self._are_visible = are_visible
        self._sharded = sharded
        self._max_ids = max(max_ids, MAX_IDS)
        self._marked: set[_Transaction] = set()
        self._suspects: defaultdict[str, set[_Transaction]] = defaultdict(set)
        """Who wrote to each of the `tampered`. Each shard logs its part of a transaction at its own time, so
        the marker may be yet to come."""
        self._inserts: list[Document] = []
        """The latest inserts outside transactions, which share one time."""
        self.open = Cut(after, after)
        """The events that no cut covers yet."""

    async def feed(self, reply: Reply) -> Cut | None:
        """Take one reply of the server, and give the cut that it completes, if any."""
        events = reply.events
        if not events:
            return None
        last = events[-1]["time"]
        if not self._sharded and not reply.may_be_full:
            self.add(events)
            is_cut = reply.clock == last or await self._is_between_batches(last)
            return self.cut(max(last, self.open.previous)) if is_cut else None
        split, time = bisect_left(events, last, key=lambda event: event["time"]), just_before(last)
        self.add(events[:split])
        has_all = self.open.time < last and time > self.open.previous
        cut = self.cut(time) if has_all and await self._is_between_batches(time) else None
        self.add(events[split:])
        return cut

    async def through(self, time: Timestamp) -> list[Cut]:
        """Give the cuts that are complete, now that every event up to this time has arrived."""
        last = self.open.time
        if time <= self.open.previous or time < last or not await self._is_between_batches(time):
            return []
        # The time itself may be inside a batch of another database, so no change is given that time.
        return [self.cut(each) for each in sorted({last, time} - {self.open.previous})]

    def cut(self, time: Timestamp) -> Cut:
        cut, self.open = self.open, Cut(time, time)
        cut.time = time
        for collection, writers in self._suspects.items():
            if writers <= self._marked:
                del cut.tampered[collection]
        self._marked.clear()
        self._suspects.clear()
        return cut

    def part(self, time: Timestamp) -> Cut | None:
        """Hand over some of the coming cut's changes early, if it is running out of room for them."""
        cut = self.open
        if all(len(touched) < self._max_ids // 2 for touched in cut.written.values()):
            return None
        written, cut.written = cut.written, {}
        return Cut(cut.previous, time, cut.first_wall, cut.last_wall, written)

    def add(self, events: Sequence[Document]) -> None:
        if not events:
            return
        cut = self.open
        cut.gap |= events[0]["time"] <= cut.previous  # it belonged to a cut that is gone
        cut.time, cut.last_wall = events[-1]["time"], events[-1]["wall"]
        cut.first_wall = cut.first_wall or events[0]["wall"]
        for event in events:
            collection = event.get("in")
            if event["op"] not in WRITES:
                self._add_catalog_change(event)
            elif collection in MARKERS or (collection == LEASES and "txn" in event):
                self._marked.add((event["session"], event["txn"]))
            elif collection in _CONTROL:
                cut.control[collection].append(raw.loosely(event["id"])["k"])
            else:
                self._add_write(event)
        self._note_inserts(events)

    async def _is_between_batches(self, time: Timestamp) -> bool:
        """Whether no batch of inserts spans this time. A batch's entries have consecutive times."""
        if not self._inserts or self._inserts[0]["time"] != time:
            return True
        # On a replica set they are of one oplog entry, which becomes visible all at once.
        return await self._are_visible(self._inserts if self._sharded else self._inserts[-1:])

    def _note_inserts(self, events: Sequence[Document]) -> None:
        last = events[-1]["time"]
        if self._inserts and self._inserts[0]["time"] != last:
            self._inserts = []
        latest = events[bisect_left(events, last, key=lambda event: event["time"]) :]
        self._inserts += [
            event
            for event in latest
            if event["op"] == "insert" and "txn" not in event and event["in"] != TICKS
        ]

    def _add_write(self, event: Document) -> None:
        collection, session = event["in"], event.get("session")
        proper = session is not None and (
            session in self._wanted.sessions or (session, event["txn"]) in self._marked
        )
        if collection in self._wanted.sources:
            touched = self._note(self.open.written, event)
            # It shows in snapshots before the time of its events, so the past may already hold it.
            touched.in_sharded_transaction |= self._sharded and session is not None
        if (collection in self._wanted.targets or owner_of_table(collection)) and not proper:
            self._note(self.open.tampered, event)
            if self._sharded:
                self._suspects[collection].add((session, event.get("txn")))

    def _note(self, collections: dict[str, Touched], event: Document) -> Touched:
        touched = collections.get(event["in"])
        if touched is None:
            touched = collections[event["in"]] = Touched(self._max_ids)
        names, touched.latest = event.get("fields"), event["time"]
        touched.add(event["id"], None if names is None else _shared(tuple(names)))
        return touched

    def _add_catalog_change(self, event: Document) -> None:
        names = {event[end] for end in ("in", "to") if end in event}
        if event["op"] in INDEXING or "index" in event:
            self.open.reindexed |= names
        if event["op"] not in INDEXING:
            self.open.redefined |= names
        if event["op"] == "rename" and event["in"].startswith(BUILDS):
            self.open.filled.add((event["in"], event["to"]))
        elif event["op"] in REMOVALS:
            self.open.removed |= names
        self.open.gap |= event["op"] == "dropDatabase"


@lru_cache(maxsize=256)
def _shared(names: tuple[str, ...]) -> Fields:
    """One set for the many documents that change alike, since a set is several times larger than an id."""
    return frozenset(names)
