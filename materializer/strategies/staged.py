"""`staged`: keep the groups as `delta` or `regroup` would, and run the later stages on the stored groups.

Right for any tail, since it is run whole. The groups that this run changes are not stored yet, so they
are handed to the tail with the command; groups and rows then commit together.
"""

from collections.abc import AsyncIterator

import bson

from materializer.feed.snapshots import BATCH, Snapshot, collect, literal_documents
from materializer.pipeline.stages import Pipeline, collections_in, parts
from materializer.planner import Plan
from materializer.strategies import delta, regroup, rerun
from materializer.strategies.run import Rebuild, Run
from materializer.strategies.selection import group_of
from materializer.strategies.tracing import trace
from storage.driver import Document

_MAX_CHANGED_BYTES = 8_000_000
_MAX_INDEX_FIELDS = 32

States = dict[bytes, Document | None]
Rows = dict[bytes, Document]


async def advance(run: Run) -> None:
    changed: dict[bytes, bytes | None] = {}
    size = 0
    async for states, rows in _changed_groups(run):
        await _store(run, states, rows)
        if run.adding is None:
            for id_ in states:
                changed[id_] = bson.encode(rows[id_]) if id_ in rows else None
                size += 2 * len(id_) + len(changed[id_] or b"")
            if size > _MAX_CHANGED_BYTES:
                raise Rebuild("too_many_changes")
    if run.publishing is not None:
        async for batch in run.groups.between(run.publishing.after, run.publishing.through):
            states = {id_: state for state in batch if (id_ := state.pop("_id")) not in changed}
            await _store(run, states, await _rows_of(run, states))
    elif run.adding is None:
        snapshot = run.now if reads_collections(run.plan) else Snapshot(run.now.db, None)
        async for batch in snapshot.batches(run.groups.collection, [*_input(run, changed), *run.plan.tail]):
            await run.diff.give(batch)
    elif run.is_whole and reads_collections(run.plan):  # no snapshot has the groups that were just stored
        await rerun.advance(run)


def has_partial_groups(run: Run) -> bool:
    """A stage after the `$group` could fail on a partial sum, as by dividing by it, so it must wait."""
    in_ranges = run.plan.strategy == "staged" and run.adding is not None and not run.is_whole
    return in_ranges and group_of(run.plan).additive and bool(run.plan.after)


def reads_collections(plan: Plan) -> bool:
    """If so the tail is read at the run's cut, which must then not be older than the stored groups."""
    return bool(collections_in(plan.tail))


def leading_order(plan: Plan) -> list[tuple[str, int]]:
    """The index that a tail starting with `$sort` and `$limit` needs, so as to read only its first groups."""
    if not _leading_count(plan.tail):
        return []
    return [(f"row.{path}", int(direction)) for path, direction in plan.tail[0]["$sort"].items()]


def _leading_count(tail: Pipeline) -> int:
    stages = [parts(stage) for stage in tail[:3]]
    names = [name for name, _ in stages]
    if names[:2] != ["$sort", "$limit"] and names != ["$sort", "$skip", "$limit"]:
        return 0
    counts = [spec for _, spec in stages[1 : names.index("$limit") + 1]]
    directions = stages[0][1].values()
    plain = all(isinstance(count, int | float) and 0 <= count < 2**31 for count in counts)
    indexable = len(directions) < _MAX_INDEX_FIELDS and all(direction in (1, -1) for direction in directions)
    return int(sum(counts)) if plain and indexable else 0


def _input(run: Run, changed: dict[bytes, bytes | None]) -> Pipeline:
    stages: list[Document] = [{"$match": {"of": run.groups.prefix}}]
    if order := leading_order(run.plan):
        stages += [{"$sort": dict(order)}, {"$limit": _leading_count(run.plan.tail) + len(changed)}]
    else:
        stages[0]["$match"]["_id"] = run.groups.all_ids
    stages += [{"$match": {"_id": {"$nin": list(changed)}}}, {"$replaceWith": "$row"}]
    if rows := [row for row in changed.values() if row]:
        stages.append({"$unionWith": {"pipeline": [literal_documents(rows)]}})
    return stages


async def _store(run: Run, states: States, rows: Rows) -> None:
    def stored(id_: bytes, state: Document | None) -> Document | None:
        return {**(state or {}), "of": run.groups.prefix, "row": rows[id_]} if id_ in rows else state

    await run.groups.put((id_, stored(id_, state)) for id_, state in states.items())


async def _rows_of(run: Run, states: States) -> Rows:
    groups = [state["group"] for state in states.values() if state]
    if not run.plan.after:
        return dict(zip((id_ for id_, state in states.items() if state), groups, strict=True))
    return {
        run.groups.id_of(row["_id"]): row for row in await collect(run.now.through(groups, run.plan.after))
    }


async def _changed_groups(run: Run) -> AsyncIterator[tuple[States, Rows]]:
    """With what each gives the tail. A group that is recomputed whole has no state beside that."""
    group = group_of(run.plan)
    if group.additive:
        async for changes in delta.adjusted(run, await trace(run)):
            states = {id_: new for id_, _, new in changes}
            yield states, {} if has_partial_groups(run) else await _rows_of(run, states)
        return
    later = [{"$group": group.spec}, *run.plan.after]
    if run.is_whole:
        gone, batches = set(), run.source(run.now, [*run.plan.head, *later])
    else:
        keys = await regroup.touched_keys(run)
        gone = set(map(run.groups.id_of, keys))
        batches = regroup.of_groups(run, run.now, keys, later)
    async for batch in batches:
        rows = {run.groups.id_of(row["_id"]): row for row in batch}
        gone -= rows.keys()
        yield dict.fromkeys(rows), rows
    while gone:
        yield dict.fromkeys(gone.pop() for _ in range(min(len(gone), BATCH))), {}
