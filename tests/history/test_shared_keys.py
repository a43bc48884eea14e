"""Rows that are not frozen, and have the `_id` of one that is."""

import pytest

from tests.history.usage import applied, day
from tests.support.harness import PATIENCE

OLD, OLDER = {"at": day(10), "v": "old"}, {"at": day(11), "v": "older"}
NEW, NEWER = {"at": day(0), "v": "new"}, {"at": day(0), "v": "newer"}


def view(pipeline, field, **fields):
    rule = {"field": field, "after": "3d"}
    return {"_id": "daily", "source": "events", "pipeline": pipeline, "freeze": rule, **fields}


@pytest.mark.parametrize(
    "fields",
    [
        {},
        *(
            pytest.param(each, marks=pytest.mark.soak)
            for each in ({"partition_by": "org"}, {"mode": "rerun"})
        ),
    ],
    ids=str,
)
async def test_rows_are_numbered_around_the_frozen_ones(harness, db, fields):
    first = [[OLD, NEW], [NEW, OLD], [OLDER, OLD], [OLD, NEW, OLDER, NEWER]]
    await db.events.insert_many({"_id": n, "org": "a", "c": each} for n, each in enumerate(first))
    await harness.start()
    await applied(harness, view([{"$unwind": "$c"}], "c.at", **fields))
    frozen = await db.daily.find({"c.at": {"$lt": day(3)}}).sort("_key").to_list()
    assert len(frozen) == 6
    for elements in ([NEW], [NEW, NEWER, OLD], [OLD], [OLDER, OLD, OLD, NEWER], []):
        await db.events.update_many({}, {"$set": {"c": elements}})
        for _ in ("a step", "a rebuild"):
            await harness.views.wait("daily", timeout=PATIENCE)
            live = [row["c"]["v"] async for row in db.daily.find({"c.at": day(0)})]
            assert sorted(live) == sorted(4 * [each["v"] for each in elements if each["at"] == day(0)])
            assert await db.daily.find({"c.at": {"$lt": day(3)}}).sort("_key").to_list() == frozen
            assert await harness.views.verify("daily")
            await harness.views.refresh("daily", timeout=PATIENCE)


async def test_a_group_that_goes_on_after_it_froze_is_late_until_it_is_thawed(harness, db):
    await db.events.insert_one({"user": "ann", "at": day(10)})
    await harness.start()
    await applied(harness, view([{"$group": {"_id": "$user", "last": {"$max": "$at"}}}], "last"))
    for _ in range(2):
        await db.events.insert_one({"user": "ann", "at": day(0)})
        assert (await harness.views.wait("daily", timeout=PATIENCE)).late == 1
    assert await db.daily.distinct("last") == [day(10)]
    await harness.views.refresh("daily", thaw=True, lose_history=True, timeout=PATIENCE)
    assert ((await harness.views.status("daily")).late, await db.daily.distinct("last")) == (0, [day(0)])


@pytest.mark.soak
async def test_an_erased_row_does_not_come_back_under_the_number_of_another(harness, db):
    await db.events.insert_one({"_id": 1, "c": [OLD, NEW]})
    await harness.start()
    await applied(harness, view([{"$unwind": "$c"}], "c.at"))
    await harness.views.erase("daily", {"c.v": "old"}, timeout=PATIENCE)
    for thaw in (False, True, False):
        await harness.views.refresh("daily", thaw=thaw, lose_history=thaw, timeout=PATIENCE)
        assert [row["c"] async for row in db.daily.find()] == [NEW]
