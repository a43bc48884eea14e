"""Views that depend on each other in ways that their definitions do not show at first sight."""

import asyncio

import pytest

from materializer import ViewError
from materializer.records import VIEWS
from storage import DocumentStorage
from tests.support.harness import PATIENCE

AMOUNTS = [{"$project": {"amount": 1, "region": 1}}]
SUM = [{"$group": {"_id": None, "amount": {"$sum": "$amount"}}}]


async def test_a_partition_by_another_field_cuts_across_the_input_s(harness, db):
    await db.orders.insert_one({"org": "a", "region": "eu", "amount": 1})
    await db.credits.insert_one({"region": "eu", "amount": -1})
    await harness.start()
    await harness.declare(AMOUNTS, "input", partition="a", partition_field="org", debounce="300ms")
    balance = [{"$unionWith": "credits"}, *SUM]
    await harness.declare(balance, "total", "input", partition="eu", partition_field="region")
    await harness.views.wait("total", timeout=PATIENCE)
    async with db.client.start_session() as session, await session.start_transaction():
        await db.orders.update_one({}, {"$inc": {"amount": 10}}, session=session)
        await db.credits.update_one({}, {"$inc": {"amount": -10}}, session=session)
    status = await harness.views.wait("total", timeout=PATIENCE)
    (row,) = (await DocumentStorage(db, "total", partition="eu").changes()).changed
    assert (row.value["amount"], status.inputs) == (0, ("input",))


@pytest.mark.parametrize("name", ["standard", "input"])
@pytest.mark.first_case
async def test_a_stopped_tenant_stops_all_of_a_view_that_reads_every_tenant(harness, db, name):
    await db.orders.insert_many({"_id": n, "shop": n % 2, "amount": 1} for n in range(4))
    await db.shops.insert_many({"shop": n} for n in range(2))
    await harness.start()
    await harness.declare([{"$project": {"amount": {"$toInt": "$amount"}}}], "input", partition_by="shop")
    await harness.views.wait("input", timeout=PATIENCE)
    await db.create_collection("standard", viewOn="input", pipeline=[{"$project": {"amount": 1}}])
    join = {"$lookup": {"from": name, "pipeline": SUM, "as": "all"}}
    await harness.declare([join], "each", "shops", partition_by="shop", unpartitioned=[name])
    await harness.views.wait("each", timeout=PATIENCE)
    await db.orders.update_one({"_id": 0}, {"$set": {"amount": "two"}})
    with pytest.raises(ViewError, match="stopped the partition"):
        await harness.views.wait("each", timeout=PATIENCE)


@pytest.mark.parametrize("between", [["m"], ["m", "n"]], ids=len)
@pytest.mark.first_case
async def test_new_members_between_two_of_a_group_are_built_under_writes(harness, db, between):
    await db.orders.insert_many({"_id": n, "amount": 1} for n in range(4))
    await harness.start()
    await harness.declare(AMOUNTS, "a", together="g")
    await harness.declare(SUM, "c", "a", together="g")
    await harness.views.wait("c", timeout=PATIENCE)

    async def edit():
        async with db.client.start_session() as session, await session.start_transaction():
            for name, source in zip(between, ["a", *between], strict=False):
                view = {"_id": name, "source": source, "pipeline": AMOUNTS, "together": "g"}
                await db[VIEWS].insert_one(view, session=session)
            await db[VIEWS].update_one({"_id": "c"}, {"$set": {"source": between[-1]}}, session=session)
        for name in (*between, "c"):
            await harness.views.wait(name, timeout=PATIENCE)

    editing, total = asyncio.create_task(edit()), 4
    while not editing.done():
        await db.orders.update_one({"_id": 0}, {"$inc": {"amount": 1}})
        total += 1
    await editing
    await harness.views.wait("c", timeout=PATIENCE)
    assert await db.c.distinct("amount") == [total]
