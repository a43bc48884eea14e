"""Views with the same `together` commit in one transaction."""

import asyncio

import pytest

from materializer import ViewError
from materializer.records import VIEWS
from tests.faults.observe import is_commit, until
from tests.graphs.reading import (
    assert_one_time,
    caught_up,
    declare_together,
    in_one_snapshot,
    of_tenant,
    times_of,
)
from tests.graphs.writing import constantly
from tests.support.harness import PATIENCE, eventually

PARTS = [{"$group": {"_id": "$customer", "amount": {"$sum": "$amount"}}}]
WHOLE = [{"$group": {"_id": None, "amount": {"$sum": "$amount"}}}]
AMOUNTS = [{"$project": {"amount": 1}}]


@pytest.fixture(autouse=True)
async def orders(db):
    await db.orders.insert_many(
        {"_id": n, "tenant": "ab"[n % 2], "customer": n % 3, "amount": n} for n in range(9)
    )
    return db.orders


def add_one(db, order=0):
    return db.orders.update_one({"_id": order}, {"$inc": {"amount": 1}})


async def common_time(members):
    """The `as_of` of members that are at rest."""
    times = await times_of(members)
    assert len(set(times.values())) == 1, times
    return times.popitem()[1]


async def settled_status(harness, name):
    async def has_settled():
        status = await harness.views.status(name)
        return status.state in ("ok", "errored") and status

    return await eventually(has_settled)


async def test_one_snapshot_finds_members_agreeing_under_constant_writes(harness, db):
    members = [
        await declare_together(harness, PARTS, "parts"),
        await declare_together(harness, WHOLE, "whole", debounce="10ms", max_delay="30ms"),
        await declare_together(harness, WHOLE, "sum_of_parts", "parts"),
    ]
    await harness.start()
    await caught_up(harness, members)
    totals = set()

    async def has_seen_enough():
        _, found = await in_one_snapshot(db, [copy.view["_id"] for copy in members])
        sums = {name: sum(row["amount"] for row in rows) for name, rows in found.items()}
        assert len(set(sums.values())) == 1, sums
        await assert_one_time(members)
        totals.add(sums["whole"])
        return len(totals) > 4

    async with constantly(lambda: add_one(db)):
        await eventually(has_seen_enough)


async def test_members_and_tenants_that_a_write_does_not_touch_get_its_time_too(harness, db):
    await db.refunds.insert_one({"amount": 1})
    tenants = await declare_together(harness, PARTS, "tenants", partition_by="tenant")
    members = [
        await declare_together(harness, WHOLE, "whole"),
        await declare_together(harness, WHOLE, "refunded", "refunds"),
        *(of_tenant(tenants, tenant) for tenant in ("a", "b", "one with no orders")),
    ]
    await harness.start()
    await caught_up(harness, members)
    times = []
    for write in (
        lambda: add_one(db, 0),
        lambda: db.refunds.insert_one({"amount": 2}),
        lambda: add_one(db, 1),
    ):
        await write()
        await caught_up(harness, members)
        times.append(await common_time(members))
    assert times[0] < times[1] < times[2]


@pytest.mark.parametrize("how", ["errored", "paused"])
async def test_when_a_member_stops_all_stay_at_their_last_common_time(harness, db, how):
    inverses = [{"$project": {"inverse": {"$divide": [1, {"$add": ["$amount", 1]}]}}}]
    members = [
        await declare_together(harness, WHOLE, "whole"),
        await declare_together(harness, inverses, "culprit"),
    ]
    outsider = await harness.declare(WHOLE, "outsider")
    await harness.start()
    await caught_up(harness, [*members, outsider])
    if how == "paused":
        await harness.views.pause("culprit")
        await harness.until_state("culprit", "paused")
    async with db.client.start_session() as session:
        await db.orders.insert_one({"_id": 9, "amount": -1 if how == "errored" else 1}, session=session)
        written = session.operation_time
    await harness.until_state("culprit", how)
    await harness.check(outsider)
    with pytest.raises(ViewError, match="'culprit'"):
        await harness.views.wait("whole", timeout=PATIENCE)
    status = await harness.until_state("whole", "errored")
    assert status.error_code == "together_stopped" and "'culprit'" in status.error
    assert await common_time(members) < written
    assert (await db.whole.find_one())["amount"] == 36

    await db.orders.update_one({"_id": 9}, {"$set": {"amount": 4}})
    await harness.views.resume("culprit")
    await harness.until_state("whole", "ok")
    await caught_up(harness, members)
    assert await common_time(members) > written
    assert members[0].rows["null"]["amount"] == 40


async def test_a_change_that_needs_several_transactions_has_no_time_until_it_is_whole(harness, db, proxy):
    members = [
        await declare_together(harness, WHOLE, "whole"),
        await declare_together(harness, AMOUNTS, "amounts"),
    ]
    await harness.start(max_transaction_rows=3)
    await caught_up(harness, members)
    seen, one_at_a_time = [], asyncio.Lock()

    async def look_after_each_commit(call):
        async def look(reply):
            try:
                pages = [await copy.storage.changes() for copy in members]
                seen.append(
                    [(page.as_of, sum(row.value["amount"] for row in page.changed)) for page in pages]
                )
            finally:
                one_at_a_time.release()
            return reply

        if is_commit(call):
            await one_at_a_time.acquire()
            call.on_reply = look

    with proxy.rule(look_after_each_commit):
        async with db.client.start_session() as session, await session.start_transaction():
            await db.orders.update_many({}, {"$inc": {"amount": 100}}, session=session)
        await caught_up(harness, members)
        async with one_at_a_time:
            pass
    in_part = [pages for pages in seen if {total for _, total in pages} not in ({36}, {936})]
    assert in_part and {as_of for pages in in_part for as_of, _ in pages} == {None}, seen
    assert all(whole[0] == amounts[0] for whole, amounts in seen), seen
    assert await common_time(members)


@pytest.mark.parametrize("is_edited", [False, True], ids=["as it is", "edited"])
async def test_members_get_a_time_though_every_round_needs_several_transactions(
    harness, db, proxy, is_edited
):
    members = [
        await declare_together(harness, AMOUNTS, "amounts"),
        await declare_together(harness, AMOUNTS, "more_amounts", source="amounts"),
    ]
    await harness.start(max_transaction_rows=3)
    await caught_up(harness, members)

    async def change_every_order(call=None):
        if call is None or is_commit(call):
            await db.orders.update_many({}, {"$inc": {"amount": 1}})

    with proxy.rule(change_every_order):
        await change_every_order()
        if is_edited:
            in_several_steps = [{"$group": {"_id": "$_id", "amount": {"$max": "$amount"}}}]
            members[0] = await declare_together(harness, in_several_steps, "amounts")
        for _ in range(2):
            await asyncio.gather(
                *(harness.views.wait(copy.view["_id"], timeout=PATIENCE) for copy in members)
            )
            await assert_one_time(members)
    await caught_up(harness, members)
    assert await common_time(members)


async def test_a_new_member_has_no_time_and_holds_up_nobody_until_it_is_built(harness, db, proxy):
    await db.archive.insert_one({"amount": 1000})
    members = [
        await declare_together(harness, PARTS, "parts"),
        await declare_together(harness, WHOLE, "whole"),
    ]
    await harness.start()
    await caught_up(harness, members)
    with proxy.holding(lambda call: call.name == "aggregate" and reads_archive(call.command)) as held:
        new = await declare_together(harness, [{"$unionWith": "archive"}, *WHOLE], "new")
        await until(lambda: held)
        await add_one(db)
        await caught_up(harness, members)
        assert members[1].rows["null"]["amount"] == 37
        assert await times_of([new]) == {"new": None}
    await caught_up(harness, [new, *members])
    assert await common_time([new, *members])
    await add_one(db)
    await caught_up(harness, [new, *members])
    assert await common_time([new, *members])
    assert new.rows["null"]["amount"] == 1038


def reads_archive(command):
    return command["aggregate"] == "archive" and "readConcern" in command


@pytest.mark.soak
async def test_members_are_on_one_daemon(harness, db):
    await harness.start()
    await harness.start()
    members = [await declare_together(harness, WHOLE, f"member{n}") for n in range(6)]
    await caught_up(harness, members)
    assert len({status.daemon for status in await harness.views.list()}) == 1


async def test_a_view_between_two_members_must_be_a_member(harness, db):
    await declare_together(harness, AMOUNTS, "first")
    between = await declare_together(harness, PARTS, "between", "first")
    last = await declare_together(harness, WHOLE, "last", "between")
    await db[VIEWS].update_one({"_id": "between"}, {"$unset": {"together": ""}})
    await harness.start()
    status = await settled_status(harness, "last")
    assert (status.state, status.error_code) == ("errored", "refused")
    assert "'between'" in status.error
    await harness.views.declare(between.view)
    await harness.until_state("last", "ok")
    await harness.check(last)


async def test_members_in_two_queues_are_refused(harness, db):
    for name in ("here", "there"):
        await declare_together(harness, WHOLE, name)
    await db[VIEWS].update_one({"_id": "there"}, {"$set": {"queue": "other"}})
    await harness.start()
    await harness.start(queues=["other"])
    for name in ("here", "there"):
        status = await settled_status(harness, name)
        assert (status.state, status.error_code) == ("errored", "refused")
        assert "'here'" in status.error and "'there'" in status.error


async def test_a_member_cannot_be_periodic_or_of_the_form_generations(harness, db):
    await db.create_collection("readings", timeseries={"timeField": "at"})
    with pytest.raises(ViewError, match=r"`together`.*`refresh_every`"):
        await declare_together(harness, WHOLE, "periodic", "readings", refresh_every="1m")
    with pytest.raises(ViewError, match=r"'together'.*'versioned'"):
        await declare_together(harness, WHOLE, "generations", form="generations")
