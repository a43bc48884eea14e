"""`Views.declare` and `Views.wait`."""

import asyncio

import pytest
from pymongo import WriteConcern

from materializer import ViewError
from materializer.daemon.worker.worker import Worker
from materializer.engine import Engine
from materializer.engine.committer import Committer
from tests.daemon.gates import gate
from tests.daemon.samples import AMOUNTS, TOTALS, delivered, orders, stored
from tests.support.harness import PATIENCE, eventually

VIEW = {"_id": "view", "source": "orders", "pipeline": TOTALS}


async def test_declare_stores_only_what_is_valid_and_keeps_paused(views, db):
    await db.orders.insert_many(orders(1))
    await views.declare({**VIEW, "paused": True})
    for fields, code in [
        ({"sorce": "x"}, "invalid_definition"),
        ({"partition": object()}, "invalid_definition"),
        ({"pipeline": [{"$out": "x"}, {"$limit": 1}]}, "refused"),
        ({"pipeline": [{"$match": {"a": {"$nope": 1}}}]}, "invalid_pipeline"),
    ]:
        with pytest.raises(ViewError) as raised:
            await views.declare({**VIEW, **fields})
        assert raised.value.code == code
    assert await stored(db["materializer.views"]) == [{**VIEW, "paused": True}]
    await views.declare({**VIEW, "pipeline": AMOUNTS})
    assert await views.definition("view") == {**VIEW, "pipeline": AMOUNTS, "paused": True}


@pytest.mark.first_case
async def test_wait_covers_writes_and_edits_that_only_the_primary_acknowledged(harness, views, db):
    hasty = db.with_options(write_concern=WriteConcern(w=1, j=False))
    await harness.start()
    await hasty["materializer.views"].insert_one(VIEW)
    for total in range(1, 8):
        await hasty.orders.insert_one({"customer": "ann", "amount": 1})
        assert (await views.wait("view", timeout=30)).state == "ok"
        assert (await db.view.find_one())["total"] == total
    await hasty["materializer.views"].update_one({"_id": "view"}, {"$set": {"pipeline": AMOUNTS}})
    await views.wait("view", timeout=30)
    assert await db.view.count_documents({"amount": 1}) == 7


async def test_wait_after_a_time_needs_no_later_write(harness, views, client, db):
    await db.orders.insert_many(orders(1))
    await harness.start()
    await views.declare(VIEW)
    async with client.start_session() as session:
        await db.orders.insert_one({"customer": "c0", "amount": 5}, session=session)
        early = session.operation_time
        assert (await views.wait("view", after=early, timeout=30)).as_of >= early
        with gate(Committer, "commit") as held:
            await db.orders.insert_one({"customer": "c0", "amount": 5}, session=session)
            await held.reached()
            await views.wait("view", after=early, timeout=30)
            with pytest.raises(TimeoutError, match=r"'view' did not catch up in 0\.2 s"):
                await views.wait("view", after=session.operation_time, timeout=0.2)
            assert (await db.view.find_one())["total"] == 5


@pytest.mark.usefixtures("patient_waits")
async def test_wait_outlasts_having_no_daemon_and_a_build(harness, views, db):
    await db.orders.insert_many(orders(3))
    await views.declare(VIEW)
    with pytest.raises(TimeoutError, match=r"unserved\. Start a daemon"):
        await views.wait("view", timeout=0)
    seen = []
    waiting = asyncio.create_task(views.wait("view", timeout=30, on_status=seen.append))
    with gate(Committer, "commit") as held:
        await harness.start()
        await held.reached()
        with pytest.raises(TimeoutError, match="it is building"):
            await delivered(db)
            await views.wait("view", timeout=0.05)
        assert not waiting.done()
    assert (await waiting).rows == 3
    assert (seen[0].state, seen[-1].state) == ("unserved", "ok")


async def test_wait_raises_for_an_unknown_a_paused_and_an_errored_view(harness, views, db):
    await db.orders.insert_many(orders(3))
    await harness.start()
    await views.declare({**VIEW, "_id": "paused", "paused": True})
    await views.declare({**VIEW, "_id": "too_many_rows", "max_rows": 1})
    for code in ("unknown_view", "paused", "too_many_rows"):
        with pytest.raises(ViewError, match=repr(code)) as raised:
            await views.wait(code, timeout=30)
        assert raised.value.code == code


async def test_wait_does_not_raise_an_old_error_while_the_view_is_planned_anew(harness, db):
    await db.orders.insert_many(orders(3))
    await harness.start()
    copy = await harness.declare(TOTALS, max_rows=1)
    await harness.until_state("view", "errored")
    with gate(Worker, "live") as held:
        await db.orders.drop()
        await held.reached()
        await eventually(lambda: db["materializer.leases"].find_one({"holder": None}))
        await delivered(db)
        with pytest.raises(TimeoutError):
            await harness.views.wait("view", timeout=0.2)
    await harness.check(copy)


async def test_wait_covers_the_rebuild_after_a_reset(harness, db):
    await db.orders.insert_many(orders(3))
    await harness.start()
    copy = await harness.declare(TOTALS)
    await harness.check(copy)
    with gate(Committer, "commit") as held:
        await harness.views.reset("view")
        await held.reached()
        await delivered(db)
        request = await db["materializer.requests"].find_one()
        with pytest.raises(TimeoutError):
            await harness.views.wait("view", after=request["at"], timeout=0.2)
    await harness.check(copy)
    assert copy.resets == 2


async def test_wait_for_a_chain_needs_no_later_time_than_its_inputs_have(harness, client, db):
    await harness.declare([], "first")
    await harness.declare([], "second", "first")
    await harness.declare([], "third", "second")
    await harness.start()
    async with client.start_session() as session:
        await db.orders.insert_one({"_id": 1}, session=session)
        written = session.operation_time
    await harness.views.wait("third", timeout=PATIENCE)
    with gate(Engine, "step") as held:
        await db.orders.insert_one({"_id": 2})
        await held.reached()
        await harness.views.wait("third", after=written, timeout=PATIENCE)
        assert await db.third.distinct("_id") == [1]
    await harness.views.wait("third", timeout=PATIENCE)
    assert await db.third.distinct("_id") == [1, 2]
