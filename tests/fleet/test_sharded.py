"""Views over sharded sources, through mongos."""

import asyncio
from random import Random

import pytest
from bson import Int64, MaxKey

from materializer.client.uninstalling import uninstall
from materializer.records import TABLES
from tests.engine import test_server_builds as builds
from tests.faults.observe import until_retrying
from tests.fleet import shop
from tests.fleet.shards import move, shard_the_shop, sharded_cluster, stalled_commits
from tests.history import test_late as late
from tests.support.failpoints import fail_command
from tests.support.harness import PATIENCE, eventually, metric
from tests.support.oracle import Copy, aggregate, assert_same_rows, for_partition
from tests.web.site import TOTALS, listening
from tests.web.test_screens import OVERALL, screen


@pytest.fixture(scope="module")
def cluster():
    with sharded_cluster() as cluster:
        yield cluster


@pytest.fixture
def uri(cluster):
    return cluster.uri


@pytest.mark.soak
async def test_every_strategy_equals_the_server_through_a_migration_and_transactions(harness, db):
    random = Random(1)
    await shard_the_shop(db, random)
    copies = await shop.declare_all(harness)
    daemon = await harness.start()
    await shop.check_all(harness, copies)
    strategies = {status.name: status.strategy for status in await harness.views.list()}
    assert strategies == {name: strategy for name, (strategy, _, _) in shop.VIEWS.items()}

    migration = asyncio.create_task(move(db, "orders", 0, "shard1"))
    rounds = 0
    while rounds < 3 or not migration.done():
        rounds += 1
        for _ in range(10):
            await shop.write(db, random)
        await asyncio.gather(*(copy.pull() for copy in copies.values()))
    await migration
    await shop.check_all(harness, copies)
    assert metric(daemon, "fallbacks_total") == 0
    assert all(metric(daemon, "runs_total", strategy=strategy) for strategy in strategies.values())

    for round_number in range(2):
        await shop.write(db, random)
        committed = await shop.transfer(db, random)
        await harness.views.wait("totals", after=committed if round_number % 2 else None, timeout=PATIENCE)
        await copies["totals"].pull()
        assert_same_rows(copies["totals"].rows.values(), await aggregate(db, copies["totals"].view))
    await shop.check_all(harness, copies)
    assert metric(daemon, "fallbacks_total") == 0
    assert all(await asyncio.gather(*map(harness.views.verify, copies)))

    await daemon.close()
    for _ in range(10):
        await shop.write(db, random)
    successor = await harness.start()
    await shop.check_all(harness, copies)
    assert metric(successor, "fallbacks_total") == 0
    assert metric(successor, "runs_total", view="totals", strategy="rerun") == 0


@pytest.mark.parametrize(
    "names",
    [
        ["latest"],
        pytest.param(sorted(builds.KINDS), marks=[pytest.mark.soak, pytest.mark.timeout(900)]),
    ],
    ids=["some", "all"],
)
@pytest.mark.soak
async def test_the_server_builds_from_sharded_sources_what_steps_would(harness, db, names):
    admin, kinds = db.client.admin, {name: builds.KINDS[name] for name in names}
    await admin.command("enableSharding", db.name, primaryShard="shard0")
    await builds.stock(db)
    for collection, key, middle in ((db.orders, "amount", 10), (db.shops, "_id", 4)):
        await collection.create_index(key)
        await admin.command("shardCollection", collection.full_name, key={key: 1})
        await admin.command("split", collection.full_name, middle={key: middle})
        await admin.command("moveChunk", collection.full_name, find={key: middle}, to="shard1")
    await builds.assert_built_as_steps_would(harness, kinds)
    await db.orders.delete_many({"_id": {"$in": [9, 15, 29]}})
    await db.shops.update_many({}, {"$inc": {"rate": 1}})
    for name, view in kinds.items():
        await builds.check(harness, name, view)


async def some_views(harness, *names):
    await shard_the_shop(harness.db, Random(1))
    copies = await shop.declare_all(harness, {name: shop.VIEWS[name] for name in names})
    daemon = await harness.start()
    await shop.check_all(harness, copies)
    return copies, daemon


async def test_as_of_is_withheld_while_a_transaction_is_visible_and_has_no_events_yet(harness, db, cluster):
    harness.uri += "?readConcernLevel=majority"  # an application's, which `$currentOp` would refuse
    copies, daemon = await some_views(harness, "totals", "paid")
    async with stalled_commits(cluster) as stalled:
        transfer = asyncio.create_task(shop.transfer(db, Random(2)))
        await stalled()
        await db.orders.insert_one({"_id": -1, "customer": -1, "amount": 1, "paid": True})
        with pytest.raises(TimeoutError):
            await harness.views.wait("totals", timeout=3)
        pages = {name: await copy.storage.changes(copy.version) for name, copy in copies.items()}
    await transfer
    for name, copy in copies.items():
        await copy.apply(pages[name])
    migration = asyncio.create_task(move(db, "orders", 0, "shard1"))
    await shop.transfer(db, Random(3))
    await migration
    await shop.check_all(harness, copies)
    assert metric(daemon, "fallbacks_total") == 0


@pytest.mark.soak
async def test_as_of_is_withheld_while_the_commits_cannot_be_listed(harness, db):
    await db.orders.insert_one({"customer": 0, "amount": 1})
    copy = await harness.declare(shop.TOTALS)
    await harness.start()
    await harness.check(copy)
    async with fail_command(
        db.client, "aggregate", namespace="admin.$cmd.aggregate", errorCode=8000
    ) as point:
        await point.entered()
        await db.orders.insert_one({"customer": 0, "amount": 1})
        assert "stream" in (await until_retrying(harness)).error
        assert not (await copy.storage.changes(copy.version)).changed
    await harness.check(copy)


@pytest.mark.soak
async def test_an_open_transaction_holds_up_no_view(harness, db):
    copies, _ = await some_views(harness, "totals")
    async with db.client.start_session() as session, await session.start_transaction():
        for order in (-1, shop.ORDERS):
            await db.orders.insert_one({"_id": order, "customer": 0, "amount": 1}, session=session)
        await db.orders.insert_one({"_id": -2, "customer": 0, "amount": 1})
        await shop.check_all(harness, copies)
    await shop.check_all(harness, copies)


@pytest.mark.soak
@pytest.mark.timeout(900)
async def test_resharding_and_moving_collections_change_no_row(harness, db):
    random, admin = Random(4), db.client.admin
    copies, daemon = await some_views(harness, "totals", "joined", "extremes")
    changes = [{"reshardCollection": db.orders.full_name, "key": {"customer": 1}, "numInitialChunks": 2}]
    if (await admin.command("buildInfo"))["versionArray"][0] >= 8:
        changes.append({"unshardCollection": db.customers.full_name, "toShard": "shard0"})
        changes.append({"moveCollection": db.customers.full_name, "toShard": "shard1"})
    for change in changes:
        await admin.command(change)
        for copy in copies.values():
            await harness.views.wait(copy.view["_id"], timeout=PATIENCE)
            assert not [page for page in await copy.pull() if page.changed or page.tombstones or page.reset]
        await db.orders.update_many({"customer": random.randrange(9)}, {"$inc": {"amount": 1}})
        await db.customers.update_many({}, {"$inc": {"region": 1}})
        await shop.check_all(harness, copies)
    assert metric(daemon, "failures_total") == 0


@pytest.mark.soak
@pytest.mark.timeout(900)
async def test_a_partitioned_target_can_be_sharded_by_its_partition_field(harness, db):
    random, admin = Random(6), db.client.admin
    await shard_the_shop(db, random)
    view = (await harness.declare(shop.TOTALS, "tenants", partition_by="customer")).view
    copies = {customer: Copy(db, for_partition(view, customer)) for customer in range(shop.CUSTOMERS)}
    daemon = await harness.start()
    await harness.views.wait("tenants", timeout=PATIENCE)
    await asyncio.gather(*(copy.pull() for copy in copies.values()))
    await db.tenants.create_index("customer")
    await admin.command("shardCollection", db.tenants.full_name, key={"customer": 1})
    await admin.command("split", db.tenants.full_name, middle={"customer": 3})
    await admin.command("moveChunk", db.tenants.full_name, find={"customer": 3}, to="shard1")
    for _ in range(3):
        for _ in range(20):
            await shop.write(db, random)
        await db.orders.update_many({}, {"$inc": {"amount": 1}})
        await harness.views.wait("tenants", timeout=PATIENCE)
        await asyncio.gather(*(copy.pull() for copy in copies.values()))
    assert await harness.views.verify("tenants")
    assert all(copy.checks > 1 for copy in copies.values())
    assert metric(daemon, "failures_total") == 0


async def spread_rows_and_tables(db, targets):
    tables = [name for name in await db.list_collection_names() if name.startswith(TABLES)]
    for name, field in (*((target, "_key") for target in targets), *((table, "_id") for table in tables)):
        await db[name].create_index({field: "hashed"})
        await db.client.admin.command("shardCollection", db[name].full_name, key={field: "hashed"})
        await db.client.admin.command("split", db[name].full_name, middle={field: Int64(0)})
        bounds = [{field: Int64(0)}, {field: MaxKey()}]
        await db.client.admin.command("moveChunk", db[name].full_name, bounds=bounds, to="shard1")


@pytest.mark.soak
@pytest.mark.timeout(900)
async def test_a_target_and_its_tables_can_be_sharded_while_the_view_runs(harness, db):
    random = Random(5)
    copies, daemon = await some_views(harness, "extremes", "joined")
    await spread_rows_and_tables(db, copies)
    for _ in range(3):
        for _ in range(20):
            await shop.write(db, random)
        await shop.check_all(harness, copies)
    await harness.stop()
    successor = await harness.start()
    await harness.views.refresh(copies, timeout=PATIENCE)
    await shop.check_all(harness, copies)
    assert {copy.resets for copy in copies.values()} == {1}
    assert not metric(daemon, "fallbacks_total") + metric(daemon, "failures_total")
    assert not metric(successor, "fallbacks_total") + metric(successor, "failures_total")


@pytest.mark.soak
@pytest.mark.timeout(900)
async def test_a_successor_tells_a_commit_across_shards_from_a_transaction_by_hand(harness, db):
    """Each shard logs its part of a commit at its own time, so the rows can come before their marker."""
    await db.orders.insert_many({"_id": n, "customer": n, "amount": 0} for n in range(20))
    copy = await harness.declare([{"$group": {"_id": "$customer", "most": {"$max": "$amount"}}}])
    await harness.start()
    await harness.check(copy)
    await spread_rows_and_tables(db, ["view"])
    await harness.check(copy)
    for amount in range(1, 9):
        await db.orders.update_many({}, {"$set": {"amount": amount}})
        await eventually(lambda amount=amount: db.view.find_one({"most": amount}))
        await harness.stop()
        successor = await harness.start()
        await harness.check(copy)
        assert not metric(successor, "fallbacks_total")

    await harness.stop()
    async with db.client.start_session() as session, await session.start_transaction():
        await db.view.update_many({}, {"$set": {"most": -1}}, session=session)
    successor = await harness.start()
    await harness.check(copy)
    assert metric(successor, "fallbacks_total", reason="target_changed") == 1


@pytest.mark.soak
@pytest.mark.parametrize(
    "change",
    [
        {"movePrimary": "{db}", "to": "shard1"},
        {"reshardCollection": "{db}.view", "key": {"_key": "hashed"}},
        {"moveCollection": "{db}.view.tombstones", "toShard": "shard1"},
    ],
    ids=lambda change: next(iter(change)),
)
@pytest.mark.timeout(900)
async def test_new_readers_get_an_as_of_after_a_target_has_moved(harness, db, change):
    admin, command = db.client.admin, next(iter(change))
    await shard_the_shop(db, Random(1))
    copy = await harness.declare(shop.TOTALS)
    tenants = (await harness.declare(shop.TOTALS, "tenants", partition_by="customer")).view
    daemon = await harness.start(lease=2)
    await harness.check(copy)
    await harness.views.wait("tenants", timeout=PATIENCE)
    if (await admin.command("buildInfo"))["versionArray"][0] < 8:  # it can move a target in no other way
        command, change = "movePrimary", {"movePrimary": "{db}", "to": "shard1"}
    if command == "reshardCollection":
        await db.view.create_index(change["key"])
        await admin.command("shardCollection", db.view.full_name, key=change["key"])
        change = {**change, "numInitialChunks": 2, "forceRedistribution": True}
    await admin.command({**change, command: change[command].format(db=db.name)})

    for reader in (Copy(db, copy.view), Copy(db, for_partition(tenants, 0))):

        async def has_as_of(reader=reader):
            return (await reader.storage.changes()).as_of

        await eventually(has_as_of)
    await db.orders.update_many({}, {"$inc": {"amount": 1}})
    await harness.check(copy)
    assert metric(daemon, "failures_total") == 0


@pytest.mark.soak
async def test_documents_on_two_shards_may_share_an_id(harness, db):
    admin, random = db.client.admin, Random(7)
    await admin.command("enableSharding", db.name, primaryShard="shard0")
    for collection in (db.orders, db.customers):
        await admin.command("shardCollection", collection.full_name, key={"side": 1})
        await admin.command("split", collection.full_name, middle={"side": 1})
        await admin.command("moveChunk", collection.full_name, find={"side": 1}, to="shard1")
    join = {"$lookup": {"from": "customers", "localField": "customer", "foreignField": "_id", "as": "by"}}
    in_order = {"$sort": {"amount": 1}}
    pipelines = {
        "totals": shop.TOTALS,
        "extremes": [{"$group": {"_id": "$customer", "most": {"$max": "$amount"}}}],
        "lists": [in_order, {"$group": {"_id": "$customer", "amounts": {"$push": "$amount"}}}],
        "regions": [join, {"$unwind": "$by"}, {"$group": {"_id": "$by.amount", "n": {"$sum": "$amount"}}}],
        "least": [in_order, {"$limit": 3}, {"$project": {"_id": "$amount"}}],
        "ranks": [
            {
                "$setWindowFields": {
                    "partitionBy": "$customer",
                    "sortBy": {"amount": 1},
                    "output": {"n": {"$rank": {}}},
                }
            },
            {"$project": {"_id": "$amount", "n": 1}},
        ],
        "joined": [join, {"$project": {"_id": "$amount", "n": {"$sum": "$by.amount"}}}],
    }
    copies = {name: await harness.declare(stages, name) for name, stages in pipelines.items()}
    await harness.declare([{"$project": {"amount": 1}}], "by_id")
    await harness.start()
    for amount in random.sample(range(1000), 60):
        collection, which = random.choice([db.orders, db.customers]), {"_id": random.randrange(3)}
        which["side"] = random.randrange(2)
        if random.random() < 0.2:
            await collection.delete_one(which)
        else:
            await collection.replace_one(which, {**which, "customer": amount % 3, "amount": amount}, True)
        if amount % 4 == 0:
            await shop.check_all(harness, copies)
    await db.orders.insert_many({"_id": 9, "side": side, "amount": -side} for side in (0, 1))
    await harness.views.refresh(copies, timeout=PATIENCE)
    await shop.check_all(harness, copies)
    assert (await harness.until_state("by_id", "errored")).error_code == "duplicate_key"


@pytest.mark.soak
async def test_a_screen_agrees_and_a_wait_covers_a_transaction_across_shards(harness, db):
    await shard_the_shop(db, Random(1))
    daemon = await harness.start()
    names = {"parts": TOTALS, "overall": OVERALL}
    copies = {
        name: await harness.declare(pipeline, name=name, together="all") for name, pipeline in names.items()
    }
    for name in names:
        await harness.views.wait(name, timeout=PATIENCE)
    async with (
        listening(daemon, db) as http,
        screen(http, list(names), {}) as stream,
        db.client.start_session() as session,
    ):
        for _ in range(3):
            await session.with_transaction(
                lambda own: db.orders.update_many({}, {"$inc": {"amount": 1}}, session=own)
            )
            after = f"{session.operation_time.time}.{session.operation_time.inc}"
            version = (await http.get("/views/overall/wait", params={"after": after})).json()["version"]
            await stream.next()
            while stream.latest["overall"]["version"] != version or stream.latest["parts"]["has_more"]:
                await stream.next()
            for name, copy in copies.items():
                assert_same_rows(stream.rows[name].values(), await aggregate(db, copy.view))


@pytest.mark.soak
async def test_uninstall_leaves_a_sharded_target_its_shard_key(harness, db):
    await db.orders.insert_many({"_id": n} for n in range(5))
    await harness.start()
    await harness.check(await harness.declare([]))
    await harness.stop()
    await db.view.create_index([("_key", "hashed")])
    await db.client.admin.command("shardCollection", f"{db.name}.view", key={"_key": "hashed"})
    await uninstall(db, purge=False)
    assert sorted(await db.list_collection_names()) == ["orders", "view"]
    assert [sorted(row) async for row in db.view.find()] == [["_id", "_key"]] * 5
    assert "_key_hashed" in await db.view.index_information()


@pytest.mark.soak
async def test_a_change_that_is_told_ahead_of_its_cut_is_late_only_then_and_once(harness, sources):
    """The events of a source database are given with a cut that is earlier, and again with the next."""
    events = sources[0].events
    await events.insert_many({"_id": n, **late.event(5)} for n in range(8))
    await harness.start()
    await late.declared(harness, {**late.VIEW, "source_database": events.database.name})
    for n in range(5):
        await events.delete_one({"_id": n})
        assert await late.late(harness) == 0
    for count, n in enumerate([5, 5, 6, 7, 5], 1):
        await events.update_one({"_id": n}, {"$inc": {"qty": 1}})
        assert await late.late(harness) == count
    assert await late.late(harness) == count
    failures = await harness.views.failures("daily")
    assert sorted(failure.key for failure in failures if failure.collection) == [5, 6, 7]


@pytest.mark.soak
async def test_late_documents_of_a_transaction_across_shards_count_once(harness, cluster, db):
    """They are given with the first cut that shows them, and again with the one that has their events."""
    admin, name = db.client.admin, db.events.full_name
    await admin.command("enableSharding", db.name, primaryShard="shard0")
    await db.events.insert_many({"_id": n, **late.event(5)} for n in range(2))
    await admin.command("shardCollection", name, key={"_id": 1})
    await admin.command("split", name, middle={"_id": 1})
    await move(db, "events", 1, "shard1")
    await harness.start()
    await late.declared(harness, late.VIEW)

    async def correct_both():
        async with db.client.start_session() as session, await session.start_transaction():
            await db.events.update_many({}, {"$inc": {"qty": 1}}, session=session)

    async with stalled_commits(cluster) as stalled:
        correction = asyncio.create_task(correct_both())
        await stalled()
        await db.events.insert_one({"_id": -1, **late.event(0)})
        with pytest.raises(TimeoutError):
            await harness.views.wait("daily", timeout=3)
    await correction
    assert [await late.late(harness) for _ in range(2)] == [2, 2]
