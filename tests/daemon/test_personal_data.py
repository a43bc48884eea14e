"""Copies of a deleted person's data go by themselves, and the log never had any."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest
import structlog.testing

from materializer.clock import Clock
from materializer.errors import MaterializerError
from tests.graphs.reading import caught_up, of_tenant
from tests.support.harness import PATIENCE, eventually

SECRET = "ada@example.org"


async def age(db, target, key, days):
    then = datetime.now(UTC) - timedelta(days=days)
    aged = await db[f"{target}.tombstones"].update_many({"_key": key}, {"$set": {"_at": then}})
    assert aged.matched_count


async def only_left(db, target, keys):
    async def is_so():
        return await db[f"{target}.tombstones"].distinct("_key") == keys

    await eventually(is_so)


@pytest.mark.parametrize("fields", [{}, {"partition_by": "tenant"}])
@pytest.mark.parametrize("is_removed", [False, True])
async def test_old_tombstones_go_and_a_reader_that_missed_one_resets(harness, db, fields, is_removed):
    await db.orders.insert_many({"_id": name, "tenant": "t"} for name in "abc")
    await harness.start()
    copies = [await harness.declare([], tombstone_ttl="7d", **fields) for _ in range(2)]
    behind, level = [of_tenant(each, "t") for each in copies] if fields else copies
    await caught_up(harness, [behind])
    for name in "ab":
        await db.orders.delete_one({"_id": name})
        await caught_up(harness, [level])
    if is_removed:
        await harness.views.remove("view")
    await harness.stop()
    await age(db, "view", "a", 8)
    await age(db, "view", "b", 6)
    await harness.start(lease=0.2)
    await only_left(db, "view", ["b"])
    for copy, resets in ((behind, True), (level, False)):
        assert (await copy.pull())[0].reset == resets and list(copy.rows) == ["c"]


@pytest.mark.soak
@pytest.mark.parametrize("ending", ["stays", "is removed", "is purged"])
async def test_those_that_a_change_of_form_has_left_go_too(harness, db, ending):
    await db.orders.insert_many({"_id": name} for name in "ab")
    await harness.start()
    for form in ("versioned", "generations"):
        await harness.declare([], form=form)
        await harness.views.wait("view", timeout=PATIENCE)
    await harness.stop()
    await age(db, "view", "a", 31)
    await age(db, "view", "b", 31)
    if ending != "stays":
        await harness.views.remove("view", purge=ending == "is purged")
    await harness.start(lease=0.2)
    await only_left(db, "view", [])


async def test_the_default_is_thirty_days_and_an_undated_tombstone_counts_from_now(harness, db):
    await db.orders.insert_many({"_id": name} for name in "abc")
    await harness.start()
    await harness.check(copy := await harness.declare([]))
    for name in "abc":
        await db.orders.delete_one({"_id": name})
        await harness.check(copy)
    await harness.stop()
    await age(db, "view", "a", 31)
    await age(db, "view", "b", 29)
    await db["view.tombstones"].update_one({"_key": "c"}, {"$unset": {"_at": ""}})
    daemon = await harness.start(lease=0.2)
    await only_left(db, "view", ["b", "c"])
    await daemon.close()
    await harness.start(lease=0.2, tombstone_ttl=0.5)
    await only_left(db, "view", [])


@pytest.mark.parametrize("fields", [{}, {"on_error": "skip"}, {"partition_by": "email"}])
@pytest.mark.parametrize(
    "more",
    [
        {"pipeline": [{"$set": {"n": {"$toInt": "$email"}}}]},
        {"pipeline": [{"$group": {"_id": "$email", "n": {"$max": {"$toInt": "$email"}}}}]},
        {"pipeline": [], "indexes": [{"keys": {"email": 1}, "unique": True}]},
    ],
)
@pytest.mark.first_case
async def test_the_log_quotes_no_value_though_the_status_does(harness, db, fields, more):
    async def is_reported():
        status = await harness.views.status("view")
        return status.state == "errored" or status.skipped or status.stopped

    await db.orders.insert_many({"_id": f"{SECRET}{n}", "email": SECRET} for n in range(5))
    with structlog.testing.capture_logs() as logs:
        await harness.start(max_transaction_rows=2)
        await harness.declare(**more, **fields)
        await eventually(is_reported, PATIENCE)
        told = await harness.views.status("view"), await harness.views.failures("view")
        await harness.stop()
    assert SECRET in str(told) and SECRET not in str(logs)
    assert any(entry["log_level"] in ("warning", "error") for entry in logs)


async def test_the_error_that_ends_a_daemon_quotes_no_value(harness):
    class Breaking(Clock):
        is_broken = False

        def now(self):
            if self.is_broken:
                raise KeyError(SECRET)
            return super().now()

    daemon = await harness.start(clock=(clock := Breaking()), lease=0.2)
    harness.daemons.remove(daemon)
    clock.is_broken = True
    with pytest.raises(MaterializerError, match="KeyError") as raised:
        await asyncio.wait_for(daemon.wait_closed(), PATIENCE)
    assert SECRET not in str(raised.value)
