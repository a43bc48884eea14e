"""`rows`: run the pipeline on the changed documents, then and now, and write the difference.

Right when every stage is row-local, so that a row depends on one source document and what that joins.
"""

from materializer.feed.snapshots import Batches, Snapshot, id_filters
from materializer.strategies import rerun
from materializer.strategies.run import Run
from materializer.strategies.tracing import trace


async def advance(run: Run) -> None:
    if run.is_whole:
        return await rerun.advance(run)
    ids = (await trace(run)).documents

    async def of_changed(snapshot: Snapshot) -> Batches:
        for query in id_filters(ids):
            async for batch in run.source(snapshot, [{"$match": query}, *run.built.stages, *run.plan.head]):
                yield batch

    async def now() -> Batches:
        async for batch in of_changed(run.now):
            yield batch
        if run.adding is not None:
            async for batch in run.source(run.now, [*run.adding.stages, *run.plan.head]):
                yield batch

    return await run.diff.replace(of_changed(run.before), now())
