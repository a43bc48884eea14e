"""The views that a write touches share their commands, but no view holds up an unrelated one."""

from collections import Counter

import pytest

from materializer.records import DAEMONS, STATUS, TICKS, VIEWS
from tests.faults.observe import until
from tests.fleet.observe import heard
from tests.graphs.reading import caught_up
from tests.support.failpoints import fail_command
from tests.support.harness import PATIENCE, eventually

TOTALS = [{"$group": {"_id": "$customer", "total": {"$sum": "$amount"}}}]
RATES = {"$lookup": {"from": "rates", "localField": "customer", "foreignField": "_id", "as": "rates"}}
PRICED = [RATES, {"$project": {"price": {"$divide": ["$amount", {"$first": "$rates.units"}]}}}]


@pytest.fixture(autouse=True)
async def shop(db):
    await db.orders.insert_many({"_id": n, "customer": n % 3, "amount": n} for n in range(9))
    await db.rates.insert_many({"_id": n, "units": n + 1} for n in range(3))


def sums(count, source="orders", target="sum"):
    keys = ({"$mod": ["$_id", 2 + n]} for n in range(count))
    pipelines = ([{"$group": {"_id": key, "total": {"$sum": "$amount"}}}] for key in keys)
    return [{"_id": f"{target}{n}", "source": source, "pipeline": each} for n, each in enumerate(pipelines)]


async def goes_on(harness, copies):
    """A write reaches these views, whose readers check their rows."""
    async with harness.db.client.start_session() as session:
        await harness.db.orders.update_one({"_id": 0}, {"$inc": {"amount": 1}}, session=session)
        await caught_up(harness, copies)
        assert all(copy.as_of >= session.operation_time for copy in copies)


async def declare_chain(harness):
    whole = [{"$group": {"_id": None, "total": {"$sum": "$total"}}}]
    return [await harness.declare(TOTALS, "totals"), await harness.declare(whole, "whole", "totals")]


def reads_rates(call):
    return call.name in ("aggregate", "find") and call.read_time and call.mentions("rates")


@pytest.mark.parametrize("is_building", [False, True], ids=["slow", "building"])
@pytest.mark.soak
async def test_a_view_whose_read_does_not_end_holds_up_no_other(harness, proxy, is_building):
    others = await declare_chain(harness)
    await harness.start()
    await caught_up(harness, others)
    if not is_building:
        await harness.check(await harness.declare(PRICED, "priced"))
    with proxy.holding(reads_rates) as held:
        priced = await harness.declare(PRICED, "priced")
        await goes_on(harness, others)
        await until(lambda: held)
        await goes_on(harness, others)
    await harness.check(priced)


@pytest.mark.parametrize("fault", ["not_unique", "pipeline_failed"])
@pytest.mark.first_case
async def test_a_view_that_fails_in_its_read_or_its_commit_holds_up_no_other(harness, db, fault):
    others = await declare_chain(harness)
    inverses = [{"$project": {"inverse": {"$divide": [1, {"$add": ["$amount", 1]}]}}}]
    failing = await harness.declare(inverses, "failing", indexes=[{"keys": {"inverse": 1}, "unique": True}])
    await harness.start()
    await caught_up(harness, [*others, failing])
    await db.orders.insert_one({"_id": 9, "customer": 0, "amount": -1 if fault == "pipeline_failed" else 8})
    await goes_on(harness, others)
    assert (await harness.until_state("failing", "errored")).error_code == fault
    await goes_on(harness, others)


def is_of_a_step(call):
    """All but the change stream, the driver's own commands, and ticks, heartbeats and statuses."""
    is_of_driver = call.name.lower() in ("hello", "ismaster", "ping", "endsessions")
    is_report = call.command[call.name] in (TICKS, DAEMONS, STATUS)
    return not (call.is_stream or is_of_driver or is_report)


async def commands_of_a_write(harness, proxy, daemon, views):
    """The fewest commands, by name, that one of two writes to the views' source takes.

    The proxy counts them, because a database's profiler misses those that go to `admin`, such as commits.
    """
    db, counts = harness.db, []
    source = db[views[0]["source"]]

    async def count(call):
        if is_of_a_step(call):
            counts[-1][call.name] += 1

    async def have_it():
        totals = {sum(row["total"] for row in await db[view["_id"]].find().to_list()) for view in views}
        return totals == {sum([order["amount"] async for order in source.find()])}

    for order in range(2):
        await heard(db, daemon)
        counts.append(Counter())
        with proxy.rule(count):
            await source.update_one({"_id": order}, {"$inc": {"amount": 1}})
            await eventually(have_it)
            await heard(db, daemon)
    return min(counts, key=Counter.total)


async def until_built(db, count):
    async def are_built():
        return await db[STATUS].count_documents({"state": "ok"}) == count

    await eventually(are_built, timeout=PATIENCE + count / 2)


async def test_a_write_to_twenty_sums_takes_at_most_twice_the_commands_of_a_write_to_one(harness, db, proxy):
    await db.refunds.insert_many({"_id": n, "amount": n} for n in range(9))
    lone, twenty = sums(1, "refunds", "refunded"), sums(20)
    await db[VIEWS].insert_many([*lone, *twenty])
    daemon = await harness.start()
    await until_built(db, 21)
    of_one = await commands_of_a_write(harness, proxy, daemon, lone)
    of_twenty = await commands_of_a_write(harness, proxy, daemon, twenty)
    if (await db.client.server_info())["versionArray"] < [8]:  # where no command writes to two collections
        assert of_twenty.pop("update") <= 20 * of_one.pop("update")
    assert 0 < of_twenty.total() <= 2 * of_one.total(), (of_one, of_twenty)


@pytest.mark.soak
async def test_views_that_are_together_share_their_reads_also_once_they_count_as_slow(harness, db, proxy):
    await db.refunds.insert_many({"_id": n, "amount": n} for n in range(9))
    lone, group = sums(1, "refunds", "refunded"), [{**view, "together": "screen"} for view in sums(6)]
    await db[VIEWS].insert_many([*lone, *group])
    daemon = await harness.start()
    await until_built(db, 7)
    of_one = await commands_of_a_write(harness, proxy, daemon, lone)
    async with fail_command(db.client, "commitTransaction", blockConnection=True, blockTimeMS=600):
        await commands_of_a_write(harness, proxy, daemon, group)
        of_group = await commands_of_a_write(harness, proxy, daemon, group)
    assert 0 < of_group.total() <= 2 * of_one.total(), (of_one, of_group)


@pytest.mark.soak
@pytest.mark.timeout(900)
async def test_a_thousand_idle_views_send_no_more_commands_than_one(harness, db, proxy):
    """Each is counted over the same number of heartbeats. Their ticks and the stream are left out."""
    await db.events.insert_many({"_part": n, "customer": 0, "amount": n} for n in range(1000))
    view = {"source": "events", "target": "totals", "pipeline": TOTALS}
    daemon, sent = await harness.start(), []

    async def count(call):
        is_of_the_survey = call.name in ("buildInfo", "getParameter")  # it comes by the clock
        if (is_of_a_step(call) and not is_of_the_survey) or call.command[call.name] == STATUS:
            sent[-1][f"{call.name} {call.command[call.name]}"] += 1

    for tenants in (range(1), range(1, 1000)):
        await db[VIEWS].insert_many({"_id": f"tenant{n}", "partition": n, **view} for n in tenants)
        await until_built(db, tenants.stop)
        await heard(db, daemon, times=5)
        sent.append(Counter())
        with proxy.rule(count):
            await heard(db, daemon, times=20)
    of_one, of_thousand = sent
    assert of_thousand.total() <= of_one.total(), sent
