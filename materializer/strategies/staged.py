"""`staged`: keep the groups as `delta` or `regroup` would, and run the later stages on the stored groups.

Right for any tail, since it is run whole. The groups that this run changes are not stored yet, so they
are handed to the tail with the command; groups and rows then commit together.
"""

from collections.abc import AsyncIterator

import bson

from materializer.feed.snapshots import BATCH, Snapshot, collect, literal_documents
from materializer.pipeline.stages import Pipeline, collections_in, parts
from materializer.planner import Plan
from materializer.strategies import delta, regroup
from materializer.strategies.run import Rebuild, Run
from materializer.strategies.selection import group_of
from materializer.strategies.tracing import trace
from storage.driver import Document

_MAX_CHANGED_BYTES = 8_000_000
_MAX_INDEX_FIELDS = 32

States = dict[bytes, Document | None]


async def advance(run: Run) -> None:
    changed: dict[bytes, bytes | None] = {}
    size = 0
    async for states in _changed_states(run):
        groups = [state["group"] for state in states.values() if state]
        rows = {
            run.groups.id_of(row["_id"]): row
            for row in await collect(run.now.through(groups, run.plan.after))
        }
        await run.groups.put((id_, _with_row(run, state, rows.get(id_))) for id_, state in states.items())
        if run.adding is None:
            for id_ in states:
                changed[id_] = bson.encode(rows[id_]) if id_ in rows else None
                size += 2 * len(id_) + len(changed[id_] or b"")
            if size > _MAX_CHANGED_BYTES:
                raise Rebuild("too_many_changes")
    if run.adding is None:
        snapshot = run.now if reads_collections(run.plan) else Snapshot(run.now.db, None)
        async for batch in snapshot.batches(run.groups.collection, [*_input(run, changed), *run.plan.tail]):
            await run.diff.give(batch)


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


def _with_row(run: Run, state: Document | None, row: Document | None) -> Document | None:
    needed = state if group_of(run.plan).additive else None
    return {**(needed or {}), "of": run.groups.prefix, "row": row} if row else needed


async def _changed_states(run: Run) -> AsyncIterator[States]:
    group = group_of(run.plan)
    if group.additive:
        async for changes in delta.adjusted(run, await trace(run)):
            yield {id_: new for id_, _, new in changes}
        return
    if run.is_whole:
        gone, batches = set(), run.source(run.now, [*run.plan.head, {"$group": group.spec}])
    else:
        keys = await regroup.touched_keys(run)
        gone = set(map(run.groups.id_of, keys))
        batches = regroup.of_groups(run, run.now, keys, [{"$group": group.spec}])
    async for batch in batches:
        states: States = {run.groups.id_of(found["_id"]): {"group": found} for found in batch}
        gone -= states.keys()
        yield states
    while gone:
        yield dict.fromkeys(gone.pop() for _ in range(min(len(gone), BATCH)))
