"""What cuts tell, from a real stream."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from materializer.feed.feed import Feed
from materializer.feed.stream import BATCH, Filter
from materializer.feed.touched import Touched
from materializer.tasks import cancel
from materializer.troubles import Troubles
from storage.values import raw
from tests.support.failpoints import fail_command

ODD_IDS = [
    b"\x02\x03\0\0\0\xff\xfe\0",  # not UTF-8
    b"\x0e\x02\0\0\0s\0",  # a symbol
    b"\x0d\x02\0\0\0x\0",  # code
    b"\x0c\x02\0\0\0c\0" + bytes(12),  # a DBPointer
    b"\x7f",  # MaxKey
    b"\x09" + b"\xff" * 7 + b"\x7f",  # a date past any calendar
    raw.nested({b"\xff": b"\x0a", b"": raw.tagged(1)}),
    raw.tagged("x" * 5000),
]


@asynccontextmanager
async def cuts_of_orders(db):
    """Once the block has ended, the list holds the cuts of all that was written in it."""
    cuts = []

    async def deliver(cut):
        cuts.append(cut)

    wanted = Filter("test", (), sources=frozenset(["orders"]))
    feed = Feed(db, wanted, deliver, Troubles(), sharded=False, max_ids=1, period=60)
    await feed.start()
    tasks = [asyncio.create_task(duty()) for duty in (feed.follow, feed.keep_ticking)]
    try:
        yield cuts
        await feed.fresh_cut()
    finally:
        await cancel(tasks)
    assert feed.reconnects == 0


async def test_ids_arrive_as_the_bytes_that_were_written(db):
    async with cuts_of_orders(db) as cuts:
        for tagged in ODD_IDS:
            await db.command("insert", "orders", documents=[raw.sendable(raw.document({b"_id": tagged}))])
    found = [cut.written["orders"].ids() for cut in cuts if cut.written]
    assert set().union(*found) == set(map(raw.wrap, ODD_IDS))


@pytest.mark.parametrize("failing_reply", [1, 2])
async def test_a_backlog_loses_nothing_when_a_reply_that_was_asked_for_early_fails(db, client, failing_reply):
    count, cuts = 4 * BATCH, []

    async def deliver(cut):
        cuts.append(cut)

    await db.orders.insert_many({"_id": number} for number in range(count))
    wanted = Filter("test", (), sources=frozenset(["orders"]))
    feed = Feed(db, wanted, deliver, Troubles(), sharded=False, max_ids=1, period=60)
    await feed.start()
    await db.orders.update_many({}, {"$set": {"amount": 1}})
    tasks = []
    try:
        async with fail_command(client, "getMore", skip=failing_reply - 1, errorCode=43) as failing:
            tasks = [asyncio.create_task(duty()) for duty in (feed.follow, feed.keep_ticking)]
            await failing.entered()
        await feed.fresh_cut()
    finally:
        await cancel(tasks)
    assert feed.reconnects > 0 and not any(cut.gap for cut in cuts)
    found = set().union(*(cut.written["orders"].ids() for cut in cuts if cut.written))
    assert found == {raw.wrap(raw.tagged(number)) for number in range(count)}


async def test_changes_to_indexes_are_told(db, orders):
    for change in (
        lambda name: db[name].create_index("amount"),
        lambda name: db.command("collMod", name, index={"name": "amount_1", "hidden": True}),
        lambda name: db[name].drop_index("amount_1"),
    ):
        async with cuts_of_orders(db) as cuts:
            await change("orders")
        assert set().union(*(cut.reindexed for cut in cuts)) == {"orders"}


FIELDS = st.none() | st.frozensets(st.sampled_from("abc"))
CHANGES = st.lists(st.tuples(st.sampled_from([b"%d" % n for n in range(12)]), FIELDS))


@given(CHANGES, CHANGES, FIELDS)
def test_a_reader_gets_every_id_that_concerns_it_or_is_told_to_rebuild(first, second, read):
    touched, later = Touched(6), Touched(6)
    for into, changes in ((touched, first), (later, second)):
        for change in changes:
            into.add(*change)
    touched.absorb(later)
    changes = first + second
    concerned = {key for key, fields in changes if fields is None or read is None or fields & read}
    assert len(touched) <= 6
    if touched.rerun(read):
        assert concerned and len(dict(changes)) > 6
    else:
        assert touched.ids(read) == concerned
