"""Work that takes several transactions goes on where its daemon was cut off, for each kind of node."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager
from unittest.mock import patch

import pytest
from pymongo.errors import AutoReconnect

from materializer.records import LEASES
from storage.server.transaction import transact
from tests.daemon.samples import delivered
from tests.engine import kinds
from tests.support.harness import eventually, metric

SETTINGS = {"max_transaction_rows": 4, "build_range": 12, "concurrency": 4 * len(kinds.VIEWS)}


@asynccontextmanager
async def cut_off_after(harness, transactions):
    """A daemon that commits so many transactions for each view. Gives the views that needed more."""
    begun, held, closing = Counter(), set(), asyncio.Event()

    async def transact_or_hang(db, session, writes, backoff):
        names = [each["q"]["_id"] for write in writes if write.collection == LEASES for each in write.items]
        begun.update(names)
        if any(begun[name] > transactions for name in names):
            held.update(names)
            await closing.wait()
            raise AutoReconnect("The daemon is gone.")
        await transact(db, session, writes, backoff)

    async def at_a_standstill():
        heartbeat = await delivered(harness.db)
        claimed = await harness.db[LEASES].count_documents({"holder": heartbeat["_id"]})
        return heartbeat["claims"] >= claimed == len(kinds.VIEWS) and held >= {
            entry["view"] for entry in heartbeat["behind"]
        }

    with patch("materializer.engine.transactions.transact", transact_or_hang):
        await harness.start(**SETTINGS)
        try:
            await eventually(at_a_standstill)
            yield held
        finally:
            closing.set()
            await harness.stop()


async def builds(db):
    """What tells one build of each view from another."""
    return {
        lease["_id"]: (lease["checkpoint"]["rebuilt"], lease["checkpoint"]["tables"])
        async for lease in db[LEASES].find()
    }


@pytest.mark.parametrize("lives", [[1, 4], pytest.param([1] * 40, marks=pytest.mark.soak)], ids=len)
@pytest.mark.timeout(900)
@pytest.mark.soak
async def test_a_build_and_a_large_change_resume_after_any_transaction(harness, db, lives):
    await kinds.stock(db, 24)
    copies, begun = await kinds.declare(harness), None
    for work in ("build", "change"):
        if work == "change":
            await kinds.change_everything(db)
        for life, transactions in enumerate(lives):
            async with cut_off_after(harness, transactions) as unfinished:
                assert life or unfinished == copies.keys()
                begun = begun or await builds(db)
                await asyncio.gather(*(copy.pull() for copy in copies.values()))
            if life < 10:
                await db.orders.update_many({"_id": {"$in": [life, 23]}}, {"$inc": {"amount": 100}})
        daemon = await harness.start(**SETTINGS)
        await kinds.check(harness, copies)
        assert await builds(db) == begun
        assert metric(daemon, "fallbacks_total") == metric(daemon, "failures_total") == 0
        await harness.stop()
