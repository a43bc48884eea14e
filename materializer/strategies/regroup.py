"""`regroup`: find the groups that the changed documents left or joined, and compute those again.

Right when only row-local stages (and a `$sort` before it) surround one `$group`.
"""

from collections.abc import Iterable
from typing import Any

from materializer.feed.snapshots import Batches, Snapshot, collect, id_filters
from materializer.pipeline.stages import Pipeline
from materializer.planner.order import without_sorts
from materializer.strategies import rerun
from materializer.strategies.run import Run, Span
from materializer.strategies.selection import group_of, selections
from materializer.strategies.tracing import trace
from materializer.tasks import together


async def advance(run: Run) -> None:
    if run.is_whole:
        return await rerun.advance(run)
    keys = await touched_keys(run)
    # In a build, a group has its rows once one of its documents is in the part that is covered.
    first = run.adding is not None and not run.adding.after
    keys_before = [] if first else await _within(run, run.before, keys, run.built)
    keys_now = await _within(run, run.now, keys, run.covered)
    later = [{"$group": group_of(run.plan).spec}, *run.plan.after]
    return await run.diff.replace(
        of_groups(run, run.before, keys_before, later), of_groups(run, run.now, keys_now, later)
    )


async def touched_keys(run: Run) -> list[Any]:
    """Taken from the server's own `$group`, which alone knows what it holds equal."""
    ids = (await trace(run)).documents
    found = []
    for query in id_filters(ids):
        stages = [{"$match": query}, *_keys_only(run)]
        then, now = await together(
            collect(run.source(run.before, stages)), collect(run.source(run.now, stages))
        )
        found += then + now
    if run.adding is not None:
        found += await collect(run.source(run.now, [*run.adding.stages, *_keys_only(run)]))
    return [group["_id"] for group in found]


async def of_groups(run: Run, snapshot: Snapshot, keys: Iterable[Any], later: Pipeline) -> Batches:
    for narrowed, exact in selections(run.plan, keys):
        async for batch in run.source(snapshot, [*narrowed, *run.plan.head, *exact, *later]):
            yield batch


async def _within(run: Run, snapshot: Snapshot, keys: list[Any], span: Span) -> list[Any]:
    if span.is_whole:
        return keys
    *head, group = _keys_only(run)
    found = []
    for narrowed, exact in selections(run.plan, keys):
        found += await collect(run.source(snapshot, [*narrowed, *span.stages, *head, *exact, group]))
    return [group["_id"] for group in found]


def _keys_only(run: Run) -> Pipeline:
    return [*without_sorts(run.plan.head), {"$group": {"_id": group_of(run.plan).spec["_id"]}}]
