"""Views over views."""

from datetime import datetime

import pytest
from structlog.testing import capture_logs

from materializer import ViewError
from materializer.engine.committer import Committer
from materializer.targets.versioned import VersionedTarget
from materializer.views.dependencies import Footprint
from materializer.views.ties import Ties
from storage import DocumentStorage
from tests.daemon.gates import gate
from tests.daemon.samples import AMOUNTS, TOTALS, check_all, delivered, orders, stored
from tests.support.harness import metric

SUM = [{"$group": {"_id": None, "amount": {"$sum": "$amount"}}}]
DOUBLED = [*SUM, {"$set": {"amount": {"$multiply": ["$amount", 2]}}}]
ONLY_A = {"$cond": [{"$eq": ["$_id", "a"]}, 100, 0]}


@pytest.mark.soak
async def test_wait_covers_a_chain_that_was_declared_from_its_end(harness, db):
    await db.orders.insert_many(orders(4))
    await harness.start()
    last = await harness.declare([{"$project": {"twice": {"$multiply": ["$amount", 2]}}}], "last", "middle")
    middle = await harness.declare(
        [{"$group": {"_id": None, "amount": {"$sum": "$total"}}}], "middle", "first"
    )
    first = await harness.declare(TOTALS, "first", debounce="50ms")
    for total in range(6, 10):
        await harness.views.wait("last", timeout=30)
        assert (await db.last.find_one())["twice"] == 2 * total
        await db.orders.insert_one({"customer": total, "amount": 1})
    await check_all(harness, [first, middle, last])
    assert (await harness.views.status("last")).inputs == ("middle",)


async def test_a_view_waits_while_its_input_is_half_written(harness, db):
    await db.orders.insert_many(orders(9))
    await harness.start(max_transaction_rows=3)
    await harness.check(await harness.declare(AMOUNTS, "input"))
    total = await harness.declare(SUM, "total", "input")
    await harness.check(total)
    with gate(VersionedTarget, "write", skip=2, when=lambda target, _: target.view.name == "input") as held:
        await db.orders.update_many({}, {"$inc": {"amount": 100}})
        await held.reached()
        heartbeat = await delivered(db)
        await total.pull()
        assert {entry["view"] for entry in heartbeat["behind"]} == {"input", "total"}
    await harness.check(total)
    assert total.rows["null"]["amount"] == 936


@pytest.mark.soak
async def test_a_view_of_two_inputs_steps_once_when_the_slower_has_come(harness, db):
    await db.orders.insert_many(orders(3))
    daemon = await harness.start()
    quick, _ = inputs = [await harness.declare(AMOUNTS, name) for name in ("quick", "slow")]
    await check_all(harness, inputs)
    both = await harness.declare([{"$unionWith": "slow"}, *SUM], "both", "quick")
    await harness.check(both)
    before = metric(daemon, "runs_total", view="both")
    with gate(Committer, "commit", when=lambda committer, *_: committer.lease.view == "slow") as held:
        await db.orders.insert_one({"amount": 10})
        await held.reached()
        await harness.check(quick)
        assert (await db.both.find_one())["amount"] == 6
    await harness.check(both)
    assert both.rows["null"]["amount"] == 26
    assert metric(daemon, "runs_total", view="both") == before + 1


async def restart_as_after_a_kill(harness, db):
    """A daemon that is killed at once leaves each view at the time of its last commit."""
    await harness.stop()
    await db["materializer.leases"].update_many({}, [{"$set": {"checkpoint.time": "$checkpoint.noted"}}])
    await db.orders.update_one({"_id": 1}, {"$inc": {"amount": 1000}})
    await harness.start()


@pytest.mark.soak
async def test_a_sum_of_one_partition_takes_no_other_partition_s_commit_for_its_input_s(harness, db):
    await db.orders.insert_many({"_id": n, "_part": "pq"[n % 2], "amount": 1} for n in range(1, 5))
    await harness.start()
    await harness.declare(AMOUNTS, "own", target="input", partition="q")
    await harness.declare(SUM, "total", "input", partition="q")
    await harness.views.wait("total", timeout=30)
    with gate(Committer, "commit", when=lambda committer, *_: committer.lease.view == "own") as held:
        await db.orders.update_one({"_id": 1}, {"$inc": {"amount": 100}})
        await held.reached()
        await DocumentStorage(db, "input", partition="p").set("other", {"amount": 5})
    await harness.views.wait("total", timeout=30)
    await restart_as_after_a_kill(harness, db)
    await harness.views.wait("total", timeout=30)
    assert (await db.total.find_one())["amount"] == 1102


@pytest.mark.soak
async def test_a_view_that_committed_along_with_its_input_resumes_with_no_rebuild(harness, db):
    await db.orders.insert_many(orders(9))
    await harness.start()
    copies = [await harness.declare(AMOUNTS, "input"), await harness.declare(SUM, "total", "input")]
    await check_all(harness, copies)
    await db.orders.update_one({"_id": 1}, {"$inc": {"amount": 100}})
    await check_all(harness, copies)
    assert (await db["materializer.leases"].find_one({"_id": "total"}))["checkpoint"]["inputs"]["overlaid"]
    with capture_logs() as logs:
        await restart_as_after_a_kill(harness, db)
        await check_all(harness, copies)
    assert copies[1].rows["null"]["amount"] == 1136
    assert not [entry for entry in logs if entry["event"] == "rebuilding"]


async def test_a_write_by_hand_to_an_input_leaves_no_trace_in_a_sum(harness, db):
    await db.orders.insert_many(orders(9))
    await harness.start()
    copies = [await harness.declare(AMOUNTS, "input"), await harness.declare(SUM, "total", "input")]
    await check_all(harness, copies)
    with gate(Committer, "commit", when=lambda committer, *_: committer.lease.view == "total") as held:
        await db.orders.update_one({"_id": 1}, {"$inc": {"amount": 100}})
        await held.reached()
        await db.input.update_one({"_id": 2}, {"$inc": {"amount": 1000}})
    await check_all(harness, copies)
    assert copies[1].rows["null"]["amount"] == 136


async def test_rows_that_a_collation_holds_equal_stay_apart_before_they_commit(harness, db):
    await db.orders.insert_many([{"_id": "a", "amount": 1}, {"_id": "A", "amount": 2}])
    await harness.start()
    loose = {"collation": {"locale": "en", "strength": 1}}
    first = await harness.declare(AMOUNTS, "input", together="both")
    await harness.check(first)
    await db.orders.update_one({"_id": "a"}, {"$set": {"amount": 10}})
    total = await harness.declare(SUM, "total", "input", together="both", **loose)
    await check_all(harness, [first, total])
    async with db.client.start_session() as session, await session.start_transaction():
        for name, pipeline in [
            ("input", [{"$set": {"amount": {"$add": ["$amount", ONLY_A]}}}]),
            ("total", DOUBLED),
        ]:
            edit = {"$set": {"pipeline": pipeline}}
            await db["materializer.views"].update_one({"_id": name}, edit, session=session)
    await harness.views.wait("total", timeout=30)
    assert (await db.total.find_one())["amount"] == 2 * 112


async def test_a_stopped_tenant_of_an_input_stops_only_what_depends_on_it(harness, db):
    await db.orders.insert_many({"_id": n, "shop": n % 2, "amount": 1} for n in range(4))
    await harness.start()
    await harness.declare([{"$project": {"amount": {"$toInt": "$amount"}}}], "input", partition_by="shop")
    await harness.declare(SUM, "each", "input", partition_by="shop")
    await harness.declare(SUM, "second", "input", partition=1, partition_field="shop")
    await harness.declare(SUM, "all", "input")

    async def amounts():
        for name in ("each", "second"):
            await harness.views.wait(name, timeout=30)
        return [
            row["amount"] for name in ("each", "second", "all") async for row in db[name].find().sort("shop")
        ]

    await harness.views.wait("all", timeout=30)
    async with db.client.start_session() as session, await session.start_transaction():
        await db.orders.update_many({}, {"$set": {"amount": 2}}, session=session)
        await db.orders.update_one({"_id": 0}, {"$set": {"amount": "two"}}, session=session)
    with pytest.raises(ViewError, match="'input', in which bad data has stopped the partition 0"):
        await harness.views.wait("all", timeout=30)
    assert await amounts() == [2, 4, 4, 4]
    assert (await harness.views.status("each")).stopped == (0,)
    await db.orders.update_one({"_id": 0}, {"$set": {"amount": 2}})
    await harness.until_state("all", "ok")
    await harness.views.wait("all", timeout=30)
    assert await amounts() == [4, 4, 4, 8]
    assert (await harness.views.status("each")).stopped == ()


async def test_a_row_that_is_refused_after_a_follower_has_read_it_reaches_no_follower(harness, db):
    await db.orders.insert_many(orders(3))
    await db.create_collection("input", validator={"amount": {"$lt": 100}})
    await harness.start()
    await harness.declare(AMOUNTS, "input", on_error="skip", together="both")
    await harness.declare(SUM, "total", "input", together="both")
    await harness.views.wait("total", timeout=30)
    await db.orders.insert_many([{"amount": 500}, {"amount": 10}])
    await harness.views.wait("total", timeout=30)
    assert (await db.total.find_one())["amount"] == 13
    pages = [await DocumentStorage(db, name).changes() for name in ("input", "total")]
    assert pages[0].as_of == pages[1].as_of is not None


async def test_a_member_that_takes_the_top_of_another_commits_with_it(harness, db):
    await db.orders.insert_many(orders(3))
    await harness.start()
    top = [{"$sort": {"_id": -1}}, {"$limit": 2}]
    copies = [
        await harness.declare(AMOUNTS, "input", together="both"),
        await harness.declare(top, "top", "input", together="both"),
    ]
    await check_all(harness, copies)
    async with await db.watch([{"$match": {"ns.coll": {"$in": ["input", "top"]}}}]) as events:
        await db.orders.update_one({"_id": 2}, {"$inc": {"amount": 1}})
        assert len({(await events.next())["clusterTime"] for _ in copies}) == 1
    await check_all(harness, copies)
    await harness.declare([{"$match": {"$text": {"$search": "a"}}}], "top", "input", together="both")
    with pytest.raises(ViewError, match="can only read rows that have committed"):
        await harness.views.wait("top", timeout=30)


def test_a_group_or_a_chain_past_its_limit_is_refused():
    chain = {f"v{n}": Footprint(f"v{n}", None, {f"v{n - 1}": None}) for n in range(51)}
    group = {f"v{n}": Footprint(f"v{n}", None, {}, together="all") for n in range(101)}
    assert Ties(chain).refusals().keys() == {"v50"}
    assert Ties(group).refusals().keys() == group.keys()
    assert not Ties(dict(list(group.items())[:100])).refusals()


@pytest.mark.soak
async def test_a_time_series_is_joined_with_an_input_at_a_time_when_that_is_right(harness, db):
    await db.orders.insert_many(orders(3))
    await db.create_collection("readings", timeseries={"timeField": "at"})
    await db.readings.insert_one({"at": datetime(2020, 1, 1), "order": 1})
    await harness.start()
    await harness.declare(AMOUNTS, "input")
    joins = [
        {"$lookup": {"from": name, "localField": "order", "foreignField": "_id", "as": name}}
        for name in ("input", "orders")
    ]
    apart = {"$subtract": [{"$first": "$orders.amount"}, {"$first": "$input.amount"}]}
    await harness.declare([*joins, {"$project": {"apart": apart}}], "joined", "readings", min_interval=0)
    await harness.views.wait("joined", timeout=30)
    start = (await DocumentStorage(db, "joined").changes()).version
    for _ in range(3):
        await db.orders.update_one({"_id": 1}, {"$inc": {"amount": 1}})
        await harness.views.wait("joined", timeout=30)
    assert (await db.joined.find_one())["apart"] == 0
    assert not (await DocumentStorage(db, "joined").changes(start)).changed


@pytest.mark.soak
async def test_members_of_a_cycle_stop_and_recover_when_it_is_opened(harness, db):
    await db.orders.insert_many(orders(3))
    await harness.start()
    copies = [await harness.declare(AMOUNTS, *names) for names in (("a", "orders"), ("b", "a"), ("c", "b"))]
    await check_all(harness, copies)
    rows = await stored(db.b)
    await harness.declare([{"$unionWith": "b"}], "a")
    await harness.declare([], "own", "own")
    for name, cause in [("a", "'a', 'b'"), ("b", "'a', 'b'"), ("c", "'a', 'b'"), ("own", "its own target")]:
        with pytest.raises(ViewError, match=cause) as raised:
            await harness.views.wait(name, timeout=30)
        assert raised.value.code == "cycle"
    assert [view.state for view in await harness.views.list()] == ["cycle", "cycle", "errored", "cycle"]
    await db.orders.delete_one({"_id": 0})
    assert await stored(db.b) == rows
    await harness.declare(AMOUNTS, "a")
    await check_all(harness, copies[::-1])


@pytest.mark.soak
async def test_wait_raises_the_error_of_an_input(harness, db):
    await db.orders.insert_many(orders(3))
    await harness.start()
    await harness.declare(AMOUNTS, "input", max_rows=1)
    total = await harness.declare(SUM, "total", "input")
    with pytest.raises(ViewError, match="'input' is errored"):
        await harness.check(total)
    await harness.declare(AMOUNTS, "input")
    await harness.check(total)
    assert total.rows["null"]["amount"] == 3


async def test_a_generations_view_cannot_be_an_input(harness, db):
    await harness.start()
    await harness.declare(AMOUNTS, "input", form="generations")
    with pytest.raises(ViewError, match="form to 'versioned'"):
        await harness.check(await harness.declare(SUM, "total", "input"))
