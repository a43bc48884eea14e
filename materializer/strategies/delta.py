"""`delta`: adjust each group's stored state by the changed documents, as they were and as they are.

Right when row-local stages surround one `$group` of `$sum`, `$count`, `$avg`, `$min` and `$max`. A
group is read whole only when its extreme left or its sum is in doubt.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Iterable
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import bson

from materializer.feed.snapshots import Batches, Snapshot, collect, id_filters, in_chunks
from materializer.pipeline.stages import Path
from materializer.strategies.ledger import Entry, Ledger
from materializer.strategies.run import Run, Span
from materializer.strategies.selection import group_of, selections
from materializer.strategies.state import GroupStore
from materializer.strategies.sums import InDoubt
from materializer.strategies.tracing import Traced, trace, values_at
from materializer.tasks import each_ahead, together
from storage.driver import Document, decode_exactly

_WORTH_SAMPLING = 50_000
_SAMPLE = 2000

_Changes = dict[bytes, tuple[bytes, bytes]]
"""What `$group` gave and gives for each changed group, encoded; empty where there is no such group."""


class GroupChange(NamedTuple):
    id: bytes
    old: Document | None
    new: Document | None


class _Waiting:
    """The groups' shares of a run, encoded until their turn: as documents they take far more memory."""

    def __init__(self, groups: GroupStore) -> None:
        self._groups = groups
        self.shares: defaultdict[bytes, tuple[list[bytes], list[bytes]]] = defaultdict(lambda: ([], []))

    def add(self, left: list[Document], came: list[Document]) -> None:
        for side, parts in enumerate((left, came)):
            for part in parts:
                self.shares[self._groups.id_of(part["group"]["_id"])][side].append(bson.encode(part))

    def take(self, ids: Iterable[bytes]) -> dict[bytes, Entry]:
        taken = {id_: self.shares.pop(id_, ([], [])) for id_ in ids}
        parts = iter(decode_exactly(b"".join(part for left, came in taken.values() for part in left + came)))
        return {
            id_: Entry(list(islice(parts, len(left))), list(islice(parts, len(came))))
            for id_, (left, came) in taken.items()
        }


async def advance(run: Run) -> None:
    traced = await trace(run)
    paths = [join.local.path for join in run.plan.joins if join.on_groups]
    changes: _Changes = {}
    async for batch in adjusted(run, traced):
        stored = run.groups.put(
            (id_, _with_joins(run, paths, new) if paths and new else new) for id_, _, new in batch
        )
        if run.is_whole:
            await together(stored, _give(run, [new["group"] for _, _, new in batch if new]))
            continue
        await stored
        if run.published or run.publishing:
            changes.update((id_, (_encoded(old), _encoded(new))) for id_, old, new in batch)
    if run.adding is None:
        for id_, state in (await run.groups.joining(traced.joined_values)).items():
            changes.setdefault(id_, (_encoded(state), _encoded(state)))
        await _publish(run, changes)


async def adjusted(run: Run, traced: Traced) -> AsyncIterator[list[GroupChange]]:
    """Each group that the run changes, once."""
    ledger, waiting, id_of = Ledger(group_of(run.plan)), _Waiting(run.groups), run.groups.id_of

    def left_and_came(query: Document) -> Awaitable[tuple[list[Document], list[Document]]]:
        stages = [{"$match": query}, *run.built.stages, *run.plan.head, *ledger.stages()]
        return together(collect(run.source(run.before, stages)), collect(run.source(run.now, stages)))

    async for _, (left, came) in each_ahead(list(id_filters(traced.documents)), left_and_came):
        waiting.add(left, came)
    if run.adding is not None:
        async for parts in _added(run, ledger, run.adding):
            added = [(id_of(part["group"]["_id"]), part) for part in parts]
            if not run.adding.after:  # the first range: every group is new
                yield [GroupChange(id_, None, part) for id_, part in added]
                continue
            entries = waiting.take({id_ for id_, _ in added})
            for id_, part in added:
                entries[id_].came.append(part)
            yield await _applied(run, ledger, entries, await run.groups.get(entries))
    chunks = list(in_chunks(waiting.shares, len))
    async for ids, old in each_ahead(chunks, run.groups.get):
        yield await _applied(run, ledger, waiting.take(ids), old)


async def _added(run: Run, ledger: Ledger, span: Span) -> Batches:
    """The state of each group within the span."""
    sample = None
    void: set[bytes] = set()
    if run.adding_size >= _WORTH_SAMPLING and run.now.time is not None:
        stages = [*span.stages, {"$limit": _SAMPLE}, *run.plan.head, ledger.sample()]
        sample = next(iter(await collect(run.source(run.now, stages))), None)
    head = [*span.stages, *run.plan.head]
    async for parts in run.source(run.now, [*head, *ledger.stages(sample)]):
        void.update(run.groups.id_of(part["group"]["_id"]) for part in parts if "count" not in part)
        yield [part for part in parts if "count" in part]
    if void:
        async for parts in run.source(run.now, [*head, *ledger.stages()]):
            yield [part for part in parts if run.groups.id_of(part["group"]["_id"]) in void]


async def _applied(
    run: Run, ledger: Ledger, entries: dict[bytes, Entry], old: dict[bytes, Document]
) -> list[GroupChange]:
    new: dict[bytes, Document | None] = {}
    for id_, entry in entries.items():
        with suppress(InDoubt):
            new[id_] = ledger.adjusted(old.get(id_), entry)
    if ledger.extremes:
        await _settle_extremes(run, ledger, entries, old, new)
    doubted = entries.keys() - new.keys()
    new |= dict.fromkeys(doubted)
    for narrowed, exact in selections(run.plan, (entries[id_].key for id_ in doubted)):
        stages = [*narrowed, *run.covered.stages, *run.plan.head, *exact, *ledger.stages()]
        for state in await collect(run.source(run.now, stages)):
            if (id_ := run.groups.id_of(state["group"]["_id"])) in doubted:
                new[id_] = state
    return [GroupChange(id_, old.get(id_), new[id_]) for id_ in entries]


async def _settle_extremes(
    run: Run,
    ledger: Ledger,
    entries: dict[bytes, Entry],
    old: dict[bytes, Document],
    new: dict[bytes, Document | None],
) -> None:
    """Only the server knows how values of any type compare. A group in doubt is taken out of `new`."""
    fields = [(id_, name) for id_, state in new.items() if state for name in ledger.extremes]
    candidates = [ledger.candidates(old.get(id_), entries[id_], name) for id_, name in fields]
    best: list[Any] = [next(iter(values), None) for values in candidates]
    contests = [
        {"_id": index, "values": values} for index, values in enumerate(candidates) if len(values) > 1
    ]
    ends = [{"$project": {"min": {"$min": "$values"}, "max": {"$max": "$values"}}}]
    for result in await collect(run.now.through(contests, ends)):
        best[result["_id"]] = result[ledger.extremes[fields[result["_id"]][1]].removeprefix("$")]
    for (id_, name), value in zip(fields, best, strict=True):
        if state := new.get(id_):
            try:
                extreme = ledger.settle(entries[id_], name, value)
                new[id_] = {**state, "group": {**state["group"], name: extreme}}
            except InDoubt:
                del new[id_]


def _with_joins(run: Run, paths: list[Path], state: Document) -> Document:
    """Index the group by the values that later stages join on."""
    values = (value for path in paths for value in values_at(state["group"], path))
    return {**state, "joins": sorted({run.groups.token(value) for value in values})}


async def _give(run: Run, groups: list[Document]) -> None:
    async for batch in run.now.through(groups, run.plan.after):
        await run.diff.give(batch)


def _encoded(state: Document | None) -> bytes:
    return bson.encode(state["group"]) if state else b""


async def _publish(run: Run, changes: _Changes) -> None:
    async def rows_of(snapshot: Snapshot, span: Span | None, side: int) -> Batches:
        last = span.through if span else ()
        groups = (pair[side] for id_, pair in changes.items() if span and (not last or id_ <= last[0]))
        for chunk in in_chunks(groups, len):
            async for batch in snapshot.through(decode_exactly(b"".join(chunk)), run.plan.after):
                yield batch

    async def now() -> Batches:
        async for batch in rows_of(run.now, run.publishing or run.published, 1):
            yield batch
        if run.publishing is not None:
            async for states in run.groups.between(run.publishing.after, run.publishing.through):
                unchanged = [state["group"] for state in states if state["_id"] not in changes]
                async for batch in run.now.through(unchanged, run.plan.after):
                    yield batch

    await run.diff.replace(rows_of(run.before, run.published, 0), now())
