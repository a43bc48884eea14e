"""What readers get of a target whose partitions have had an earlier life."""

import pytest

from materializer import ViewStorage
from storage import DocumentStorage
from storage.errors import WrongPartitioning
from storage.log import LOGS
from tests.support.harness import PATIENCE, eventually

FIELDS = [{"$project": {"n": 1, "org": 1, "team": 1}}]
READS = {
    "get": lambda storage: storage.get_many([1]),
    "get of none": lambda storage: storage.get_many([2]),
    "find": lambda storage: storage.find(),
    "count": lambda storage: storage.count({"org": "b"}),
    "changes": lambda storage: storage.changes(),
}


async def built(harness, pipeline=FIELDS, **fields):
    await harness.views.declare({"_id": "view", "source": "orders", "pipeline": pipeline, **fields})
    await harness.views.wait("view", timeout=PATIENCE)


async def test_a_storage_that_outlives_a_partitioning_reads_no_other_tenant(harness, db):
    await db.orders.insert_many([{"_id": 1, "org": "a", "team": "x"}, {"_id": 2, "org": "b", "team": "a"}])

    async def used_before(partition_by, partition):
        storages = {name: DocumentStorage(db, "view", partition=partition) for name in READS}
        for name, read in READS.items():
            await read(storages[name])
        await harness.views.remove("view")
        await db.view.drop()
        await built(harness, partition_by=partition_by)
        return storages

    await harness.start()
    await built(harness)
    for name, storage in (await used_before("org", None)).items():
        with pytest.raises(WrongPartitioning):
            await READS[name](storage)
    for name, storage in (await used_before("team", "a")).items():
        old, new = [await READS[name](each) for each in (storage, DocumentStorage(db, "view", partition="a"))]
        assert getattr(old, "changed", old) == getattr(new, "changed", new), name
    await harness.views.remove("view")

    async def is_orphaned():
        return (await DocumentStorage(db, "view", partition="with no rows").changes()).orphaned

    await eventually(is_orphaned)


@pytest.mark.soak
async def test_an_application_s_rows_never_get_the_as_of_of_a_removed_view(harness, db):
    await db.orders.insert_one({"_id": 1, "org": "a", "n": "0"})
    numbers = [{"$project": {"n": {"$toInt": "$n"}}}]
    await harness.start()
    await built(harness, numbers, partition_by="org")
    await harness.views.remove("view")
    await harness.stop()
    tenant = DocumentStorage(db, "view", partition="a")
    await tenant.set("mine", {"n": 99})
    view = {"_id": "view", "source": "orders", "pipeline": numbers, "partition_by": "org"}
    await harness.views.declare({**view, "overwrite_target": True, "timeout": 1e-9})
    await harness.start()
    await harness.until_state("view", "errored")
    page = await tenant.changes()
    assert (len(page.changed), page.as_of) == (2, None)
    await built(harness, numbers, partition_by="org", overwrite_target=True)
    page = await tenant.changes()
    assert page.as_of and [row.key for row in page.changed] == ["1"]


@pytest.mark.soak
async def test_the_tombstones_of_a_lost_log_delete_no_row(harness, db):
    await db.orders.insert_many({"_id": n, "org": "a"} for n in range(4))
    await harness.start()
    await built(harness, partition_by="org")
    await db.orders.delete_one({"_id": 3})
    await harness.views.wait("view", timeout=PATIENCE)
    await harness.stop()
    await db[LOGS].drop()
    await harness.start()
    tenant, keys, version = DocumentStorage(db, "view", partition="a"), set(), None
    for n in range(3, 8):
        await db.orders.insert_one({"_id": n, "org": "a"})
        await harness.views.wait("view", timeout=PATIENCE)
        page = await tenant.changes(version)
        keys = {*(() if page.reset else keys), *(row.key for row in page.changed)} - set(page.deleted)
        version = page.version
        assert keys == set(map(str, range(n + 1)))


@pytest.mark.soak
async def test_rows_are_found_in_the_order_of_the_collation_and_within_their_tenant(harness, db):
    await db.orders.insert_many(
        [{"_id": "a", "org": "t"}, {"_id": "B", "org": "t"}, {"_id": "0", "org": "T"}]
    )
    await harness.start()
    await built(
        harness, [{"$sort": {"_id": 1}}], collation={"locale": "en", "strength": 2}, partition_by="org"
    )
    storage = ViewStorage(db, "view", partition="t")
    assert [row["_id"] for row in await storage.find()] == ["a", "B"]
    assert await storage.get("b") is None
