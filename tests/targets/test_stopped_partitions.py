"""A partition that is stopped, in combination with edits, rebuilds and other tenants' writes."""

import re
from datetime import UTC, datetime, timedelta

import pytest

from storage import DocumentStorage
from tests.production.test_freeze import ago, until
from tests.support.harness import PATIENCE
from tests.targets.test_partition_by import TOTALS, check, declare, stock

TWIN = {"_id": 999, "org": "bad", "customer": 1}


async def stopped(harness):
    return (await harness.views.wait("view", timeout=PATIENCE)).stopped


async def test_an_edit_of_on_error_applies_to_what_fails_already(harness):
    await stock(harness.db, ["good", "bad"])
    await harness.db.orders.insert_one({**TWIN, "amount": "twelve"})
    await harness.start()
    for on_error, expected in (("skip", ()), ("stop", ("bad",)), ("skip", ())):
        await declare(harness, "view", [TOTALS], [], on_error=on_error)
        assert await stopped(harness) == expected


async def test_a_rebuild_in_parts_ends_though_a_partition_is_stopped(harness):
    db = harness.db
    await stock(db, ["good", "bad"])
    copies = await declare(harness, "view", [], ["good", "bad"], key_fields=["customer"])
    await harness.start(build_range=4, max_transaction_rows=4)
    await check(harness, copies)
    await db.orders.insert_one(TWIN)
    assert await stopped(harness) == ("bad",)
    await harness.views.refresh("view", timeout=PATIENCE)
    assert await stopped(harness) == ("bad",)
    await db.orders.delete_one(TWIN)
    await check(harness, copies)


async def test_a_partition_that_is_mended_among_many_other_writes_goes_on(harness):
    db, tenants = harness.db, range(12)
    await stock(db, tenants)
    await db.orders.insert_many({"_id": 100 + n, "org": n, "customer": 1} for n in tenants)
    await declare(harness, "view", [], [], key_fields=["customer"])
    await harness.start(build_range=8)
    assert len(await stopped(harness)) == len(tenants)
    await db.orders.delete_many({"_id": {"$gte": 100}})
    assert await stopped(harness) == ()
    assert await db.view.count_documents({}) == 3 * len(tenants)


@pytest.mark.soak
async def test_a_row_with_no_date_to_freeze_by_stops_only_its_partition(harness):
    db, now = harness.db, datetime.now(UTC)
    await db.orders.insert_many({"_id": org, "org": org, "at": now} for org in ("good", "bad"))
    copies = await declare(harness, "view", [], ["good", "bad"], freeze={"field": "at", "after": "3d"})
    await harness.start()
    await check(harness, copies)
    await db.orders.update_one({"_id": "bad"}, {"$set": {"at": "soon"}})
    assert await stopped(harness) == ("bad",)
    assert "needs a date" in (await harness.views.failures("view", partition="bad"))[0].cause
    assert (await DocumentStorage(db, "view", partition="bad").get("bad"))["at"] != "soon"
    await db.orders.update_one({"_id": "bad"}, {"$set": {"at": None}})
    await check(harness, copies)


@pytest.mark.soak
@pytest.mark.parametrize("is_rebuilt", [False, True])
async def test_rows_that_were_to_freeze_while_their_partition_was_stopped_catch_up(harness, is_rebuilt):
    db, tenants = harness.db, ["good", "bad"]
    pipeline = [{"$group": {"_id": "$at", "total": {"$sum": {"$toInt": "$amount"}}}}]
    await db.orders.create_index("other", expireAfterSeconds=3600)
    await db.orders.insert_many({"org": org, "at": None, "amount": 0} for org in tenants)
    await declare(harness, "view", pipeline, [], freeze={"field": "_id", "after": 100})
    await harness.start()
    await stopped(harness)
    await db.orders.insert_one({**TWIN, "amount": "twelve"})
    now = ago(seconds=0)
    at = now - timedelta(seconds=98)
    await db.orders.insert_many({"org": org, "at": at, "amount": 1} for org in tenants)
    assert await stopped(harness) == ("bad",)
    await until(harness, now + timedelta(seconds=3.1))
    for _ in range(2):
        await db.orders.insert_one({"org": "good", "at": None, "amount": 0})
        await stopped(harness)
    await db.orders.insert_one({"org": "good", "at": at, "amount": 10})
    if is_rebuilt:
        await harness.views.refresh("view", timeout=PATIENCE)
    await db.orders.delete_one(TWIN)
    assert await stopped(harness) == ()
    for org in tenants:
        assert await DocumentStorage(db, "view", partition=org).find({"_id": at}) == [{"_id": at, "total": 1}]
    assert (await harness.views.status("view")).kept == 0


@pytest.mark.parametrize(
    "limits", [{}, {"build_range": 2, "max_transaction_rows": 2}], ids=["whole", "in parts"]
)
async def test_sums_take_the_place_of_rows_that_their_stopped_partition_kept(harness, limits):
    db, tenants = harness.db, ["good", "bad"]
    await stock(db, tenants)
    await harness.start(**limits)
    named = [{"$project": {"name": {"$concat": ["order ", {"$toString": "$_id"}]}}}]
    await db.orders.insert_one({**TWIN, "amount": "twelve"})
    await check(harness, await declare(harness, "view", named, tenants, key_fields=["name"]))
    copies = await declare(harness, "view", [TOTALS], tenants)
    assert await stopped(harness) == ("bad",)
    assert await DocumentStorage(db, "view", partition="bad").count() == 4
    await db.orders.delete_one({"_id": TWIN["_id"]})
    await check(harness, copies)


@pytest.mark.parametrize(
    "limits", [{}, {"build_range": 2, "max_transaction_rows": 2}], ids=["whole", "in parts"]
)
async def test_sums_need_no_table_of_rows_to_stop_a_partition_and_to_clash(harness, limits):
    db, tenants = harness.db, ["good", "bad", 7]
    await stock(db, tenants)
    indexes = [{"keys": {"total": 1}, "unique": True}]
    copies = await declare(harness, "view", [TOTALS, {"$sort": {"total": 1}}], tenants, indexes=indexes)
    await harness.start(**limits)
    await check(harness, copies)
    assert not [name for name in await db.list_collection_names() if re.search(r"\.rows\d+$", name)]
    await copies[1].pull()
    rows = dict(copies[1].rows)
    await db.orders.insert_one({**TWIN, "customer": "1", "amount": 2})
    assert await stopped(harness) == ("bad",)
    await db.orders.insert_many(
        {"org": tenant, "customer": customer, "amount": amount}
        for tenant in ("good", "bad", 7.0)
        for customer, amount in (("2", 20), ([1], 30), (None, 40))
    )
    await db.orders.delete_many({"customer": 0})
    await harness.views.refresh("view", timeout=PATIENCE)
    await check(harness, [copies[0], copies[2]])
    await copies[1].pull()
    # A pass in parts has written some rows by the time that it meets the one which the index refuses.
    assert copies[1].rows == rows or (limits and copies[1].as_of is None)
    for change in ({"amount": 50}, {"customer": 1.0}, {"org": "good"}):
        await db.orders.update_one({"_id": TWIN["_id"]}, {"$set": change})
        await check(harness, copies)
    await db.orders.delete_many({"customer": 2})
    await check(harness, copies)
