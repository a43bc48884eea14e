"""The oracle of a partitioned view: its unchanged pipeline, where no other partition's documents exist."""

from storage import DocumentStorage
from tests.support.harness import PATIENCE
from tests.support.oracle import Copy, aggregate, assert_same_rows


async def declare(harness, partition, pipeline, name=None, source="orders", target="totals", **fields):
    view = {"_id": name or f"{target} of {partition!r}", "source": source, "pipeline": pipeline}
    view |= {"target": target, "partition": partition, **fields}
    await harness.views.declare(view)
    harness.oracle.remember(view)
    return Copy(harness.db, view, checked=False)


async def check(harness, copy, expected=None):
    """Without `expected`, for pipelines that read one collection."""
    view = copy.view
    await harness.views.wait(view["_id"], timeout=PATIENCE)
    pages = await copy.pull()
    if expected is None:
        own = {"$match": {view.get("partition_field", "_part"): view["partition"]}}
        expected = await aggregate(harness.db, {**view, "pipeline": [own, *view["pipeline"]]})
    assert pages[-1].as_of is not None
    assert_same_rows(copy.rows.values(), expected)
    stored = await DocumentStorage(harness.db, view["target"], partition=view["partition"]).find()
    assert_same_rows(stored, expected)
    return pages
