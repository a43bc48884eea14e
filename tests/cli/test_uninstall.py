"""`uninstall`, `--all`, and the sizes on disk."""

import pytest

from storage import DocumentStorage
from tests.support.harness import PATIENCE
from tests.support.oracle import aggregate

TOTALS = [{"$group": {"_id": "$customer", "most": {"$max": "$amount"}}}]
VIEWS = {
    "totals": {"indexes": [{"keys": {"most": 1}}]},
    "tenants": {"partition_by": "customer"},
    "aside": {"form": "generations"},
    "removed": {},
}


@pytest.fixture
async def installed(harness, db, orders):
    await harness.start()
    for name, fields in VIEWS.items():
        await harness.declare(TOTALS, name, **fields)
    await harness.views.refresh(VIEWS, timeout=PATIENCE)
    await db.orders.delete_one({"customer": "c"})
    for name in VIEWS:
        await harness.views.wait(name, timeout=PATIENCE)
    await harness.views.remove("removed")


async def test_it_lists_asks_and_leaves_plain_rows(cli, harness, db, installed):
    running = await cli("uninstall", "--yes")
    assert running.status == 1 and "is running" in running.err
    await harness.stop()
    before = await db.list_collection_names()
    unasked = await cli("uninstall")
    assert unasked.status == 2 and {"totals (2 documents)", "materializer.views"} <= set(unasked.lines)
    assert await db.list_collection_names() == before
    assert (await cli("uninstall", "--yes")).status == 0
    assert sorted(await db.list_collection_names()) == sorted(["orders", *VIEWS])
    expected = sorted(await aggregate(db, {"source": "orders", "pipeline": TOTALS}), key=str)
    for name in VIEWS:
        rows = await db[name].find().to_list()
        assert all(row.keys() <= {"_id", "most", "_kid", "customer"} for row in rows)
        assert (
            sorted(({"_id": row.get("_kid", row["_id"]), "most": row["most"]} for row in rows), key=str)
            == expected
        )
        assert len(await db[name].index_information()) == 1 + (name == "totals")
    assert "nothing that a daemon made" in (await cli("uninstall")).out


async def test_a_purge_spares_what_the_application_wrote(cli, harness, db, installed):
    await harness.stop()
    own, taken_over = DocumentStorage(db, "settings"), DocumentStorage(db, "removed")
    await own.set("theme", {"dark": True})
    await taken_over.set("mine", {"n": 1})
    await db.totals.insert_one({"_id": "by hand"})
    version = (await own.changes()).version
    assert (await cli("uninstall", "--purge", "--yes")).status == 0
    left = {"orders", "totals", "storage.logs", "storage.collections"}
    storages = {name + end for name in ("settings", "removed") for end in ("", ".tombstones")}
    assert set(await db.list_collection_names()) - {"storage.consumers"} == left | storages
    assert await db.totals.find().to_list() == [{"_id": "by hand"}]
    assert not (await own.changes(version)).reset and await taken_over.get("mine") == {"n": 1}
    assert await db["storage.logs"].distinct("collection") == ["removed", "settings"]


@pytest.mark.first_case
@pytest.mark.parametrize("options", [["--purge"], []], ids=str)
async def test_collections_that_the_application_made_stay(cli, harness, db, orders, options):
    await db.create_collection("checked", validator={"most": {"$exists": True}})
    await harness.start()
    for name, form in (("checked", "versioned"), ("reused", "generations"), ("emptied", "versioned")):
        await harness.declare(TOTALS, name, form=form)
        await harness.views.wait(name, timeout=PATIENCE)
    await harness.stop()
    theirs = {"_id": 1, "_key": "from another database"}
    for name in ("reused", "emptied"):
        await harness.views.remove(name)
        await db[name].drop()
        await db[name].create_index("_key")
    await db.reused.insert_one(theirs)
    result = await cli("uninstall", "--yes", *options)
    assert result.status == 0 and "reused (" not in result.out
    assert sorted(await db.list_collection_names()) == ["checked", "emptied", "orders", "reused"]
    assert "validator" in await db.checked.options()
    assert bool(await db.checked.find_one()) == (not options)
    assert await db.reused.find().to_list() == [theirs] and "_key_1" in await db.reused.index_information()


@pytest.mark.soak
async def test_a_partition_beside_an_application_s_own_is_left_to_it(cli, harness, db, orders):
    await DocumentStorage(db, "shared", partition="own").set("theme", {"dark": True})
    await harness.start()
    await harness.declare([], "shared", partition="view")
    await harness.views.wait("shared", timeout=PATIENCE)
    await harness.stop()
    assert (await cli("uninstall", "--yes")).status == 0
    await DocumentStorage(db, "shared", partition="view").set("theme", {"dark": False})
    assert await db.shared.count_documents({}) == 2


@pytest.mark.soak
async def test_a_storage_in_the_place_of_removed_generations_stays_whole(cli, harness, db, orders):
    await harness.start()
    await harness.declare(TOTALS, form="generations")
    await harness.views.wait("view", timeout=PATIENCE)
    await harness.stop()
    await harness.views.remove("view")
    await db.view.drop()
    await DocumentStorage(db, "view").set("theme", {"dark": True})
    assert (await cli("uninstall", "--purge", "--yes")).status == 0
    assert await DocumentStorage(db, "view").get("theme") == {"dark": True}


async def test_all_stands_for_every_view_that_is_not_paused(cli, harness, db, orders):
    for command in ("wait", "verify"):
        assert "has no views" in (await cli(command, "--all")).err
        assert (await cli(command)).status == (await cli(command, "--all", "view")).status == 2
    await harness.start()
    for name in "abc":
        await harness.declare(TOTALS, name, paused=name == "c")
    for command, field in (("wait", "name"), ("verify", "name")):
        result = await cli(command, "--all", "--json")
        assert (result.status, [each[field] for each in result.json]) == (0, ["a", "b"])
        assert "'c' is paused" in result.err
    await harness.declare([{"$sample": {"size": 1}}], "a")
    result = await cli("verify", "--all")
    assert result.status == 1 and "cannot be verified" in result.err and "b equals" in result.out


async def test_status_and_top_give_the_bytes_on_disk(cli, harness, db, orders):
    await harness.start()
    await harness.check(await harness.declare(TOTALS))
    await harness.stop()
    await db.client.admin.command("fsync")
    names = [
        name for name in await db.list_collection_names() if name.startswith(("view", "materializer.tables"))
    ]
    total = sum([(await db.command("collStats", name))["totalSize"] for name in names])
    assert len(names) > 2
    for command in ("status", "top"):
        assert [each["disk_bytes"] for each in (await cli(command, "--json")).json] == [total]
        assert f"{total / 1000:.1f} kB" in (await cli(command)).out
