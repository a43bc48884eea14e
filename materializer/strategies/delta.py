"""`delta`: adjust each group's stored state by the changed documents, as they were and as they are.

Right when row-local stages surround one `$group` of `$sum`, `$count`, `$avg`, `$min` and `$max`. A
group is read whole only when its extreme left or its sum is in doubt.
"""

from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from materializer.feed.snapshots import Batches, collect, id_filters
from materializer.strategies.ledger import Entry, Ledger
from materializer.strategies.run import Run, Span
from materializer.strategies.selection import group_of, selections
from materializer.strategies.sums import InDoubt
from materializer.strategies.tracing import Traced, trace, values_at
from materializer.tasks import together
from storage.driver import Document


class GroupChange(NamedTuple):
    id: bytes
    old: Document | None
    new: Document | None


async def advance(run: Run) -> None:
    traced = await trace(run)
    changes: dict[bytes, GroupChange] = {}
    async for batch in adjusted(run, traced):
        stored = run.groups.put((id_, new and _with_joins(run, new)) for id_, _, new in batch)
        if run.is_whole:
            await together(stored, _give(run, [new["group"] for _, _, new in batch if new]))
            continue
        await stored
        if run.published or run.publishing:
            changes.update((change.id, change) for change in batch)
    if run.adding is None:
        for id_, state in (await run.groups.joining(traced.joined_values)).items():
            changes.setdefault(id_, GroupChange(id_, state, state))
        await _publish(run, changes)


async def adjusted(run: Run, traced: Traced) -> AsyncIterator[list[GroupChange]]:
    """Each group that the run changes, once."""
    ledger = Ledger(group_of(run.plan))
    states = [*run.plan.head, *ledger.stages()]
    entries: dict[bytes, Entry] = {}

    def entry_in(batch: dict[bytes, Entry], part: Document) -> Entry:
        key = part["group"]["_id"]
        id_ = run.groups.id_of(key)
        if id_ not in batch:
            batch[id_] = entries.pop(id_) if id_ in entries else Entry(key)
        return batch[id_]

    for query in id_filters(traced.documents):
        stages = [{"$match": query}, *run.built.stages, *states]
        left, came = await together(
            collect(run.source(run.before, stages)), collect(run.source(run.now, stages))
        )
        for part in left:
            entry_in(entries, part).left.append(part)
        for part in came:
            entry_in(entries, part).came.append(part)
    if run.adding is not None:
        async for parts in run.source(run.now, [*run.adding.stages, *states]):
            if not run.adding.after:  # the first range: every group is new
                yield [GroupChange(run.groups.id_of(part["group"]["_id"]), None, part) for part in parts]
                continue
            batch: dict[bytes, Entry] = {}
            for part in parts:
                entry_in(batch, part).came.append(part)
            yield await _applied(run, ledger, batch)
    if entries:
        yield await _applied(run, ledger, entries)


async def _applied(run: Run, ledger: Ledger, entries: dict[bytes, Entry]) -> list[GroupChange]:
    old = await run.groups.get(entries)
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


def _with_joins(run: Run, state: Document) -> Document:
    """Index the group by the values that later stages join on."""
    paths = [join.local.path for join in run.plan.joins if join.on_groups]
    if not paths:
        return state
    values = (value for path in paths for value in values_at(state["group"], path))
    return {**state, "joins": sorted({run.groups.token(value) for value in values})}


async def _give(run: Run, groups: list[Document]) -> None:
    async for batch in run.now.through(groups, run.plan.after):
        await run.diff.give(batch)


async def _publish(run: Run, changes: dict[bytes, GroupChange]) -> None:
    def among(span: Span | None, states: Iterable[tuple[bytes, Document | None]]) -> list[Document]:
        last = span.through if span else ()
        return [state["group"] for id_, state in states if span and state and (not last or id_ <= last[0])]

    async def now() -> Batches:
        groups = among(run.publishing or run.published, ((id_, new) for id_, _, new in changes.values()))
        async for batch in run.now.through(groups, run.plan.after):
            yield batch
        if run.publishing is not None:
            async for states in run.groups.between(run.publishing.after, run.publishing.through):
                unchanged = [state["group"] for state in states if state["_id"] not in changes]
                async for batch in run.now.through(unchanged, run.plan.after):
                    yield batch

    before = among(run.published, ((id_, old) for id_, old, _ in changes.values()))
    await run.diff.replace(run.before.through(before, run.plan.after), now())
