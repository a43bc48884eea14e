"""First builds that the server makes by itself, and what can come between their parts."""

import asyncio
from contextlib import contextmanager
from datetime import datetime

import pytest
from bson import Int64, Timestamp

from materializer.records import BUILDS, LEASES
from storage.server.driver import RAW
from storage.values import raw
from tests.faults.observe import assert_undisturbed, is_read, opens_transaction, until
from tests.plan.case import CUSTOMER, group, lookup, lookup_where, project
from tests.support.harness import PATIENCE, eventually
from tests.support.values import EVERY, NOT_UTF8, OID, document

SHOWN = {"$match": {"shown": True}}
ROWS = [SHOWN, project(amount=1)]


def is_rename(call):
    return call.name == "renameCollection"


def is_fill(call):
    return call.name == "aggregate" and "$merge" in call.command["pipeline"][-1]


@pytest.fixture
async def orders(db):
    """Enough for a build on the server, of which few are `shown`."""
    await db.orders.insert_many({"_id": n, "shown": n < 5, "amount": n} for n in range(10_001))
    return db.orders


@pytest.fixture
def renamed(proxy):
    """The targets that the daemon has asked the server to replace."""
    targets = []

    async def note(call):
        if is_rename(call):
            targets.append(call.command["to"].partition(".")[2])

    with proxy.rule(note):
        yield targets


@contextmanager
def intercepting(proxy, when):
    """The calls that `when` picks are never answered. Gives the list of their commands, to be sent late."""
    commands = []

    async def keep(call):
        if when(call):
            commands.append(call.command)
            await asyncio.Event().wait()

    with proxy.rule(keep):
        yield commands


async def hidden_collections(db):
    return [name for name in await db.list_collection_names() if name.startswith(BUILDS)]


async def stored(db, name):
    return [bytes(row.raw) async for row in db.get_collection(name, codec_options=RAW).find()]


async def test_the_server_stores_the_bytes_that_the_daemon_would(harness, db, orders, renamed):
    ids = [-7, Int64(2**53 + 1), "", "é$", OID]
    await orders.insert_many({"_id": id_, "shown": True, "customer": 1} for id_ in ids)
    await orders.insert_many(
        raw.sendable(document(_id=name, shown=True, customer=1, inner=raw.nested({b"value": value})))
        for name, value in EVERY.items()
    )
    await db.customers.insert_one({"_id": 1, "name": "ada"})
    await orders.create_index("customer")
    pipelines = {"plain": [SHOWN], "no_id": [SHOWN, project(_id=0, inner=1)], "joined": [SHOWN, CUSTOMER]}
    for name, pipeline in pipelines.items():
        await harness.declare(pipeline, name, indexes=[{"keys": {"customer": -1}}])
    daemon = await harness.start()
    for name in pipelines:
        await harness.views.wait(name, timeout=PATIENCE)
        filled = await stored(db, name)
        await harness.views.refresh(name)
        assert len(filled) == 5 + len(ids) + len(EVERY)
        assert await stored(db, name) == filled
    assert sorted(renamed) == sorted(pipelines)
    indexes = await db.plain.index_information()
    assert [("customer", -1)] in [index["key"] for index in indexes.values()]
    assert not await hidden_collections(db)
    assert_undisturbed(daemon)


async def test_rows_that_the_server_cannot_make_are_built_in_ranges(harness, db, proxy, orders, renamed):
    odd = {
        "early_date": {"_id": datetime(1960, 1, 2)},
        "clash": {"_id": "1"},
        "like_a_clash": {"_id": "~also~x"},
        "bookkeeping": {"_id": "a", "_seq": 1},
        "dollar": {"_id": "b", "$price": 1},
        "not_utf8": {"_id": NOT_UTF8},
    }
    await orders.insert_many(raw.sendable(document(**row, kind=name)) for name, row in odd.items())
    pipelines = {name: [{"$match": {"$or": [{"_id": 1}, {"kind": name}]}}] for name in odd}
    pipelines["empty_timestamp"] = [SHOWN, {"$set": {"at": Timestamp(0, 0)}}]
    await db.create_collection("validated", validator={"amount": {"$gte": 0}})
    copies = [await harness.declare(each, name) for name, each in {**pipelines, "validated": ROWS}.items()]
    tried = []

    async def note(call):
        tried.extend([call.command["comment"]] if is_fill(call) else [])

    with proxy.rule(note):
        daemon = await harness.start()
        for copy in copies:
            await harness.check(copy)
    assert set(tried) == set(pipelines)
    assert not renamed and not await hidden_collections(db)
    assert_undisturbed(daemon)


async def test_writes_meanwhile_reach_the_view_its_reader_and_a_view_over_it(harness, proxy, orders):
    copy, above = await harness.declare(ROWS), await harness.declare([project(amount=1)], "above", "view")
    with proxy.holding(is_rename) as held:
        daemon = await harness.start()
        await until(lambda: held)
        await orders.update_many({"_id": {"$in": [1, 9]}}, {"$set": {"shown": True, "amount": -1}})
        await orders.delete_one({"_id": 2})
        await copy.pull()
        assert copy.as_of is None
    for each in (copy, above):
        await harness.check(each)
    await orders.delete_one({"_id": 3})
    assert [key for page in await harness.check(copy) for key in page.deleted] == ["3"]
    await harness.check(above)
    assert_undisturbed(daemon)


async def test_a_rename_that_comes_after_the_next_claim_finds_nothing(harness, proxy, orders):
    await harness.declare(ROWS)
    with (
        intercepting(proxy, lambda call: is_rename(call) and call.command["to"].endswith(".view")) as renames,
        proxy.holding(lambda call: is_read(call) and call.mentions("edited")) as reads,
    ):
        await harness.start()
        await until(lambda: renames)
        copy = await harness.declare([SHOWN, {"$set": {"edited": True}}], stamp="at")
        await until(lambda: reads)
        assert (await proxy.send(renames[0])).get("codeName") == "NamespaceNotFound"
    await harness.views.wait("view", timeout=PATIENCE)
    assert [row["edited"] for row in await copy.storage.find()] == [True] * 5


async def test_nothing_that_is_sent_after_the_last_commit_can_make_the_filled_collection_anew(
    harness, proxy, orders
):
    """A stalled daemon would put that empty collection in the place of its successor's rows."""
    since_the_commit, before_the_rename = [], []

    async def note(call):
        if opens_transaction(call):
            since_the_commit.clear()
        elif is_rename(call):
            before_the_rename.append(set(since_the_commit))
        elif call.mentions(BUILDS):
            since_the_commit.append(call.name)

    with proxy.rule(note):
        await harness.start()
        await harness.check(await harness.declare(ROWS, indexes=[{"keys": {"amount": 1}}]))
    [names] = before_the_rename
    assert names <= {"listIndexes", "listCollections"}


async def test_an_index_that_is_made_on_the_target_at_the_last_moment_is_kept(harness, db, proxy, orders):
    async def index_it(call):
        if call.name == "createIndexes" and call.mentions(BUILDS):
            await db.view.create_index("late")

    with proxy.rule(index_it):
        await harness.start()
        await harness.check(await harness.declare(ROWS))
    assert "late_1" in await db.view.index_information()


async def test_a_daemon_that_stops_right_after_the_rename_leaves_rows_that_are_compared(
    harness, proxy, orders, renamed
):
    copy = await harness.declare(ROWS)
    with proxy.failing(lambda call: renamed and opens_transaction(call), 24) as refused:
        await harness.start(close_timeout=1)
        await until(lambda: refused)
        await harness.stop()
    await copy.pull()
    assert copy.as_of is None
    await orders.delete_one({"_id": 2})
    await harness.start()
    await harness.check(copy)
    assert renamed == ["view"]


@pytest.mark.parametrize(
    ("when", "code", "times"),
    [(is_rename, 13, None), (is_fill, 50, None), (is_fill, 24, 1), (is_rename, 24, 1)],
)
async def test_a_refusal_leaves_the_rows_to_steps_and_an_outage_is_waited_out(
    harness, db, proxy, orders, when, code, times
):
    with proxy.failing(when, code, times=times) as refused:
        daemon = await harness.start()
        await harness.check(await harness.declare(ROWS))
    assert len(refused) == 1 and not await hidden_collections(db)
    assert_undisturbed(daemon)


async def test_what_the_server_builds_for_a_removed_view_is_dropped(harness, db, proxy, orders):
    async def is_removed():
        return not await db["materializer.leases"].find_one()

    async def is_tidy():
        return not await hidden_collections(db)

    await harness.declare(ROWS)
    with intercepting(proxy, is_fill) as fills:
        await harness.start()
        await until(lambda: fills)
    await harness.views.remove("view")
    await eventually(is_removed)
    assert (await proxy.send(fills[0]))["ok"]
    await eventually(is_tidy)


async def test_a_collection_that_was_there_before_the_view_is_never_replaced(harness, db, orders):
    await db.create_collection("view")
    before = await (await db.list_collections(filter={"name": "view"})).to_list()
    async with await db.view.watch() as events:
        await harness.start()
        await harness.check(await harness.declare(ROWS))
        assert [(await anext(events))["operationType"] for _ in range(5)] == ["insert"] * 5
        await orders.delete_one({"_id": 2})
        assert (await anext(events))["operationType"] == "delete"
    assert await (await db.list_collections(filter={"name": "view"})).to_list() == before


LATEST = [group("$customer", most={"$max": "$amount"})]


async def few_orders(db):
    await db.orders.insert_many({"_id": n, "customer": n % 12, "amount": n} for n in range(24))


@pytest.mark.parametrize("ranges", [3, 8], ids=["of a table", "of the rows"])
async def test_the_next_claim_goes_on_after_the_last_committed_range_and_a_late_one_changes_nothing(
    harness, db, proxy, ranges
):
    await few_orders(db)
    copy, fills = await harness.declare(LATEST), []

    async def note(call):
        fills.extend([call.command] * is_fill(call))

    with proxy.rule(note):
        with intercepting(proxy, lambda call: len(fills) == ranges and opens_transaction(call)) as commits:
            await harness.start(build_range=4, close_timeout=0.01, lease=1)
            await until(lambda: commits)
            await harness.stop()
        begun = (await db[LEASES].find_one())["checkpoint"]
        await db.orders.update_many({"_id": {"$in": [0, 9, 23]}}, {"$inc": {"amount": 100, "customer": 1}})
        with proxy.holding(lambda call: is_fill(call) and len(fills) > ranges) as resumed:
            daemon = await harness.start(build_range=4)
            await until(lambda: resumed)
            assert (await proxy.send(fills[0]))["ok"] and (await proxy.send(fills[ranges - 1]))["ok"]
        await harness.check(copy)
    assert fills[ranges]["pipeline"][0] == fills[ranges - 1]["pipeline"][0] != fills[0]["pipeline"][0]
    assert (await db[LEASES].find_one())["checkpoint"]["rebuilt"] == begun["rebuilt"]
    await db.orders.delete_many({"_id": {"$gt": 3}})
    await harness.check(copy)

    async def is_tidy():
        return not await hidden_collections(db)

    await eventually(is_tidy)
    assert_undisturbed(daemon)


@pytest.mark.parametrize("allowed", [0, 1])
async def test_tables_that_may_not_be_renamed_are_built_by_steps(harness, db, proxy, allowed):
    await few_orders(db)
    renames = []

    def is_refused(call):
        renames.extend([call] * is_rename(call))
        return is_rename(call) and len(renames) > allowed

    with proxy.failing(is_refused, 13) as refused:
        await harness.start(build_range=4)
        copy = await harness.declare([group("$customer", most={"$max": "$amount"}, n={"$sum": 1})])
        await harness.check(copy)
    assert refused and not await hidden_collections(db)
    await db.orders.delete_many({"_id": {"$gt": 3}})
    await harness.check(copy)


async def test_a_rebuild_removes_old_rows_after_a_refused_range_and_a_change_to_all(harness, db, proxy):
    await few_orders(db)
    await db.customers.insert_many({"_id": n} for n in range(12))
    await harness.start(build_range=4)
    untraced = lookup_where("customers", "$customer", {"$lt": ["$_id", "$$it"]})
    copy, fills = await harness.declare([untraced, lookup("shops", "shop", into="shop")]), []
    await harness.check(copy)

    async def change_a_customer(call):
        if is_fill(call) and len(fills) == 4:
            await db.customers.update_one({"_id": 1}, {"$set": {"name": "ada"}})

    def is_the_third_fill(call):
        fills.extend([call] * is_fill(call))
        return is_fill(call) and len(fills) == 3

    with proxy.failing(is_the_third_fill, 2) as refused, proxy.rule(change_a_customer):
        copy.view = (
            await harness.declare([{"$match": {"customer": {"$gt": 3}}}, *copy.view["pipeline"]])
        ).view
        await harness.check(copy)
    assert refused and len(fills) > 4


@pytest.mark.soak
async def test_a_collection_that_is_dropped_while_it_is_filled_is_not_adopted(harness, db, proxy):
    await few_orders(db)
    copy, fills = await harness.declare(LATEST), []

    async def drop_before_the_third(call):
        fills.extend([call] * is_fill(call))
        if is_fill(call) and len(fills) == 3:
            await db.drop_collection(*await hidden_collections(db))

    with proxy.rule(drop_before_the_third):
        await harness.start(build_range=4)
        await harness.check(copy)
    await db.orders.delete_many({"_id": {"$gt": 3}})
    await harness.check(copy)


async def test_a_join_that_changes_back_and_forth_between_ranges_ends_right(harness, db, proxy):
    await few_orders(db)
    await db.shops.insert_many({"_id": n, "customer": n} for n in range(12))
    await db.shops.create_index("customer")
    await db.create_collection("existing")
    join = {"$lookup": {"from": "shops", "localField": "customer", "foreignField": "customer", "as": "shops"}}
    copies = [await harness.declare([join], name) for name in ("new", "existing")]

    async def move_every_shop(call):
        if is_fill(call):
            await db.shops.update_many(
                {}, [{"$set": {"customer": {"$mod": [{"$add": ["$customer", 5]}, 12]}}}]
            )

    with proxy.rule(move_every_shop):
        await harness.start(build_range=4)
        for copy in copies:
            await harness.check(copy)
    await db.shops.delete_many({"_id": {"$lt": 6}})
    for copy in copies:
        await harness.check(copy)


@pytest.mark.parametrize(
    ("phase", "when"),
    [
        ("filling", is_fill),
        ("indexing", lambda call: call.name == "createIndexes" and call.mentions(BUILDS)),
        ("grouping", lambda call: is_fill(call) and call.mentions("$group")),
    ],
    ids=["filling", "indexing", "grouping"],
)
async def test_the_status_tells_the_phase_while_the_server_works(harness, db, proxy, phase, when):
    await few_orders(db)
    await harness.declare([group("$customer", most={"$max": "$amount"}, n={"$sum": 1})])
    seen = []

    async def has_moved():
        status = await harness.views.status("view")
        seen.extend([status.progress] * (status.phase == phase))
        return len(set(seen)) > (phase != "filling")

    with proxy.holding(when):
        await harness.start(build_range=4)
        await eventually(has_moved)
    assert seen == sorted(seen) and seen[-1] < 1
    assert (await harness.views.wait("view", timeout=PATIENCE)).phase is None


async def test_a_target_that_gets_a_search_index_meanwhile_is_not_replaced(harness, proxy, orders, renamed):
    fills = []

    async def with_a_search_index(call):
        fills.extend([call] * is_fill(call))
        if fills and call.mentions("$listSearchIndexes"):
            call.change(pipeline=[{"$collStats": {}}])  # which gives one document

    with proxy.rule(with_a_search_index):
        await harness.start()
        await harness.check(await harness.declare(ROWS))
    assert fills and not renamed


@pytest.mark.parametrize(("key", "has_members"), [("$_id", True), (None, False)], ids=["many groups", "few"])
async def test_sums_that_outlast_their_snapshot_are_built_in_another_way(
    harness, db, proxy, key, has_members
):
    await few_orders(db)
    with proxy.failing(is_fill, 239, times=1):
        await harness.start(build_range=4)
        copy = await harness.declare([group(key, total={"$sum": "$amount"})])
        await harness.check(copy)
    assert any("members" in name for name in await db.list_collection_names()) == has_members
    await db.orders.delete_many({"_id": {"$lt": 6}})
    await harness.check(copy)
