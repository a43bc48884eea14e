"""A database as the commit 601483b left it opens whole, and is taken over without its readers noticing."""

from contextlib import aclosing

import pytest

from materializer import ViewError
from materializer.records import LEASES
from storage import DocumentStorage
from tests.compatibility import ledger
from tests.compatibility.dump import recorded
from tests.compatibility.readers import Undisturbed
from tests.support.harness import PATIENCE
from tests.support.oracle import Copy, aggregate, assert_same_rows, for_partition

HISTORY = ("frozen", "frozen_by_tenant", *(view["_id"] for view in ledger.HOURLY))
WITHOUT_THE_BAD = {**ledger.SKIPPING, "pipeline": [{"$match": {"_id": {"$ne": "bad"}}}, *ledger.BY_ACCOUNT]}
ORACLES = {
    **{(view["_id"], None): view for view in [*ledger.CURRENT, ledger.LOOKALIKES, WITHOUT_THE_BAD]},
    ("by_tenant", "a"): for_partition(ledger.BY_TENANT, "a"),
}


async def pull_all(harness, copies):
    """Gives the readers that got rows or tombstones."""
    for view in ledger.VIEWS:
        await harness.views.wait(view["_id"], timeout=PATIENCE)
    return {
        reader
        for reader, copy in copies.items()
        if any(page.changed or page.tombstones for page in await copy.pull())
    }


async def assert_right(db, copies):
    for reader, view in ORACLES.items():
        assert copies[reader].as_of is not None
        assert_same_rows(copies[reader].rows.values(), await aggregate(db, view))


async def test_it_opens_whole_and_a_new_daemon_takes_it_over(harness, db):
    copies = {}
    for saved in await recorded(db, "601483b"):
        # These readers stopped some writes before the daemon did, so a row may have changed and changed back.
        view = {"_id": saved["name"], "partition": saved["tenant"]}
        behind, copy = Copy(db, view, checked=False), Undisturbed(db, view, checked=False)
        behind.version, behind.rows = saved["version"], dict(saved["rows"])
        await behind.pull()
        assert not behind.resets
        copy.version, copy.rows, copy.as_of = behind.version, behind.rows, behind.as_of
        copies[saved["name"], saved["tenant"]] = copy
    history = {reader: dict(copy.rows) for reader, copy in copies.items() if reader[0] in HISTORY}
    assert sum(row["n"] for row in history["frozen", None].values()) > await db.events.count_documents({})
    assert all(history.values()) and not await db.readings.count_documents({})
    await assert_right(db, copies)
    for name in ("skipping", "by_tenant"):
        assert [failure.key for failure in await harness.views.failures(name)] == ["bad"]

    # As in an upgrade, the oplog has nothing since the old daemon stopped, not even this test's restoring.
    stopped = (await db.command("hello"))["lastWrite"]["opTime"]["ts"]
    await db[LEASES].update_many({}, {"$set": {"progress.time": stopped}})
    await harness.start()
    assert await pull_all(harness, copies) == {("lookalikes", None)}
    assert "materializer refresh" in (await harness.until_state("windowed", "errored")).error
    assert await db.windowed.count_documents({}) == 3
    await harness.views.refresh("windowed", lose_history=True, timeout=PATIENCE)
    statuses = {status.name: status for status in await harness.views.list()}
    assert {status.state for status in statuses.values()} == {"ok"}
    assert (statuses["skipping"].skipped, statuses["by_tenant"].stopped) == (1, (7,))

    for name, tenant in ledger.CONSUMERS:
        async with aclosing(DocumentStorage(db, name, partition=tenant).consume("billing")) as pages:
            page = await anext(pages)
        assert not page.reset and (page.changed or page.deleted)

    await db.names.update_one({"_id": "a"}, {"$set": {"n": 1}})
    await db.banks.insert_one({"_id": "loan"})
    await db.owners.insert_one({"_id": "cy", "account": "loan"})
    await ledger.trade(db, 2)
    assert await pull_all(harness, copies) >= {("top", None), ("skipping", None)}
    await db.entries.delete_one({"_id": "bad"})
    assert ("by_tenant", 7) in await pull_all(harness, copies)
    await assert_right(db, copies)
    mended = await aggregate(db, for_partition(ledger.BY_TENANT, 7))
    assert_same_rows(copies["by_tenant", 7].rows.values(), mended)
    assert {reader: copies[reader].rows for reader in history} == history


async def test_a_lease_of_a_later_format_is_refused(harness, db):
    await recorded(db, "601483b")
    await db[LEASES].update_one({"_id": "top"}, {"$set": {"format": 3}})
    with pytest.raises(ViewError, match="format 3"):
        await harness.views.status("top")
