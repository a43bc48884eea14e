"""Views that keep one time: `apply` writes them at one time, and refuses those that cannot."""

import pytest

from materializer.deploy import writing
from materializer.records import SETS, STATUS, VIEWS
from tests.cli.deploying.test_deploy import declared, view
from tests.support.failpoints import fail_command

AGE = [{"$set": {"age": {"$subtract": ["$$NOW", "$at"]}}}]
CONFLICTS = {
    "together as 'g', but one is in": [
        view("a", together="g", queue="x"),
        view("b", together="g", queue="y"),
    ],
    "keep one time only on one daemon": [view("a", queue="x"), view("b", "a", queue="y")],
    "Set `together: g` in 'b' too": [view("a", together="g"), view("b", "a"), view("c", "b", together="g")],
}
POSSIBLE = [
    view("named", together="g", queue="default"),
    view("unnamed", "named", together="g"),
    view("paused", queue="x", paused=True),
    view("periodic", pipeline=AGE, queue="x"),
    view("reader", "paused", [{"$unionWith": "periodic"}], queue="y"),
]


async def test_definitions_removals_and_the_set_change_at_one_time(cli, client, db, folder, orders):
    await cli("apply", folder(view("a"), view("b", "a"), view("gone")), "--set", "shop")
    edited = folder(view("a", debounce=1), view("b", "a", debounce=1), view("new"))
    async with await db.watch([{"$match": {"ns.coll": {"$in": [VIEWS, SETS]}}}]) as stream:
        conflict = {"errorCode": 112, "namespace": f"{db.name}.{SETS}"}
        async with fail_command(client, "update", times=1, **conflict) as failing:
            assert (await cli("apply", edited, "--set", "shop", "--prune")).status == 0
            await failing.entered()
        events = [await stream.next() for _ in range(8)]
    assert len({event["clusterTime"] for event in events}) == 1
    assert await declared(db) == await db[SETS].distinct("_id.view") == ["a", "b", "new"]


async def test_a_failed_or_too_large_apply_changes_nothing(cli, client, db, folder, orders, monkeypatch):
    files = folder(view("a"), view("b", "a"))
    async with fail_command(client, "update", errorCode=8, namespace=f"{db.name}.{SETS}"):
        assert (await cli("apply", files, "--set", "shop")).status == 1
    monkeypatch.setattr(writing, "_MOST_BYTES", 60)
    assert "Apply them in parts" in (await cli("apply", files)).err
    assert await declared(db) == []


@pytest.mark.parametrize("message", CONFLICTS)
async def test_views_that_cannot_keep_one_time_are_refused(cli, command, db, folder, message):
    files = folder(*CONFLICTS[message])
    for result in (
        command("check", files),
        await cli("apply", files),
        await cli("apply", files, "--dry-run"),
    ):
        assert result.status == 1
        assert message in result.err and ".json:1" in result.err
    assert await declared(db) == []


async def test_what_a_daemon_may_accept_is_not_refused(cli, command, folder):
    assert command("check", folder(*POSSIBLE)).status == 0
    assert (await cli("apply", folder(*POSSIBLE))).status == 0
    assert (await cli("apply", folder(view("paused", queue="z")))).status == 0  # it stays paused


async def test_declared_views_count_but_not_a_conflict_that_is_only_theirs(cli, db, folder):
    theirs = [
        view("a", queue="x"),
        view("b", "a", queue="y"),
        view("c", "a", queue="x"),
        {"_id": 5, "queue": []},
    ]
    await db[VIEWS].insert_many(theirs)
    assert (await cli("apply", folder(view("mine", "a", queue="x")))).status == 0
    assert "reads the view 'a'" in (await cli("apply", folder(view("mine", "a", queue="y")))).err
    moved = await cli("apply", folder(view("a", queue="y"), view("mine", "a", queue="y")))
    assert moved.status == 1 and "The declared view 'c' would stop." in moved.err


async def test_status_tells_of_the_group_and_of_inputs_that_count_as_collections(cli, db, folder):
    await cli("apply", folder(*POSSIBLE))
    inputs = ["paused", "periodic"]
    await db[STATUS].insert_one({"_id": "reader", "format": 1, "inputs": inputs, "plain_inputs": inputs})
    assert "together g" in (await cli("status", "named")).lines
    assert (await cli("status", "named", "--json")).json["together"] == "g"
    assert (await cli("status", "reader", "--json")).json["plain_inputs"] == inputs
    said = " ".join((await cli("status", "reader")).lines)
    assert "'paused' counts as the collection that it is, because it is paused." in said
    assert "'periodic' counts as the collection that it is, because it is right only as of its last" in said
