"""Erasing frozen rows."""

import io

import pytest
import structlog.testing
from pymongo import MongoClient

from materializer import Erasure, ViewError, sync
from materializer.records import ERASED, ERASURES
from storage import DocumentStorage
from tests.history.usage import applied, column, daily, day, dying_after, stock, stored, with_history
from tests.support.harness import PATIENCE

ANN = "{'_id.user': 'ann'}"
TOTAL = {"_id": "total", "source": "daily", "pipeline": [{"$group": {"_id": None, "sum": {"$sum": "$qty"}}}]}


class Terminal(io.StringIO):
    def isatty(self):
        return True


async def test_erase_asks_and_then_readers_get_tombstones(harness, cli, monkeypatch):
    db = harness.db
    await with_history(harness, daily(), TOTAL)
    reader = DocumentStorage(db, "daily")
    version = (await reader.changes()).version
    for stdin, status in ((io.StringIO("y\n"), 2), (Terminal("\n"), 1), (Terminal("y\n"), 0)):
        assert await db.daily.count_documents({}) == 8
        monkeypatch.setattr("sys.stdin", stdin)
        result = await cli("erase", "daily", "--where", ANN)
        assert (result.status, "3 frozen rows" in result.out) == (status, True), result
    assert "1 row not yet frozen" in result.out
    page = await reader.changes(version)
    assert (len(page.deleted), list(page.changed), page.reset) == (3, [], False)
    await harness.views.wait("total", timeout=PATIENCE)
    assert (await db.total.find_one())["sum"] == 50
    assert not await db[ERASURES].find_one()


@pytest.mark.soak
@pytest.mark.parametrize("options", [{}, {"partition_by": "org"}, {"together": "bills"}], ids=str)
async def test_no_build_brings_an_erased_row_back(harness, options):
    db, view = harness.db, daily(**options)
    await with_history(harness, view, {"_id": "fellow", "source": "events", "pipeline": [], **options})
    where = {"org": "ann"} if "partition_by" in options else ANN
    with structlog.testing.capture_logs() as logs:
        assert await harness.views.erase("daily", where, timeout=PATIENCE) == Erasure(3, 1)
    assert "'ann'" not in repr(logs)
    left = await stored(db)
    await harness.views.refresh("daily", timeout=PATIENCE)
    await harness.views.remove("daily")
    await applied(harness, {**view, "_id": "renamed", "target": "daily"})
    assert (len(left), await stored(db)) == (5, left)
    assert (await harness.views.verify("renamed")).ok
    await harness.views.remove("renamed", purge=True)
    await applied(harness, view)
    assert await db.daily.count_documents({}) == 4


@pytest.mark.soak
async def test_a_target_that_erase_has_emptied_stays_empty(harness, uri):
    db = harness.db
    await with_history(harness, daily())
    await db.events.delete_many({"at": day(0)})
    await harness.views.wait("daily", timeout=PATIENCE)
    where = f'{{"_id.day": {{$lt: ISODate("{day(1).isoformat()}Z")}}}}'
    with MongoClient(uri) as client:
        assert sync.Views(client[db.name]).erase("daily", where, dry_run=True) == Erasure(6, 0)
    assert await harness.views.erase("daily", where, timeout=PATIENCE) == Erasure(6, 0)
    await harness.views.refresh("daily", timeout=PATIENCE)
    assert await column(db, "qty") == []


@pytest.mark.soak
async def test_erase_says_why_it_cannot_and_leaves_no_filter_behind(harness):
    db, views = harness.db, harness.views
    await with_history(harness, daily(), TOTAL, max_transaction_rows=2)
    for name, where, words in (
        ("daily", "{}", "names no rows"),
        ("daily", "[1]", "not one query"),
        ("daily", {"$where": "true"}, "JavaScript"),
        ("daily", {"qty": {"$nearly": 1}}, "filter fails"),
        ("total", ANN, "no `freeze`"),
    ):
        with pytest.raises(ViewError, match=words):
            await views.erase(name, where)
    with dying_after(1), pytest.raises(ViewError, match="Only 1 of 3"):
        await views.erase("daily", ANN, timeout=PATIENCE)
    await views.pause("daily")
    with pytest.raises(ViewError, match="paused"):
        await views.erase("daily", ANN)
    await harness.stop()
    await views.resume("daily")
    with pytest.raises(TimeoutError, match="withdrawn"):
        await views.erase("daily", ANN, timeout=0.1)
    assert not await db[ERASURES].find_one()
    await harness.start()
    assert await views.erase("daily", ANN, timeout=PATIENCE) == Erasure(2, 1)


@pytest.mark.first_case
@pytest.mark.parametrize(
    ("options", "stages"),
    [({"partition_by": "org"}, [{"$set": {"day": "$_id.day"}}, {"$unset": "_id"}]), ({}, [])],
    ids=["former _id", "own _id"],
)
@pytest.mark.soak
async def test_a_thaw_does_not_count_erased_rows_and_a_purge_forgets_them(harness, cli, options, stages):
    db, view = harness.db, daily(freeze={"field": "day"} if stages else None, **options)
    await stock(db)
    await harness.start()
    await applied(harness, {**view, "pipeline": [*view["pipeline"], *stages]})
    await harness.views.erase("daily", {"org": "ann"} if options else ANN, timeout=PATIENCE)
    await db.events.insert_one({"at": day(6), "user": "bob", "qty": 10, "org": "bob"})
    assert (
        "daily: a thaw would change 0 rows, add 1 and remove 0."
        in (await cli("refresh", "daily", "--thaw")).lines
    )
    assert await db.daily.count_documents({}) == 6
    await harness.views.remove("daily", purge=True)
    assert not await db[ERASED].find_one()
