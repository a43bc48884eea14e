"""Generated pipelines as people write them equal `aggregate` through the daemon, and `verify` agrees."""

from random import Random

import pytest
from pymongo import ReplaceOne
from pymongo.errors import OperationFailure

from materializer import ViewStorage
from tests.rewrites.conftest import same_rows
from tests.rewrites.everyday import OPEN_SHOPS, Everyday, documents
from tests.support.harness import PATIENCE
from tests.support.oracle import aggregate

VIEWS = 12


@pytest.mark.first_case
@pytest.mark.parametrize("seed", range(30))
@pytest.mark.soak
async def test_everyday_pipelines_equal_aggregate(harness, db, daemon, seed):
    random = Random(seed)
    for name in ("orders", "shops"):
        await db[name].insert_many(documents(random))
    await db.command("create", "open_shops", viewOn="shops", pipeline=OPEN_SHOPS)
    drafts = {f"view{number}": Everyday(random) for number in range(VIEWS)}
    views = [(await harness.declare(each.stages, name, min_interval=0)).view for name, each in drafts.items()]
    compared = 0
    for written in (None, "orders", "shops"):
        if written:
            changed = documents(random, 14)[:4]
            await db[written].bulk_write([ReplaceOne({"_id": d["_id"]}, d, upsert=True) for d in changed])
        for view in list(views):
            try:
                expected = await aggregate(db, view)
            except OperationFailure:
                views.remove(view)
                continue
            status = await harness.views.wait(view["_id"], timeout=PATIENCE)
            rows = await ViewStorage(db, view["_id"]).find()
            assert same_rows(rows, expected, drafts[view["_id"]].has_bags), str(view)
            assert (found := await harness.views.verify(view["_id"])), f"{view}: {found}"
            assert "but not in parts" not in status.reason, str(view)
            compared += 1
    assert compared > 2 * VIEWS
