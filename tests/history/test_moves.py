"""Rows that are due to freeze while their view is stopped, edited or replaced.

The rules are of seconds, so that the tests can watch that happen.
"""

from datetime import UTC, datetime, timedelta

import pytest

from materializer import ViewStorage
from tests.history.usage import applied, billable, column, daily, day, refused, stock
from tests.support.harness import PATIENCE, eventually

AFTER = 100
BY_TIME = [{"$group": {"_id": "$at", "n": {"$sum": 1}}}]
OF_ONE = {"partition": "a", "partition_field": "org"}


def view(name, after=AFTER, **fields):
    rule = {"field": "_id", "after": after} if after else None
    return {"_id": name, "source": "events", "pipeline": BY_TIME, "freeze": rule, **fields}


@pytest.mark.soak
async def test_no_outage_edit_or_move_loses_a_write_or_a_frozen_row(harness):
    db, views = harness.db, harness.views
    now = datetime.now(UTC).replace(microsecond=0)
    old = now - timedelta(seconds=1000)
    await db.events.create_index("at", expireAfterSeconds=3600)
    await db.events.insert_one({"at": old, "org": "a"})
    summed = [{"$group": {"_id": "$_id", "n": {"$sum": "$n"}}}]
    edits = {
        "longer": (view("longer"), view("longer", 2000)),
        "shorter": (view("shorter"), view("shorter", 50)),
        "unruled": (view("unruled"), view("unruled", None)),
        "renamed": (view("former", target="renamed"), view("renamed")),
        "spread": (view("one", target="spread", **OF_ONE), view("spread", 2000, partition_by="org")),
        "narrowed": (view("all", target="narrowed", partition_by="org"), view("narrowed", None, **OF_ONE)),
        "first": (view("first"),) * 2,
        "second": (view("second", source="first", pipeline=summed),) * 2,
    }
    await harness.start()
    for before, _ in edits.values():
        await views.declare(before, force=True)
        await views.wait(before["_id"], timeout=PATIENCE)
    await harness.stop()

    now = datetime.now(UTC).replace(microsecond=0)
    due = now - timedelta(seconds=AFTER - 1)
    await db.events.insert_one({"at": due, "org": "a"})
    await db.events.delete_one({"at": old})

    async def has_frozen():
        return (await db.command("hello"))["localTime"] > now.replace(tzinfo=None) + timedelta(seconds=2)

    await eventually(has_frozen)
    for before, after in edits.values():
        if before["_id"] != after["_id"]:
            await views.remove(before["_id"])
        await views.declare(after)
    await harness.start()
    for name, (_, after) in edits.items():
        status = await views.wait(name, timeout=PATIENCE)
        rows = await ViewStorage(db, name, partition="a" if after.get("partition_by") else None).find()
        assert sorted((row["_id"].replace(tzinfo=UTC), row["n"]) for row in rows) == [(old, 1), (due, 1)], (
            name
        )
        assert (status.late, status.kept) == (0, 0), name


async def test_a_later_view_that_freezes_takes_the_corrections_of_its_input_or_reports_them(harness):
    db, views = harness.db, harness.views
    old = datetime.now(UTC) - timedelta(seconds=1000)
    await db.events.create_index("at", expireAfterSeconds=3600)
    await db.events.insert_one({"at": old})
    await harness.start()
    for each in (view("first"), view("second", source="first", pipeline=[])):
        await views.declare(each, force=True)
    await views.wait("second", timeout=PATIENCE)
    assert (await views.explain("second")).warnings == ()
    await db.events.insert_one({"at": old})
    await views.refresh("first", thaw=True)
    assert (await views.wait("second", timeout=PATIENCE)).late == 1
    await views.refresh("second", thaw=True)
    assert [row["n"] async for row in db.second.find()] == [2]


@pytest.mark.soak
async def test_no_edit_during_an_outage_loses_a_row_whose_documents_have_expired(harness):
    db, views = harness.db, harness.views
    edits = {
        "longer": (view("longer"), view("longer", 2000)),
        "unruled": (view("unruled"), view("unruled", None)),
        "same": (view("same"),) * 2,
        "spread": (view("one", target="spread", **OF_ONE), view("spread", 2000, partition_by="org")),
    }
    await db.events.create_index("other", expireAfterSeconds=AFTER + 1)
    await harness.start()
    for before, _ in edits.values():
        await views.declare(before)
        await views.wait(before["_id"], timeout=PATIENCE)
    at = (await db.command("hello"))["localTime"] - timedelta(seconds=AFTER - 10)
    await db.events.insert_one({"at": at, "org": "a"})
    for before, _ in edits.values():
        await views.wait(before["_id"], timeout=PATIENCE)
    await harness.stop()

    async def may_have_expired():
        return (await db.command("hello"))["localTime"] > at + timedelta(seconds=AFTER + 3)

    await eventually(may_have_expired, timeout=10 + PATIENCE)
    await db.events.delete_many({})
    await db.command("collMod", "events", index={"keyPattern": {"other": 1}, "expireAfterSeconds": 3600})
    await views.remove("one")
    for _, after in edits.values():
        await views.declare(after)
    await harness.start()
    for name in edits:
        status = await views.wait(name, timeout=PATIENCE)
        assert (await db[name].distinct("n"), status.kept) == ([1], 1), name
        await views.refresh(name, timeout=PATIENCE)
        assert (await db[name].distinct("n"), (await views.status(name)).kept) == ([1], 1), name


ANN, ALL = {"partition": "ann", "partition_field": "org"}, {"partition_by": "org"}
DOUBLING = [{"$set": {"qty": {"$multiply": ["$qty", 2]}, "billable": "$qty"}}]


@pytest.mark.soak
@pytest.mark.parametrize(("before", "after"), [(ANN, ALL), (ALL, ANN)], ids=str)
async def test_a_move_neither_migrates_again_nor_brings_erased_rows_back(harness, before, after):
    db = harness.db
    await stock(db)
    await db.events.create_index("at", expireAfterSeconds=30 * 86400)
    await harness.start()
    await applied(harness, daily(**before))
    await applied(harness, billable(DOUBLING, **before))
    await harness.views.erase("daily", {"_id.day": day(10)}, timeout=PATIENCE)
    await applied(harness, billable(DOUBLING, **after))
    assert await column(db, "qty", "ann") == [20, 20, 10]
    await harness.views.refresh("daily", thaw=True, timeout=PATIENCE)
    assert await column(db, "qty", "ann") == [10, 10, 10]


@pytest.mark.soak
async def test_a_move_is_refused_if_only_some_partitions_are_migrated(harness):
    await stock(harness.db)
    await harness.start()
    for each in (daily(**ANN), billable(DOUBLING, **ANN), daily(**{**ANN, "partition": "bob"})):
        await applied(harness, each)
    assert "only some" in await refused(harness, billable(DOUBLING, **ALL), "migrate_failed")
    for each in (billable(DOUBLING, **{**ANN, "partition": "bob"}), billable([], **ALL)):
        await applied(harness, each)
    for user in ("ann", "bob"):
        assert await column(harness.db, "qty", user) == [20, 20, 20, 10]
