"""Updating the application's documents, outside any transaction.

An open transaction would make the application's own writes fail or wait, and for over a minute if its daemon
died. So no lease can fence these updates. Each has two conditions in its place: the document still holds
what was read, and the server's clock is before the end of the daemon's *permit*.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import NamedTuple

from bson import Timestamp
from more_itertools import chunked, map_reduce
from pymongo.errors import DocumentTooLarge, OperationFailure, WriteConcernError, WriteError

from materializer.batching import in_chunks
from materializer.into.matching import BLOCKED, Held, Matcher, Values, among
from materializer.records import LEASES, VIEWS
from materializer.records.leases import Lease, LeaseLost
from storage.server.driver import MAJORITY, Database, Document, aggregate, bookkeeping
from storage.server.faults import is_refusal, message_of
from storage.values import raw
from storage.values.raw import Tagged, Wrapped

PERMIT_SECONDS = 3.0
"""How long a view's last daemon can still begin an update after the view was removed or taken over."""

_LONGEST_COMPARED = 1000
"""Bytes. Sending a longer old value along could make a statement too large."""
_IN_A_STATEMENT = 1000
_ON_ID = raw.nested({b"_id": raw.tagged(1)})


class Edit(NamedTuple):
    document: Held
    wanted: Values


@dataclass
class Outcome:
    """What became of some edits. The server counts the documents that it changed, but does not name them."""

    sent: set[Wrapped] = field(default_factory=set)
    """The documents that did not refuse."""
    refused: dict[Wrapped, str] = field(default_factory=dict)
    """The others, each with the cause."""
    matched: int = 0
    changed: int = 0
    time: Timestamp | None = None
    """No write was later than this."""


class Permit:
    """Until when, by the server's clock, a lease's holder may begin an update."""

    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self._asked, self._end = -math.inf, datetime.min

    async def end(self) -> datetime:
        """Renew it once a third has passed. Raises `LeaseLost` if the view is gone or has a new holder."""
        if (now := time.monotonic()) - self._asked > PERMIT_SECONDS / 3:
            lease = self._lease
            stages: list[Document] = [
                {"$match": {"_id": lease.view, "term": lease.term}},
                {"$lookup": {"from": VIEWS, "localField": "_id", "foreignField": "_id", "as": "view"}},
                {"$unwind": "$view"},
                {"$project": {"now": "$$NOW"}},
            ]
            if not (found := await aggregate(bookkeeping(lease.db, LEASES), stages)):
                raise LeaseLost(f"Lost the lease of {lease.view!r}.")
            self._asked, self._end = now, found[0]["now"] + timedelta(seconds=PERMIT_SECONDS)
        return self._end


@dataclass(frozen=True)
class Writer:
    """Sends edits. Documents that hold the same values and need the same values share one statement."""

    documents_db: Database
    matcher: Matcher
    permit: Permit

    async def write(self, edits: Sequence[Edit]) -> Outcome:
        outcome, possible = Outcome(), []
        for edit in edits:
            if cause := self._obstacle(edit):
                outcome.refused[edit.document.id] = cause
            else:
                possible.append(edit)
        alike = map_reduce(
            possible, lambda each: (each.document.matched_by, each.document.values, each.wanted)
        )
        failed = await self._send(
            [some for each in alike.values() for some in chunked(each, _IN_A_STATEMENT)], outcome
        )
        # A statement ends at the first document that refuses, and does not say which that is.
        await self._send([[edit] for edit in failed], outcome)
        outcome.sent = {edit.document.id for edit in possible} - outcome.refused.keys()
        return outcome

    async def _send(self, groups: list[list[Edit]], outcome: Outcome) -> list[Edit]:
        """Send a statement for each group. Gives the edits of the larger groups that met a refusal."""
        failed: list[Edit] = []
        for some in in_chunks(groups, _size_of):
            for place, error in await self._command(some, outcome):
                if not is_refusal(error):
                    raise error
                if len(some[place]) > 1:
                    failed += some[place]
                else:
                    outcome.refused[some[place][0].document.id] = message_of(error)
        return failed

    async def _command(self, groups: list[list[Edit]], outcome: Outcome) -> list[tuple[int, Exception]]:
        """Gives each statement's error, with its place."""
        in_time = raw.tagged({"$lt": ["$$NOW", await self.permit.end()]})
        command = {
            "update": self.matcher.owned.collection,
            "updates": [raw.sendable(self._statement(group, in_time)) for group in groups],
            "ordered": False,
            "writeConcern": MAJORITY.document,
        }
        try:
            reply = await self.documents_db.command(command, codec_options=raw.LENIENT)
        except (DocumentTooLarge, OperationFailure) as error:
            if len(groups) > 1:
                raise
            return [(0, error)]
        if concern := reply.get("writeConcernError"):
            raise WriteConcernError(concern["errmsg"], concern["code"], concern)
        outcome.matched, outcome.changed = outcome.matched + reply["n"], outcome.changed + reply["nModified"]
        outcome.time = reply["operationTime"]
        errors = reply.get("writeErrors", ())
        return [(each["index"], WriteError(each["errmsg"], each["code"], each)) for each in errors]

    def _statement(self, group: Sequence[Edit], in_time: Tagged) -> bytes:
        """It is always `multi`, under which the server never changes a shard key."""
        (held, wanted), fields = group[0], self.matcher.owned.fields
        as_read = zip((*self.matcher.guarded, *fields), (*held.matched_by, *held.values), strict=True)
        query = {b"_id": among([raw.unwrap(edit.document.id) for edit in group]), b"$expr": in_time}
        conditions = [
            raw.nested({path.encode(): _holds(value)}) for path, value in as_read if value != BLOCKED
        ]
        query |= {b"$and": raw.array(conditions)} if conditions else {}
        update: dict[bytes, dict[bytes, Tagged]] = {}
        for path, old, new in zip(fields, held.values, wanted, strict=True):
            if old != BLOCKED:
                update.setdefault(b"$set" if new else b"$unset", {})[path.encode()] = new or raw.tagged(1)
        change = raw.nested({name: raw.nested(values) for name, values in update.items()})
        return raw.document(
            {b"q": raw.nested(query), b"u": change, b"multi": raw.tagged(True), b"hint": _ON_ID}
        )

    def _obstacle(self, edit: Edit) -> str | None:
        """Say why a dotted path cannot be written, if one cannot."""
        if BLOCKED not in edit.document.values and BLOCKED not in edit.wanted:
            return None
        for path, old, new in zip(self.matcher.owned.fields, edit.document.values, edit.wanted, strict=True):
            if new == BLOCKED:
                return f"its row has an array on the way to {path!r}"
            if new and old == BLOCKED:
                return f"a field on the way to {path!r} holds no document"
        return None


def _holds(value: Tagged | None) -> Tagged:
    """A condition that a field meets for as long as it has this value."""
    if value is None or len(value) > _LONGEST_COMPARED or raw.kind_of(value) == raw.UNDEFINED:
        return raw.tagged({"$exists": value is not None})
    return raw.nested({b"$eq": value})


def _size_of(group: Sequence[Edit]) -> int:
    held, wanted = group[0]
    compared = sum(
        min(len(value or b""), _LONGEST_COMPARED) + 50 for value in (*held.matched_by, *held.values)
    )
    return (
        compared + sum(len(value or b"") for value in wanted) + sum(len(each.document.id) for each in group)
    )
