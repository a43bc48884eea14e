import json
import time

import pytest

from materializer import Status
from materializer.cli.progress import rebuild, wait_for
from tests.daemon.samples import show_as_building, until
from tests.support.harness import eventually, metric

TOTALS = [{"$group": {"_id": "$customer", "total": {"$sum": "$amount"}}}]
FAILING = [{"$set": {"number": {"$toInt": "$customer"}}}]


@pytest.fixture
async def copy(harness, orders):
    """A reader's copy of a view that a daemon has built."""
    await harness.start()
    copy = await harness.declare(TOTALS)
    await harness.check(copy)
    return copy


def pages_of(result):
    return [json.loads(line) for line in result.out.splitlines()]


async def test_status_shows_each_view_and_its_error(cli, harness, copy):
    await harness.declare(FAILING, "broken")
    broken = await harness.until_state("broken", "errored")
    result = await cli("status")
    assert result.status == 0
    assert [line.split()[:3] for line in result.lines[1:3]] == [
        ["broken", "errored", "rows"],
        ["view", "ok", "delta"],
    ]
    assert f"broken: {broken.error}" in result.out
    assert {"state ok", "rows 3", "target view"} <= set((await cli("status", "view")).lines)
    listed = (await cli("status", "--json")).json
    assert [(view["name"], view["rows"]) for view in listed] == [("broken", 0), ("view", 3)]
    assert listed[1]["as_of"].keys() == {"$timestamp"}
    assert (await cli("status", "--check")).status == 1
    assert (await cli("status", "view", "--check")).status == 0


async def test_the_check_fails_with_no_views_no_daemon_or_too_much_lag(cli, harness, db):
    assert (await cli("status", "--check")).status == 1
    await db.create_collection("orders")  # made later, it would have the view rebuilt at once
    copy = await harness.declare(TOTALS, debounce="1h", max_delay="1h")
    assert "unserved" in (await cli("status", "--check")).err
    await harness.start()
    await harness.check(copy)
    await db.orders.insert_one({"customer": "a", "amount": 1})

    async def lags():
        return (await harness.views.status("view")).lag_seconds > 0.2

    await eventually(lags)
    result = await cli("status", "--check", "--max-lag", "50ms")
    assert result.status == 1
    assert "above 0.05 s" in result.err
    assert (await cli("status", "--check", "--max-lag", "1h")).status == 0


async def test_wait_returns_once_a_write_is_in_the_view(cli, db, copy):
    await db.orders.insert_one({"customer": "d", "amount": 1})
    result = await cli("wait", "view", "--json")
    assert await db.view.find_one({"_id": "d"})
    assert (result.status, result.json[0]["state"]) == (0, "ok")


@pytest.mark.usefixtures("patient_waits")
async def test_wait_with_no_daemon_says_so_and_times_out(cli, harness, monkeypatch):
    monkeypatch.setattr("materializer.cli.progress._TIME_TO_CLAIM", 0)
    await harness.declare(TOTALS)
    result = await cli("wait", "view", "--timeout", "200ms")
    assert result.status == 1
    assert result.err.count("Waiting: No daemon holds 'view'") == 1
    assert "it is unserved" in result.err


@pytest.mark.parametrize("command", ["wait", "refresh"])
async def test_a_terminal_shows_the_progress_of_a_build(monkeypatch, capsys, command):
    class Building:
        async def status(self, name):
            return Status(name, "building", progress=0.42, phase="catching_up")

        async def wait(self, name, timeout, on_status):
            on_status(await self.status(name))

        async def refresh(self, names, on_status, **options):
            on_status(await self.status(*names))

    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    if command == "wait":
        await wait_for(Building(), ["[red]view"], None)
    else:
        await rebuild(Building(), ["[red]view"], "all", None, thaw=False)
    out, err = capsys.readouterr()
    assert (out, "[red]view: building (catching up)" in err, "42%" in err) == ("", True, True)


async def test_status_and_top_show_the_phase_of_a_build(cli, harness, copy):
    await show_as_building(harness, "view", 0.42, "catching_up")
    for arguments in (["status"], ["status", "view"], ["top"]):
        assert "building 42% (catching up)" in (await cli(*arguments)).out
    assert (await cli("status", "view", "--json")).json["phase"] == "catching_up"


async def test_changes_pages_from_the_start_and_from_a_version(cli, harness, db, copy):
    pages = pages_of(await cli("changes", "view", "--limit", 2))
    assert [(page["reset"], page["has_more"]) for page in pages] == [(True, True), (False, False)]
    assert {row["key"]: row["value"] for page in pages for row in page["changed"]} == copy.rows
    small = pages_of(await cli("changes", "view", "--max-bytes", 1))
    assert [len(page["changed"]) for page in small] == [1, 1, 1]
    await db.orders.delete_one({"customer": "c"})
    await harness.check(copy)
    [page] = pages_of(await cli("changes", "view", "--since", pages[-1]["version"]))
    assert (page["changed"], page["deleted"], page["reset"]) == ([], ["c"], False)
    assert (await cli("changes", "view", "--since", "yesterday")).status == 2


async def test_changes_reads_the_target_and_partition_of_the_view(cli, harness, db):
    await db.orders.insert_many({"_part": part, "customer": part, "amount": 1} for part in ("t1", "t2"))
    for part in ("t1", "t2"):
        await harness.declare(TOTALS, part, target="shared", partition=part)
    assert pages_of(await cli("changes", "t2"))[0]["changed"] == []
    await harness.start()
    assert (await cli("wait", "t1", "t2")).status == 0
    assert [row["key"] for row in pages_of(await cli("changes", "t2"))[0]["changed"]] == ["t2"]


async def test_changes_refuses_a_view_with_no_change_log(cli, harness):
    await harness.declare(TOTALS, form="generations")
    result = await cli("changes", "view")
    assert (result.status, "no change log" in result.err) == (1, True)


async def test_refresh_reruns_and_verify_agrees(cli, harness, copy):
    before = metric(harness.daemons[0], "runs_total", view="view")
    assert (await cli("refresh", "view")).lines == ["view was rebuilt, and has 3 rows."]
    assert metric(harness.daemons[0], "runs_total", view="view") > before
    result = await cli("verify", "view")
    assert (result.status, result.lines) == (0, ["view equals its pipeline's result of 3 rows."])


async def test_verify_exits_1_on_a_difference(cli, harness, db, orders):
    await harness.start()
    await harness.declare([{"$project": {"amount": 1}}])
    assert (await cli("verify", "view")).status == 0
    await harness.stop()
    await db.view.update_many({}, {"$inc": {"amount": 1}})
    result = await cli("verify", "view")
    assert (result.status, "0 missing, 0 extra, 4 changed" in result.out) == (1, True)
    [report] = (await cli("verify", "view", "--json")).json
    assert (report["ok"], report["changed"], len(report["examples"])) == (False, 4, 4)


async def test_refresh_until_settled_reports_every_view_and_fails(cli, harness, copy):
    await harness.declare(FAILING, "broken")
    result = await cli("refresh", "broken", "view", "--until", "settled", "--json")
    assert result.status == 1
    assert [(outcome["name"], outcome["ok"]) for outcome in result.json] == [
        ("broken", False),
        ("view", True),
    ]


async def test_pause_and_resume(cli, harness, copy):
    await cli("pause", "view")
    assert (await harness.views.status("view")).state == "paused"
    await cli("resume", "view")
    await harness.check(copy)


@pytest.mark.parametrize(("flags", "rows_left"), [([], 3), (["--purge"], 0)])
async def test_remove_keeps_the_rows_unless_told_to_purge(cli, harness, copy, flags, rows_left):
    assert (await cli("remove", "view", *flags)).status == 0
    assert await harness.views.list() == []
    await copy.pull()
    assert len(copy.rows) == rows_left


@pytest.mark.parametrize("which", ["view", "--all"])
async def test_reset_makes_readers_start_over(cli, harness, copy, which):
    assert (await cli("reset", which)).out.startswith("Reset 1 view.")
    assert (await harness.check(copy))[0].reset


async def test_failures_lists_what_is_skipped_and_a_thaw_recomputes_frozen_rows(cli, harness, db):
    await db.orders.insert_many([{"_id": 1, "day": "2001-01-01", "amount": "1"}, {"_id": 2, "amount": "two"}])
    pipeline = [{"$group": {"_id": "$day", "total": {"$sum": {"$toInt": "$amount"}}}}]
    await harness.declare(pipeline, on_error="skip", freeze={"field": "_id", "after": "3d"})
    await harness.start()
    await harness.views.wait("view", timeout=30)
    assert (
        (await cli("failures", "view")).lines[1].startswith("document orders 2 Failed to parse number 'two'")
    )
    assert [each["key"] for each in (await cli("failures", "view", "--json")).json] == [2]
    assert "1 skipped" in (await cli("status")).out
    assert "1 frozen row" in (await cli("verify", "view")).out
    await db.orders.delete_many({})
    assert "has 1 row" in (await cli("refresh", "view")).out
    assert "has 0 rows" in (await cli("refresh", "view", "--thaw", "--lose-history")).out


async def test_changes_verify_and_failures_take_a_partition(cli, harness, db):
    await db.orders.insert_many(
        {"org": org, "amount": amount} for org, amount in ((5, "1"), ("5", "2"), ("bad", "two"))
    )
    await harness.declare(
        [{"$group": {"_id": 0, "total": {"$sum": {"$toInt": "$amount"}}}}], partition_by="org"
    )
    await harness.start()
    await harness.views.wait("view", timeout=30)
    for partition, total in (("5", 1), ('"5"', 2)):
        assert (await cli("changes", "view", "--partition", partition)).json["changed"][0]["value"][
            "total"
        ] == total
    assert "Name a partition" in (await cli("changes", "view")).err
    assert "result of 1 row" in (await cli("verify", "view", "--partition", "5")).out
    assert "is stopped" in (await cli("verify", "view", "--partition", "bad")).err
    assert (await cli("failures", "view", "--partition", "bad")).lines[1].startswith('"bad" document orders')
    assert (await cli("status", "--check")).status == 1


async def test_top_puts_the_costliest_view_first(cli, harness, proxy, orders):
    await harness.declare([], "slow", "notes")
    # One read of the slow view lasts twice as long as all the reads of the cheap one.
    with proxy.holding(lambda call: call.command.get("aggregate") == "notes") as reads:
        daemon = await harness.start()
        await until(lambda: reads)
        began = time.monotonic()
        await harness.check(await harness.declare([], "cheap"))
        cheap = metric(daemon, "node_server_seconds_total", view="cheap")
        await until(lambda: time.monotonic() - began > 2 * cheap)
    await cli("wait", "cheap", "slow")
    assert [line.split()[0] for line in (await cli("top")).lines] == ["VIEW", "slow", "cheap"]
    assert (await cli("top", "--limit", 1)).lines[-1].endswith("1. Scan notes")
