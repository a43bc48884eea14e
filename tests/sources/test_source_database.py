"""A view with `source_database` reads there, and keeps everything else in the daemon's database."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from materializer import ViewError
from materializer.records import DAEMONS, VIEWS
from tests.graphs.reading import caught_up, of_tenant
from tests.support.failpoints import fail_command
from tests.support.harness import PATIENCE, eventually, metric
from tests.support.oracle import aggregate, assert_same_rows

TOTALS = [{"$group": {"_id": "$customer", "total": {"$sum": "$amount"}}}]
NAMED = [{"$lookup": {"from": "customers", "localField": "_id", "foreignField": "_id", "as": "who"}}]
WITH_TOTAL = [{"$lookup": {"from": "totals", "localField": "_id", "foreignField": "_id", "as": "sums"}}]
PLAIN_TOTAL = [*WITH_TOTAL, {"$project": {"name": 1, "total": {"$sum": "$sums.total"}}}]


@pytest.fixture
async def shop(sources):
    await sources[0].orders.insert_many({"_id": n, "customer": n % 3, "amount": n} for n in range(9))
    await sources[0].customers.insert_many({"_id": n, "name": f"c{n}"} for n in range(3))
    return sources[0]


async def change(shop):
    await shop.orders.insert_one({"customer": 1, "amount": 100})
    await shop.orders.update_one({"_id": 2}, {"$inc": {"amount": 7, "customer": 1}})
    await shop.orders.delete_one({"_id": 3})
    await shop.customers.update_one({"_id": 1}, {"$set": {"name": str(datetime.now(UTC))}})


async def open_streams(client):
    streams = {"cursor.originatingCommand.pipeline.0.$changeStream": {"$exists": True}}
    found = await client.admin.aggregate([{"$currentOp": {"idleCursors": True}}, {"$match": streams}])
    return {each["ns"].partition(".")[0] async for each in found}


async def test_views_of_two_databases_follow_their_own_through_a_restart(harness, db, shop, sources):
    await db.orders.insert_one({"customer": "not read", "amount": 1})
    await sources[1].orders.insert_one({"customer": "other", "amount": 5})
    daemon = await harness.start()
    copies = [
        await harness.declare([*TOTALS, *NAMED], each.name, source_database=each.name) for each in sources
    ]
    for copy in copies:
        await harness.check(copy)
    await change(shop)
    await harness.check(copies[0])
    await daemon.close()
    await change(shop)
    daemon = await harness.start()
    for copy in copies:
        await harness.check(copy)
        assert await harness.views.verify(copy.view["_id"])
    assert metric(daemon, "runs_total", strategy="rerun") == 0
    assert (await harness.views.status(shop.name)).source_database == shop.name
    assert sorted(await shop.list_collection_names()) == ["customers", "orders"]


async def test_a_write_reaches_a_follower_with_no_tick_or_nudge(harness, shop):
    await harness.start(lease=600)
    await harness.check(copy := await harness.declare(TOTALS, source_database=shop.name))
    async with asyncio.timeout(PATIENCE):
        await shop.orders.insert_many({"customer": "many", "amount": 1} for _ in range(2500))
        async for page in copy.storage.follow(copy.version):
            await copy.apply(page)
            if {"_id": "many", "total": 2500} in copy.rows.values():
                break


async def test_a_target_may_have_the_name_of_its_source(harness, shop):
    await harness.start()
    await harness.check(copy := await harness.declare(TOTALS, "orders", source_database=shop.name))
    await change(shop)
    await harness.check(copy)


@pytest.mark.first_case
@pytest.mark.parametrize("fields", [{}, {"together": "all"}, {"mode": "rerun"}, {"on_error": "skip"}])
@pytest.mark.parametrize("settings", [{}, {"max_transaction_rows": 2}])
@pytest.mark.soak
async def test_a_chain_is_joined_with_the_source_s_collections(harness, db, shop, fields, settings):
    there = {"source_database": shop.name, **fields}
    await harness.start(**settings)
    copies = [
        await harness.declare(NAMED, "named", "totals", **there),
        await harness.declare(PLAIN_TOTAL, "sums", "customers", **there),
        await harness.declare(TOTALS, "totals", **there),
    ]
    for _ in range(2):
        await caught_up(harness, copies)
        assert all(copy.checks and len(copy.rows) >= 3 for copy in copies)
        await change(shop)
    for name in ("named", "sums"):
        assert await harness.views.verify(name)
    await harness.stop()
    await db.sums.update_one({"_id": 0}, {"$set": {"total": -1}})
    assert (await harness.views.verify("sums")).changed == 1
    assert not [name for name in await db.list_collection_names() if "scratch" in name]


async def test_a_removed_input_is_still_read_as_its_rows(harness, shop):
    await harness.start()
    await harness.declare(TOTALS, "totals", source_database=shop.name)
    await caught_up(harness, [await harness.declare(NAMED, "named", "totals", source_database=shop.name)])
    await harness.views.remove("totals")
    await change(shop)
    assert (await harness.views.wait("named", timeout=PATIENCE)).rows == 3
    assert await harness.views.verify("named")


async def test_an_ambiguous_name_is_refused_until_it_is_not(harness, shop):
    await harness.start()
    await harness.declare(TOTALS, "totals", source_database=shop.name)
    await caught_up(
        harness, [copy := await harness.declare(NAMED, "named", "totals", source_database=shop.name)]
    )
    await shop.totals.insert_one({"_id": "of the shop"})
    with pytest.raises(ViewError, match="'totals' is ambiguous"):
        await harness.views.wait("named", timeout=PATIENCE)
    with pytest.raises(ViewError, match="'totals' is ambiguous"):
        await harness.declare([], "more", "totals", source_database=shop.name)
    await shop.totals.drop()
    await harness.until_state("named", "ok")
    await caught_up(harness, [copy])


async def test_the_source_s_catalog_is_followed_also_when_the_database_is_dropped(harness, client, shop):
    await shop.create_collection("large", viewOn="orders", pipeline=[{"$match": {"amount": {"$gt": 2}}}])
    await harness.start()
    await harness.check(copy := await harness.declare(TOTALS, source="large", source_database=shop.name))
    await shop.command("collMod", "large", viewOn="orders", pipeline=[{"$match": {"amount": {"$gt": 6}}}])
    await harness.views.wait("view", timeout=PATIENCE)
    assert_same_rows(await copy.storage.find(), await aggregate(harness.db, copy.view))
    await client.drop_database(shop)
    assert (await harness.views.wait("view", timeout=PATIENCE)).rows == 0
    await shop.large.insert_one({"customer": 1, "amount": 1})
    await harness.check(copy)


async def test_a_broken_stream_loses_no_write(harness, client, shop):
    daemon = await harness.start()
    await harness.check(copy := await harness.declare(TOTALS, source_database=shop.name))
    reruns = metric(daemon, "runs_total", strategy="rerun")
    async with fail_command(
        client, "getMore", times=4, app_name="materializer", closeConnection=True
    ) as point:
        await change(shop)
        await point.entered(4)
        await change(shop)
    await harness.check(copy)
    assert metric(daemon, "runs_total", strategy="rerun") == reruns


async def test_partitions_and_an_edit_of_the_database(harness, shop, sources):
    await sources[1].orders.insert_one({"customer": 1, "amount": 5})
    await harness.start()
    for database in sources:
        there = {"source_database": database.name}
        whole = await harness.declare([{"$count": "n"}], "each", partition_by="customer", **there)
        one = await harness.declare(
            [{"$count": "n"}], "one", partition=1, partition_field="customer", **there
        )
        for _ in range(2):
            await caught_up(harness, copies := [of_tenant(whole, 1), of_tenant(one, 1)])
            assert all(copy.checks and copy.rows for copy in copies)
            await change(database)
        assert await harness.views.verify("each")


async def test_a_late_document_is_counted(harness, shop):
    old = datetime.now(UTC) - timedelta(days=9)
    await shop.events.insert_one({"at": old})
    daily = [{"$group": {"_id": {"$dateTrunc": {"date": "$at", "unit": "day"}}, "n": {"$sum": 1}}}]
    await harness.start()
    await harness.declare(
        daily, source="events", source_database=shop.name, freeze={"field": "_id", "after": "2d"}
    )
    await harness.views.wait("view", timeout=PATIENCE)
    await shop.events.insert_one({"at": old})
    assert (await harness.views.wait("view", timeout=PATIENCE)).late == 1
    await harness.stop()
    await shop.events.insert_one({"at": old})
    await harness.views.reset()
    await harness.start()
    assert (await harness.views.wait("view", timeout=PATIENCE)).late == 2


async def test_the_stream_ends_with_the_last_view_and_idle_views_are_not_listed(harness, client, db, shop):
    await harness.start(lease=1)
    await harness.check(await harness.declare(TOTALS, source_database=shop.name))
    assert shop.name in await open_streams(client)

    async def is_idle():
        return await db[DAEMONS].find_one({"behind": []})

    async def has_ended():
        return shop.name not in await open_streams(client)

    await eventually(is_idle)
    await harness.views.remove("view")
    await eventually(has_ended)


async def test_a_job_that_merges_into_the_daemon_s_database_is_such_a_view(harness, db, shop):
    def job(into, **fields):
        merge = {"$merge": {"into": {"db": into, "coll": "orders"}}}
        return {"_id": "job", "source": "orders", "pipeline": [*TOTALS, merge], **fields}

    with pytest.raises(ViewError, match="Set `source_database`"):
        await harness.views.declare(job(db.name))
    with pytest.raises(ViewError, match="writes only to the one that it is declared in"):
        await harness.views.declare(job("elsewhere", source_database=shop.name))
    await db[VIEWS].insert_one({**job("elsewhere", source_database=shop.name), "_id": "astray"})
    await harness.views.declare(job(db.name, source_database=shop.name))
    await harness.start()
    assert (
        (await harness.views.wait("job", timeout=PATIENCE)).rows == 3 == await db.orders.count_documents({})
    )
    assert (await harness.until_state("astray", "errored")).error_code == "refused"


@pytest.mark.parametrize("name", ["admin", "local", "a.b", "a b", "$x", "x" * 64, "", 5])
async def test_a_name_that_is_no_usable_database_is_refused(harness, name):
    with pytest.raises(ViewError, match="'source_database' is wrong"):
        await harness.declare(TOTALS, source_database=name)


async def test_naming_another_database_by_mistake_would_empty_the_rows_and_is_refused(harness, shop):
    await harness.start()
    await harness.check(copy := await harness.declare(TOTALS, source_database=shop.name))
    with pytest.raises(ViewError, match="would be emptied"):
        await harness.views.declare({**copy.view, "source_database": f"{shop.name}s"})


async def test_explain_names_the_database_of_an_index(harness, shop):
    join = [{"$lookup": {"from": "orders", "localField": "_id", "foreignField": "customer", "as": "all"}}]
    view = {"_id": "v", "source": "customers", "source_database": shop.name, "pipeline": join}
    [index] = (await harness.views.explain(view)).indexes
    assert index.command.startswith(f'db.getSiblingDB("{shop.name}").getCollection("orders")')
