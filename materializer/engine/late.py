"""Finding *late* documents: inserts and updates that fall under dates which were frozen already.

No step sees them, since it leaves out what only frozen rows need. So the changed documents go through the
plan's probes, as they are now and as they were. A deleted one is only looked up by its `_id`, and not found.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping, Sequence, Set
from contextlib import aclosing
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import NamedTuple

from bson import DatetimeMS, Timestamp
from more_itertools import map_reduce
from pymongo.errors import OperationFailure, PyMongoError

from materializer.batching import in_chunks
from materializer.engine.context import StepContext
from materializer.engine.inputs import Changed, InputRows
from materializer.engine.request import Oplog
from materializer.feed.feed import is_beyond_reach
from materializer.feed.past_writes import PastWrites
from materializer.operators.base.keys import Keys
from materializer.operators.base.queries import Query
from materializer.pipeline.partitions import PARTITION
from materializer.pipeline.stages import Pipeline, Stage
from materializer.pipeline.tags import TAG
from materializer.plan.date_probes import probes
from materializer.targets.freezing import Horizon, Thaw, expired_by
from materializer.targets.late_spans import Late, with_late, with_unread
from materializer.targets.pairs import Findings
from materializer.targets.row_dates import DAY, as_datetime
from materializer.tasks import together
from materializer.views.definition import Definition
from storage.server.driver import Document
from storage.server.faults import Fault, fault_of, is_refusal
from storage.values import raw
from storage.values.raw import Encoded, Key, Wrapped

_LONGEST_REPLAY = 60.0
"""Seconds. The step has yet to read its snapshot."""
_OUTAGE = 60.0
_FEW_FAILURES = 20
_MOST_REMEMBERED = 100_000
_NO_PAST = (Fault.SNAPSHOT_GONE, Fault.SNAPSHOT_UNAVAILABLE)

_Dates = set[tuple[Key, str, float]]
"""Documents, each with a partition and a date that it falls under."""


class _Search(NamedTuple):
    """Where to read documents, and which of their dates count."""

    context: StepContext
    horizon: Horizon
    query: Callable[[Sequence[Key]], Query]
    ways: Sequence[Pipeline]


class LateSearch:
    """Looks through the changes of one step, and counts the late ones in its `freezing`."""

    def __init__(
        self, context: StepContext, view: Definition, freezing: Document, seen: Timestamp, counted: Set[int]
    ) -> None:
        """Earlier steps have looked through all changes up to the cut `seen`, and some were `counted`."""
        assert context.horizon is not None
        self._counted_before = counted
        self.counted: set[int] = set()
        """On shards, a digest of each late document as it is now, for the next search."""
        self.freezing, self._horizon, self._plan = freezing, context.horizon, context.plan
        # A join that a date needs may be read a moment early or late.
        self._now = context.but(is_diagnosing=True, inputs=replace(context.inputs))
        self._then = self._now.but(as_of=seen, inputs=InputRows())
        self._may_fail = view.max_skipped if context.plan.failures else _FEW_FAILURES
        self._with_deletes: set[str] = set()

    async def through(self, changed: Changed, oplog: Oplog, *, is_all: bool) -> None:
        """Unless the `changed` ids are all that there are, the others come from the oplog."""
        if Thaw() in self._horizon.thaws or self._plan.has_no_events:
            return
        unnamed = [name for name in self._probes if not is_all or changed.get(name, ()) is None]
        for name in self._probes.keys() - unnamed:
            await self._among(name, changed.get(name) or ())
        try:
            async with asyncio.timeout(_LONGEST_REPLAY):
                is_whole = await self._in_the_oplog(oplog, unnamed)
        except (PyMongoError, TimeoutError) as error:
            if not (isinstance(error, TimeoutError) or is_beyond_reach(error)):
                raise
            is_whole = False
        if not is_whole:
            self._note_unread()

    async def _in_the_oplog(self, oplog: Oplog, unnamed: Sequence[str]) -> bool:
        since, life = self._then.as_of, self._plan.shortest_life or math.inf
        reads = {name: self._plan.inputs[name].fields for name in self._probes}
        until = max(map(self._now.time_of, unnamed), default=since)
        if since < until and not await oplog.changed(
            {n: reads[n] for n in unnamed}, since, until, self._among
        ):
            return False
        # In an outage a document can be written and then expire, and only the oplog still tells.
        if life < math.inf and self._now.as_of.time - since.time > min(_OUTAGE, life / 24):
            for name in sorted(self._with_deletes):
                async with aclosing(oplog.writes(name, reads[name], since, self._now.as_of)) as batches:
                    await self._count_expired(name, batches, expired_by(self._now.as_of, life))
        return True

    async def _count_expired(self, collection: str, batches: AsyncIterator[PastWrites], bound: float) -> None:
        """Count the writes to documents that no longer exist, and that fell under dates before the bound."""
        horizon, ways = (
            replace(self._horizon, floors=(), settled=bound, thaws=(), behind=None),
            self._probes[collection],
        )
        known: set[Key] = set()
        async for documents, updated in batches:
            by_key = {raw.key_of(raw.stored_id(each)): each for each in documents}
            gone = {*by_key, *updated} - known
            gone -= (
                (await self._read(self._now, collection, list(gone), frozenset())).keys() if gone else set()
            )
            known |= gone
            as_written = _Search(self._now, horizon, partial(_among_given, by_key), ways)
            self._count(collection, await self._probed(as_written, list(gone & by_key.keys())))
            try:
                as_before = _Search(self._then, horizon, partial(self._query, collection), ways)
                self._count(collection, await self._probed(as_before, list(gone - by_key.keys())))
            except OperationFailure as error:
                if fault_of(error) not in _NO_PAST:
                    raise
                self._note_unread()

    @cached_property
    def _probes(self) -> dict[str, list[Pipeline]]:
        return self._probes_for(filters=True)

    def _probes_for(self, *, filters: bool) -> dict[str, list[Pipeline]]:
        plan, fields = self._plan, [*self._horizon.fields, *[PARTITION] * bool(self._plan.partitioning)]
        found = probes(plan.source, plan.as_written, fields, plan.dated_by, filters=filters)
        return dict(map_reduce(found, lambda each: each[0], lambda each: each[1]))

    async def _among(self, collection: str, ids: Collection[Wrapped]) -> None:
        for keys in in_chunks(map(raw.canonical, ids), len):
            present = list(await self._read(self._now, collection, keys, frozenset()))
            self._with_deletes.update([collection] * (len(present) < len(keys)))
            self._count(collection, await self._dates(collection, present) if present else set())

    def _count(self, collection: str, dates: _Dates) -> None:
        if dates:
            spans = with_late(self.freezing.get("late", ()), _each_once(collection, dates), self._plan)
            self.freezing = {**self.freezing, "late": spans}

    async def _dates(self, collection: str, keys: Sequence[Key]) -> _Dates:
        """The frozen dates that these documents fall or fell under, if they have changed."""
        search = _Search(self._now, self._horizon, partial(self._query, collection), self._probes[collection])
        try:
            now, then = await together(
                self._probed(search, keys), self._probed(search._replace(context=self._then), keys)
            )
            return await self._changed(collection, now | then)
        except OperationFailure as error:
            if fault_of(error) not in _NO_PAST:
                raise
        # Any of them may have passed the filters before it changed.
        scope = [{"$match": dict(self._plan.scope)}] * self._plan.inputs[collection].confined
        unfiltered = [[*scope, *each] for each in self._probes_for(filters=False)[collection]]
        return await self._probed(search._replace(ways=[*search.ways, *unfiltered]), keys)

    async def _changed(self, collection: str, dates: _Dates) -> _Dates:
        """A step can be told of a change twice, ahead of its cut, or of one that the view does not read."""
        if not dates:
            return dates
        keys, fields = list({key for key, _, _ in dates}), self._plan.inputs[collection].fields
        now, then = await together(
            self._read(self._now, collection, keys, fields), self._read(self._then, collection, keys, fields)
        )
        unchanged = {key for key in keys if now.get(key) == then.get(key)}
        if self._plan.setting.sharded:
            # There a snapshot can have a change before its event, so the news needs another explanation.
            digests = {key: hash((collection, key, now.get(key))) for key in keys}
            told_again = {key for key in unchanged if digests[key] in self._counted_before}
            unchanged = told_again | await self._told_ahead(collection, unchanged - told_again, now)
            late = (digests[key] for key in keys if key in told_again or key not in unchanged)
            self.counted.update(islice(late, _MOST_REMEMBERED - len(self.counted)))
        return {each for each in dates if each[0] not in unchanged}

    async def _told_ahead(self, collection: str, keys: set[Key], now: Mapping[Key, int]) -> set[Key]:
        """Those of the documents that have changed since the cut, at which they had these digests."""
        if not keys:
            return keys
        time = (await self._now.tables.db.command("ping"))["operationTime"]
        present = self._then.but(as_of=max(time, self._now.time_of(collection)))
        since = await self._read(present, collection, list(keys), self._plan.inputs[collection].fields)
        return {key for key in keys if since.get(key) != now.get(key)}

    async def _read(
        self, context: StepContext, collection: str, keys: Sequence[Key], fields: frozenset[str] | None
    ) -> dict[Key, int]:
        """A digest of these fields, for each of the documents that exists."""
        is_plain = fields is not None and all(name and name[0] != "$" for name in fields)
        only = [{"$project": dict.fromkeys(["_id", *sorted(fields or ())], 1)}] * is_plain
        return {
            raw.key_of(raw.stored_id(document)): hash(document)
            async for batch in context.batches(self._query(collection, keys).then(only))
            for document in batch
        }

    async def _probed(self, search: _Search, keys: Sequence[Key]) -> _Dates:
        """A document on which a probe fails has no date, and is for the step to deal with."""
        found: _Dates = set()
        try:
            for stages in search.ways if keys else ():
                query = search.query(keys).then([*stages, _only_old(search.horizon)])
                found.update(*(_frozen(search, each) for each in await search.context.read(query)))
        except OperationFailure as error:
            if not is_refusal(error):
                raise
            self._may_fail -= len(keys) == 1 and search.context is self._now
            if self._may_fail < 0:
                self._note_unread()
            elif len(keys) > 1:
                for half in (keys[: len(keys) // 2], keys[len(keys) // 2 :]):
                    found |= await self._probed(search, half)
        return found

    def _query(self, collection: str, keys: Sequence[Key]) -> Query:
        return self._plan.scans[collection].queries(Keys(keys), self._now.pending)[0]

    def _note_unread(self) -> None:
        spans = with_unread(self.freezing.get("late", ()), _all_open_from(self._horizon), self._plan)
        self.freezing = {**self.freezing, "late": spans}


def _among_given(documents: Mapping[Key, Encoded], keys: Sequence[Key]) -> Query:
    return Query(None, documents=[documents[key] for key in keys])


def _all_open_from(horizon: Horizon) -> float:
    return max([horizon.settled, *(floor["before"] for floor in horizon.floors)])


def _only_old(horizon: Horizon) -> Stage:
    """A stage that keeps at least the frozen dates. Those in texts compare as the texts do."""
    bound = _all_open_from(horizon)
    limits = DatetimeMS(int(max(bound, -(2**63)))), as_datetime(bound + 2 * DAY).date().isoformat()
    return {"$match": {"$or": [{field: {"$lt": limit}} for field in horizon.fields for limit in limits]}}


def _frozen(search: _Search, probed: Encoded) -> _Dates:
    prefix, row = search.context.naming.without_partition(probed)
    date = search.horizon.date_in(row)
    if date is None or not search.horizon.is_settled(row, prefix):
        return set()
    return {(raw.canonical(raw.inner(raw.fields(row)[TAG.encode()])), prefix, date)}


def with_outgrown(freezing: Document, findings: Findings, context: StepContext) -> Document:
    """Count once each frozen date whose rows would now be otherwise, though no late document shows it."""
    assert context.horizon is not None
    spans, since = freezing.get("late", ()), max(freezing.get("defined", -math.inf), context.horizon.expired)

    def is_known(prefix: str, date: float) -> bool:
        return any(Thaw(each["first"], each["last"], each["prefix"]).covers(date, prefix) for each in spans)

    dates = {each for each in findings.outgrown if each.date >= since} | findings.in_the_way
    late = [Late(prefix, date, date) for prefix, date in dates if not is_known(prefix, date)]
    return {**freezing, "late": with_late(spans, late, context.plan)} if late else freezing


def _each_once(collection: str, dates: _Dates) -> Iterator[Late]:
    for key, own in map_reduce(sorted(dates), lambda each: each[0]).items():
        prefix, *others = {prefix for _, prefix, _ in own}
        times = [date for _, _, date in own]
        yield Late(None if others else prefix, min(times), max(times), collection, raw.as_wrapped(key))
