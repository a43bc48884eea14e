"""Refreshing, pausing, resetting and removing views, with daemons at work."""

import asyncio

import pytest

from materializer import ViewError
from materializer.daemon.reporter import Reporter
from materializer.records import LEASES, REQUESTS, STATUS, TABLES
from tests.fleet.observe import heard
from tests.fleet.shop import TOTALS
from tests.support.harness import PATIENCE, eventually, metric

pytestmark = pytest.mark.usefixtures("orders")
FAILING = [{"$project": {"share": {"$divide": [1, "$amount"]}}}]


@pytest.mark.soak
async def test_refresh_ends_as_until_says(harness, gates):
    views = harness.views
    await harness.start()
    for name in ("quick", "slow"):
        await harness.check(await harness.declare(TOTALS, name))
    await harness.declare(FAILING, "failing")
    gates.runs.clear()
    outcomes = await views.refresh(["slow", "quick"], timeout=PATIENCE)
    assert [(one.name, one.ok) for one in outcomes] == [("slow", True), ("quick", True)]
    assert gates.runs["slow"] == gates.runs["quick"] == 1

    gates.close("slow")
    with pytest.raises(ViewError, match="'failing' is errored"):
        await views.refresh(["slow", "failing"], timeout=PATIENCE)
    for name, ok in (("quick", True), ("failing", False)):
        outcomes = await views.refresh(["slow", name], until="first", timeout=PATIENCE)
        assert [(one.name, one.ok) for one in outcomes] == [(name, ok)]

    names = ["slow", "failing", "unknown", "quick"]
    settled = asyncio.create_task(views.refresh(names, until="settled", timeout=PATIENCE))
    await views.refresh("quick", timeout=PATIENCE)
    assert not settled.done()
    gates.open()
    codes = [None, "pipeline_failed", "unknown_view", None]
    assert [(one.name, one.error and one.error.code) for one in await settled] == list(
        zip(names, codes, strict=True)
    )


async def test_a_paused_view_keeps_its_rows_and_resumes_without_a_rebuild(harness, db, orders):
    copy = await harness.declare(TOTALS)
    daemon = await harness.start()
    await harness.check(copy)
    stored = await db.view.find().to_list()
    await harness.views.pause("view")
    await orders.delete_one({"_id": 4})
    await heard(db, daemon, times=2)
    with pytest.raises(ViewError, match="paused"):
        await harness.views.wait("view")
    await eventually(lambda: db[STATUS].find_one({"state": "paused"}))
    assert await db.view.find().to_list() == stored
    rebuilt = (await db[LEASES].find_one())["checkpoint"]["rebuilt"]
    await harness.views.resume("view")
    await harness.check(copy)
    assert (await db[LEASES].find_one())["checkpoint"]["rebuilt"] == rebuilt


@pytest.mark.parametrize("running", [True, False], ids=["served", "unserved"])
@pytest.mark.first_case
async def test_reset_rebuilds_and_makes_readers_start_over(harness, orders, running):
    copy = await harness.declare(TOTALS)
    daemon = await harness.start()
    await harness.check(copy)
    if not running:
        await daemon.close()
    await harness.views.reset()
    await orders.delete_one({"_id": 4})
    daemon = daemon if running else await harness.start()
    await harness.check(copy)
    assert copy.resets == 2
    assert metric(daemon, "runs_total", strategy="rerun") > running


async def hidden(db):
    names = [LEASES, REQUESTS, STATUS, *(n for n in await db.list_collection_names() if n.startswith(TABLES))]
    return {name for name in names if await db[name].find_one()}


async def nothing_hidden(db):
    return not await hidden(db)


@pytest.mark.parametrize("running", [True, False], ids=["served", "unserved"])
async def test_a_removed_view_leaves_its_rows_and_nothing_else(harness, db, running):
    copy = await harness.declare(TOTALS, queue="special")
    daemon = await harness.start(queues=["special"])
    await harness.views.refresh("view", timeout=PATIENCE)
    await harness.check(copy)
    assert len(await hidden(db)) == 4
    if not running:
        await daemon.close()
    await harness.views.remove("view")
    if not running:
        await harness.start()
    await eventually(lambda: nothing_hidden(db))
    assert await db.view.count_documents({}) == 3
    await copy.storage.set("mine", {"again": True})


async def test_a_status_that_lands_after_the_clean_up_is_withdrawn(harness, db, monkeypatch):
    write, held, cleaned = Reporter._write, asyncio.Event(), asyncio.Event()

    async def late(reporter, statuses):
        if statuses:
            held.set()
            await cleaned.wait()
        await write(reporter, statuses)

    daemon = await harness.start()
    await harness.check(await harness.declare(TOTALS))
    monkeypatch.setattr(Reporter, "_write", late)
    await db.orders.insert_one(
        {"customer": "new", "amount": 1}
    )  # a status is written for a new count of rows
    await held.wait()
    await harness.views.remove("view")
    await eventually(lambda: nothing_hidden(db))
    cleaned.set()
    await heard(db, daemon)
    assert not await hidden(db)
