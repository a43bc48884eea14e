"""Rows that are due to freeze while their view is stopped, edited or replaced.

The rules are of seconds, so that the tests can watch that happen.
"""

from datetime import UTC, datetime, timedelta

import pytest

from materializer import ViewStorage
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
