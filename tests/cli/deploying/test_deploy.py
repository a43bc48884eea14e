"""Deploying a folder of views: sets, pruning, diffs, and the guards against losing rows."""

import asyncio

import pytest
from bson import Int64

from tests.daemon.samples import until
from tests.support.oracle import Copy


def view(name, source="orders", pipeline=(), **fields):
    return {"_id": name, "source": source, "pipeline": list(pipeline), **fields}


async def declared(db):
    return await db["materializer.views"].distinct("_id")


async def test_prune_removes_what_the_set_no_longer_has_and_nothing_else(cli, harness, db, folder, orders):
    names = ["kept", "gone", "paused", "shared", "edited", "redeclared"]
    await cli("apply", folder(*map(view, names), view("tenant", partition=7.0)), "--set", "shop")
    await cli("apply", folder(view("shared"), view("theirs")), "--set", "billing")
    await harness.views.declare(view("by_hand"))
    await harness.views.pause("paused")
    await harness.views.declare(view("edited", debounce=1))
    await harness.views.remove("redeclared")
    await harness.views.declare(view("redeclared"))
    before = await declared(db)

    await cli("apply", folder(view("kept")), "--set", "shop")
    rehearsal = await cli("apply", folder(view("kept")), "--set", "shop", "--prune", "--dry-run")
    assert {"gone remove - 0 0 0", "--- gone (declared)", '-_id: "gone"'} <= set(rehearsal.lines)
    assert await declared(db) == before

    result = await cli("apply", folder(view("kept")), "--set", "shop", "--prune")
    assert set(before) - set(await declared(db)) == {"gone", "paused", "tenant"}
    assert "shared: It stays, because the set 'billing' declares it too." in result.lines
    assert "edited: It stays, because it was changed" in result.out
    assert await db["materializer.views"].find_one({"_id": "kept"}) == view("kept")

    await cli("apply", folder(view("theirs")), "--set", "billing", "--prune")
    assert "shared" not in await declared(db)


async def test_nothing_is_pruned_if_the_folder_is_empty_or_a_file_is_wrong(cli, db, folder):
    path = folder(view("a"), view("b"))
    await cli("apply", path, "--set", "shop")
    (path / "b.json").write_text("{")
    assert "b.json, line 1" in (await cli("apply", path, "--set", "shop", "--prune")).err
    (path / "b.json").unlink()
    (path / "shared").symlink_to(path / "not checked out")
    assert "shared cannot be read" in (await cli("apply", path, "--set", "shop", "--prune")).err
    (path / "shared").unlink()
    assert "holds no view file" in (await cli("apply", folder(), "--set", "shop", "--prune")).err
    assert await declared(db) == ["a", "b"]


async def test_a_view_that_is_edited_while_the_rows_are_counted_is_not_pruned(
    cli, harness, proxy, db, folder
):
    await cli("apply", folder(view("old")), "--set", "shop")
    with proxy.holding(lambda call: call.command.get("aggregate") == "new") as counts:
        options = "--set", "shop", "--prune", "--max-remove", "0", "--uri", proxy.uri
        applying = asyncio.create_task(cli("apply", folder(view("new")), *options))
        await until(lambda: counts)
        await harness.views.declare(view("old", debounce=1))
    assert "'old' was changed" in (await applying).err
    assert await declared(db) == ["old"]


async def test_a_dry_run_shows_a_diff_of_each_definition(cli, harness, folder, orders):
    old = [view("a", pipeline=[{"$limit": 1}]), view("b", pipeline=[{"$limit": Int64(1)}]), view("c")]
    for each in old:
        await harness.views.declare({**each, "paused": True})
    path = folder(view("a", pipeline=[{"$limit": 2}]), *old[1:], view("d"))
    reports = (await cli("apply", path, path / "a.json", "--dry-run", "--json")).json
    changed = [[" ".join(line.split()) for line in each["diff"][3:] if line[0] != " "] for each in reports]
    assert changed == [
        ['- "$limit": 1', '+ "$limit": 2'],
        ['- "$numberLong": "1"', '+ "$numberInt": "1"'],
        [],
        ['+_id: "d"', '+source: "orders"', "+pipeline: []"],
    ]


async def test_max_remove_refuses_an_edit_that_loses_more_and_names_a_misspelt_source(
    cli, harness, db, folder
):
    await db.invoices.insert_many({"_id": number} for number in range(2000))
    await harness.start()
    await cli("apply", folder(view("v", "invoices")), "--wait")
    await harness.stop()
    misspelt = (
        "The collection 'invoicez' does not exist, so it is read as empty. The nearest one is 'invoices'."
    )
    for options in ([], ["--dry-run"]):
        result = await cli("apply", folder(view("a"), view("v", "invoicez")), "--max-remove", "10%", *options)
        assert result.status == 1
        assert f"remove 2,000 of the 2,000 rows of 'v', and --max-remove is 10%. {misspelt}" in result.err
    assert await db["materializer.views"].find().to_list() == [view("v", "invoices")]

    fewer = folder(view("v", "invoices", [{"$match": {"_id": {"$gte": 200}}}]))
    for limit, status in [("199", 1), ("9.99%", 1), ("200", 0), ("10%", 0)]:
        assert (await cli("apply", fewer, "--max-remove", limit, "--dry-run")).status == status
    assert f"v: {misspelt}" in (await cli("apply", folder(view("v", "invoicez")), "--force")).lines
    assert f"Note: {misspelt}" in (await cli("explain", "v")).lines


async def test_a_missing_joined_collection_is_named_but_a_target_to_come_is_not(cli, folder, orders):
    path = folder(view("a"), view("b", "a", [{"$unionWith": "Orders"}]))
    [_, report] = (await cli("apply", path, "--json")).json
    assert [("'Orders' does not exist" in note, "is 'orders'" in note) for note in report["notes"]] == [
        (True, True)
    ]


async def test_a_pipeline_that_fails_on_the_data_is_not_taken_for_harmless(cli, db, folder, orders):
    failing = view("v", pipeline=[{"$set": {"n": {"$toInt": "$customer"}}}])
    result = await cli("apply", folder(failing), "--max-remove", "0")
    assert "v.json:1: The rows cannot be counted, as the pipeline fails" in result.err
    assert await declared(db) == []


async def test_a_guarded_apply_can_make_a_stopped_view_skip_but_not_edit_it_too(cli, harness, db, folder):
    await db.orders.insert_many({"n": n} for n in "12")
    numbers, guard = [{"$set": {"n": {"$toInt": "$n"}}}], ["--max-remove", "0", "--wait"]
    await harness.start()
    assert (await cli("apply", folder(view("v", pipeline=numbers)), *guard)).status == 0
    await db.orders.insert_one({"n": "bad"})
    await harness.until_state("v", "errored")
    narrowed = view("v", pipeline=[*numbers, {"$match": {"n": 1}}], on_error="skip")
    assert "first apply `on_error: skip` alone" in (await cli("apply", folder(narrowed), *guard)).err
    path = folder(*(view(name, pipeline=numbers, on_error="skip") for name in ("v", "new")))
    result = await cli("apply", path, "--dry-run")
    assert result.status == 0 and result.out.count("until a daemon has found what to skip") == 2
    assert [line.split()[-3:] for line in result.lines[1:3]] == 2 * [["-", "-", "-"]]
    assert (await cli("apply", path, *guard)).status == 0
    assert "This would remove 1 of the 2 rows" in (await cli("apply", folder(narrowed), *guard)).err


async def test_what_a_view_already_goes_on_without_is_left_out_of_the_counts(cli, harness, db, folder):
    await db.orders.insert_many({"org": org, "n": n} for org, n in [(1, "1"), (2, "2"), (2, "bad")])

    def views(*more):
        pipeline = [{"$set": {"n": {"$toInt": "$n"}}}, *more]
        return folder(
            view("a", pipeline=pipeline, on_error="skip"), view("b", pipeline=pipeline, partition_by="org")
        )

    await harness.start()
    await cli("apply", views(), "--wait")
    for more, removed in [([], [0, 0]), ([{"$match": {"n": 0}}], [2, 1])]:
        reports = (await cli("apply", views(*more), "--dry-run", "--json")).json
        assert [each["rows"] for each in reports] == [{"add": 0, "change": 0, "remove": n} for n in removed]
        assert all("The counts leave out" in each["notes"][0] for each in reports)


async def test_rows_that_others_read_pass_to_a_renamed_view_and_are_purged_only_by_force(
    cli, harness, db, folder, orders
):
    await db.create_collection("plain", viewOn="a", pipeline=[])
    await harness.start()
    readers = view("b", "a"), view("c", "plain")
    await cli("apply", folder(view("old", target="a"), *readers), "--set", "shop", "--wait")
    await db.orders.delete_one({"_id": 0})
    renamed = await cli("apply", folder(view("a"), *readers), "--set", "shop", "--prune", "--wait")
    assert (renamed.status, "old remove -" in renamed.lines, "no longer" in renamed.out) == (0, True, False)
    await harness.check(Copy(db, view("a")))

    refused = await cli("remove", "a", "--purge")
    assert refused.status == 1
    assert "read by 'b', 'c', which would lose them too" in refused.err
    assert await db.a.count_documents({}) == 3
    rehearsal = await cli("apply", folder(view("b", "a"), view("c")), "--set", "shop", "--prune", "--dry-run")
    assert "a: Its rows stay in the target and no longer change, though read by 'b'." in rehearsal.lines
    assert "which were read by 'b', 'c'" in (await cli("remove", "a", "--purge", "--force")).out
    assert await db.a.count_documents({}) == 0


async def test_removing_a_view_names_the_readers_of_its_partition(cli, harness):
    for number in (1, 2):
        await harness.views.declare(view(f"a{number}", target="a", partition=number))
        await harness.views.declare(view(f"b{number}", "a", target="b", partition=float(number)))
    assert (await cli("remove", "a1")).out.endswith("no longer change, though read by 'b1'.\n")


async def test_explain_takes_a_file_with_no_suffix_unless_a_view_has_its_name(
    cli, harness, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job").write_text("db.orders.aggregate([{$count: 'n'}])")
    assert (await cli("explain", "job")).lines[0] == "job: delta"
    await harness.views.declare(view("job"))
    assert (await cli("explain", "job")).lines[0] == "job: rows"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--prune"], "pass --set NAME"),
        (["--prune", "--set", ""], "is empty"),
        *((["--max-remove", limit], "such as 10%") for limit in ("0.1", "-1", "101%", "ten", "1,000")),
    ],
)
def test_wrong_options_are_refused_before_connecting(command, folder, options, message):
    result = command("apply", folder(view("a")), *options)
    assert result.status == 2
    assert message in result.err
