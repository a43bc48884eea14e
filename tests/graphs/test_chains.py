"""A view's `as_of` is a time of the ordinary collections, however many views lie between."""

from datetime import UTC, datetime

import pytest
from pymongo import InsertOne

from materializer.records import VIEWS
from tests.graphs.reading import caught_up, following
from tests.graphs.writing import constantly, in_one_transaction, redefine
from tests.support.harness import eventually


def totals(by, field="used"):
    return [{"$group": {"_id": by, field: {"$sum": f"${field}"}}}]


HOURLY = totals({"customer": "$customer", "hour": "$hour"})
MONTHLY = totals("$_id.customer")
CREDITS = {"$lookup": {"from": "credits", "localField": "_id", "foreignField": "customer", "as": "credits"}}
INVOICES = [CREDITS, {"$project": {"used": 1, "due": {"$subtract": ["$used", {"$sum": "$credits.amount"}]}}}]


async def declare_billing(harness, **of_hourly):
    """Events, hourly totals, monthly totals, and invoices that join credits."""
    return [
        await harness.declare(HOURLY, "hourly", "events", **of_hourly),
        await harness.declare(MONTHLY, "monthly", "hourly"),
        await harness.declare(INVOICES, "invoices", "monthly"),
    ]


async def use_and_credit(db, amount=10):
    event = {"customer": "ada", "hour": 1, "used": amount, "at": datetime.now(UTC)}
    credit = {"customer": "ada", "amount": amount}
    return await in_one_transaction(db, [("events", InsertOne(event)), ("credits", InsertOne(credit))])


async def test_usage_and_its_credit_in_one_transaction_never_show_apart(harness, db):
    await use_and_credit(db)
    *_, invoices = await declare_billing(harness)
    await harness.start()
    async with following(harness, invoices) as told:
        for _ in range(3):
            await use_and_credit(db)
            await harness.views.wait("invoices", timeout=30)
    assert {row["due"] for _, rows in told for row in rows} == {0}
    assert told[-1][1] == [{"_id": "ada", "used": 40, "due": 0}]


async def test_an_edit_of_a_chain_goes_from_the_old_total_straight_to_the_new(harness, db):
    await db.events.insert_many({"customer": "ada", "hour": hour, "used": 3600} for hour in range(2))
    hourly, monthly, invoices = await declare_billing(harness)
    await harness.start()
    in_hours = [{"$set": {"hours": {"$divide": ["$used", 3600]}}}, {"$unset": "used"}]
    edits = [
        {**hourly.view, "pipeline": [*HOURLY, *in_hours]},
        {**monthly.view, "pipeline": totals("$_id.customer", "hours")},
        {**invoices.view, "pipeline": [{"$project": {"due": "$hours"}}]},
    ]
    invoices.checked = False  # it knows only the old definition
    async with following(harness, invoices) as told:
        await redefine(db, edits[::-1])
    dues = [[row.get("due") for row in rows] for _, rows in told]
    assert dues == [[7200]] * dues.count([7200]) + [[2]] * dues.count([2])
    assert (dues[0], dues[-1]) == ([7200], [2])


@pytest.mark.parametrize("fields", [{}, {"debounce": "1h", "max_delay": "50ms"}], ids=["plain", "debounced"])
@pytest.mark.first_case
async def test_under_constant_writes_every_view_of_a_chain_keeps_getting_a_later_time(harness, db, fields):
    await use_and_credit(db)
    copies = await declare_billing(harness, **fields)
    await harness.start()
    await caught_up(harness, copies)
    times = {copy: {copy.as_of} for copy in copies}

    async def have_all_moved_on():
        for copy in copies:
            await copy.pull()
            assert copy.as_of >= max(times[copy])
            times[copy].add(copy.as_of)
        return all(len(each) > 3 for each in times.values())

    async with constantly(lambda: use_and_credit(db)):
        await eventually(have_all_moved_on)


async def until_due(invoices, due):
    """`wait` would raise for a paused input, and wait for the next run of a periodic one."""

    async def is_due():
        await invoices.pull()
        return invoices.as_of and invoices.rows["ada"]["due"] == due

    await eventually(is_due)


async def test_a_paused_input_counts_as_the_collection_that_it_is(harness, db):
    await use_and_credit(db)
    *_, invoices = copies = await declare_billing(harness)
    await harness.start()
    await caught_up(harness, copies)
    await harness.views.pause("hourly")
    await harness.until_state("hourly", "paused")
    credited = await use_and_credit(db)
    await until_due(invoices, -10)
    assert invoices.as_of >= credited
    await harness.views.resume("hourly")
    await harness.check(invoices)
    assert invoices.rows["ada"] == {"_id": "ada", "used": 20, "due": 0}


@pytest.mark.soak
async def test_a_periodic_input_counts_as_the_collection_that_it_is(harness, db):
    await db.create_collection("events", timeseries={"timeField": "at"})
    event = {"customer": "ada", "hour": 1, "used": 10, "at": datetime.now(UTC)}
    await db.events.insert_one({**event})
    *_, invoices = await declare_billing(harness, refresh_every="1h")
    harness.oracle.periodic.add("hourly")
    await harness.start()
    await until_due(invoices, 10)
    await db.events.insert_one({**event})
    await db.credits.insert_one({"customer": "ada", "amount": 3})
    await until_due(invoices, 7)
    await harness.views.refresh("hourly", timeout=30)
    await until_due(invoices, 17)


async def test_a_chain_across_two_queues_is_refused_until_it_is_in_one(harness, db):
    await use_and_credit(db)
    hourly = await harness.declare(HOURLY, "hourly", "events")
    monthly = await harness.declare(MONTHLY, "monthly", "hourly")
    await db[VIEWS].update_one({"_id": "monthly"}, {"$set": {"queue": "other"}})
    await harness.start()
    await harness.start(queues=["other"])
    await harness.check(hourly)

    async def has_settled():
        status = await harness.views.status("monthly")
        return status.state in ("ok", "errored") and status

    status = await eventually(has_settled)
    assert (status.state, status.error_code) == ("errored", "refused")
    assert "'hourly'" in status.error and "'other'" in status.error
    await harness.views.declare(monthly.view)
    await harness.check(monthly)
