"""Cuts: a cluster time, with everything that changed since the one before.

Many events can share one cluster time, so an event's time is a cut only once nothing else with that
time can follow. That is so when a later event has come, such as a tick; and on a replica set also
when the server's reply was not full, because it ends a reply early only at the end of the oplog,
between two entries. A sharded cluster merges several oplogs and gives no such assurance.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import bson
from bson import Timestamp

from materializer.feed.causes import Cause
from materializer.feed.stream import BATCH, MARKERS, REMOVALS, WRITES, Filter
from materializer.records import DAEMONS, LEASES, REQUESTS, TICKS, VIEWS
from storage.driver import Document, pack_id
from storage.stream import just_before

_CONTROL = (VIEWS, REQUESTS, LEASES, DAEMONS, TICKS)
_ROOMY = 250_000
"""A reply of more bytes than this may have ended because the next event did not fit in its 16 MB."""


@dataclass
class Touched:
    """The changed documents of one collection."""

    by_fields: defaultdict[frozenset[str] | None, set[bytes]] = field(
        default_factory=lambda: defaultdict(set)
    )
    """Ids by the top-level fields that changed; None where any may have."""
    count: int = 0
    rerun: Cause | None = None
    """Why the ids do not tell the whole story, if they do not."""

    def ids(self, read: frozenset[str] | None = None) -> set[bytes]:
        """Of the documents in which a field of `read` changed."""
        relevant = (
            ids for fields, ids in self.by_fields.items() if fields is None or read is None or fields & read
        )
        return set().union(*relevant)


@dataclass
class Cut:
    previous: Timestamp
    time: Timestamp
    first_wall: datetime | None = None
    last_wall: datetime | None = None
    written: defaultdict[str, Touched] = field(default_factory=lambda: defaultdict(Touched))
    tampered: defaultdict[str, Touched] = field(default_factory=lambda: defaultdict(Touched))
    """Writes to targets that bypassed the storage."""
    control: defaultdict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    """The `_id`s of changed documents in the daemons' own collections."""
    redefined: set[str] = field(default_factory=set)
    """Collections and standard views that were created, modified, dropped or renamed."""
    removed: set[str] = field(default_factory=set)
    """Of those, the ones that lost their documents."""
    gap: bool = False
    """Anything may have happened: the database was dropped, or events were lost."""

    @property
    def has_news(self) -> bool:
        return bool(
            self.written or self.tampered or self.redefined or self.gap or self.control.keys() - {TICKS}
        )


class Cutter:
    """Turns events, in stream order, into cuts."""

    def __init__(self, wanted: Filter, after: Timestamp, *, sharded: bool, max_ids: int) -> None:
        self._wanted = wanted
        self._sharded = sharded
        self._max_ids = max_ids
        self._marked: set[tuple[Any, int]] = set()
        self.open = Cut(after, after)
        """The events that no cut covers yet."""

    def feed(self, events: Sequence[Document]) -> Cut | None:
        """Take one reply of the server, and give the cut that it completes, if any."""
        if not events:
            return None
        last = events[-1]["time"]
        if not self._sharded and not _may_be_full(events):
            self.add(events)
            return self.cut(max(last, self.open.previous))
        split = bisect_left(events, last, key=lambda event: event["time"])
        self.add(events[:split])
        complete = self.open.time < last and just_before(last) > self.open.previous
        cut = self.cut(just_before(last)) if complete else None
        self.add(events[split:])
        return cut

    def cut(self, time: Timestamp) -> Cut:
        cut, self.open = self.open, Cut(time, time)
        cut.time = time
        self._marked.clear()
        return cut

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
            elif collection in MARKERS:
                self._marked.add((event["session"], event["txn"]))
            elif collection in _CONTROL:
                cut.control[collection].append(event["id"])
            else:
                self._add_write(event)

    def _add_write(self, event: Document) -> None:
        collection, session = event["in"], event.get("session")
        proper = session is not None and (
            session in self._wanted.sessions or (session, event["txn"]) in self._marked
        )
        if collection in self._wanted.sources:
            touched = self.open.written[collection]
            self._note(touched, event)
            if self._sharded and session is not None and not proper:
                # It shows in snapshots before the time of its events, so the past may already hold it.
                touched.rerun = "sharded_transaction"
        if collection in self._wanted.targets and not proper:
            self._note(self.open.tampered[collection], event)

    def _note(self, touched: Touched, event: Document) -> None:
        touched.count += 1
        if touched.count > self._max_ids:
            touched.rerun = "too_many_changes"
            touched.by_fields.clear()
            touched.by_fields[None].add(pack_id(event["id"]))
        else:
            fields = event.get("fields")
            touched.by_fields[None if fields is None else frozenset(fields)].add(pack_id(event["id"]))

    def _add_catalog_change(self, event: Document) -> None:
        names = {event[end] for end in ("in", "to") if end in event}
        self.open.redefined |= names
        if event["op"] in REMOVALS:
            self.open.removed |= names
        self.open.gap |= event["op"] == "dropDatabase"


def _may_be_full(events: Sequence[Document]) -> bool:
    return len(events) >= BATCH or len(bson.encode({"": events})) > _ROOMY
