"""What needs a process of its own: signals, logs, pipes and local servers."""

import asyncio
import json
import signal
import sys
from urllib.request import urlopen

import pytest
from pymongo import MongoClient

from materializer import MaterializerError
from materializer.local import demo
from materializer.sync import Views
from tests.cli.watching import announced_by_dev, logged, processes_naming

TOTALS = [{"$group": {"_id": "$customer", "total": {"$sum": "$amount"}}}]


def patched(change):
    """The program with a change to the daemon, for a fault that nothing outside can cause."""
    script = f"import asyncio, sys, materializer.cli\nfrom materializer import Materializer\n{change}\n"
    return sys.executable, "-c", f"{script}materializer.cli.main()"


@pytest.mark.soak
async def test_run_serves_its_queue_logs_json_and_stops_cleanly(spawn, harness, uri, db, orders):
    copy = await harness.declare(TOTALS, queue="slow")
    daemon = spawn("run", "--uri", uri, "--database", db.name, "--queue", "slow", "--metrics", "127.0.0.1:0")
    url = logged(daemon, "listening")["url"]
    await harness.check(copy)
    with urlopen(f"{url.removesuffix('/metrics').rstrip('/')}/metrics") as reply:
        assert b'view="view"' in reply.read()
    daemon.terminate()
    logged(daemon, "daemon_stopped")
    assert (daemon.wait(), daemon.stdout.read()) == (0, "")
    assert (await harness.views.status("view")).state == "unserved"


def test_a_signal_while_it_waits_for_a_server_is_a_clean_stop(spawn, silent_port):
    waiting = {"MATERIALIZER_CONNECT_TIMEOUT": "1h", "MATERIALIZER_LOG_FORMAT": "text"}
    daemon = spawn("run", "--uri", f"mongodb://127.0.0.1:{silent_port}/shop", env=waiting)
    assert "] daemon_starting" in daemon.stderr.readline()
    daemon.send_signal(signal.SIGINT)
    assert (daemon.wait(), daemon.stderr.read()) == (0, "")


async def test_a_second_signal_ends_a_stop_that_hangs(spawn, uri, db):
    hanging = """
async def close(self):
    print('{"event": "closing"}', file=sys.stderr, flush=True)
    await asyncio.Event().wait()
Materializer.close = close"""
    daemon = spawn("run", "--uri", uri, "--database", db.name, program=patched(hanging))
    logged(daemon, "daemon_started")
    daemon.terminate()
    logged(daemon, "closing")
    daemon.terminate()
    assert daemon.wait() == -signal.SIGTERM


async def test_a_task_that_dies_ends_the_process_with_a_failure(spawn, uri, db):
    dying = """
async def keep_ticking(self):
    raise RuntimeError("broken on purpose")
materializer.feed.feed.Feed.keep_ticking = keep_ticking"""
    daemon = spawn("run", "--uri", uri, "--database", db.name, program=patched(dying))
    died = logged(daemon, "task_died")
    assert died["error"] == "RuntimeError" and "in keep_ticking" in died["exception"]
    assert daemon.wait() == 1
    last = daemon.stderr.readlines()[-1]
    assert last.startswith("Error: The daemon stopped") and "on purpose" not in last


@pytest.mark.soak
async def test_follow_prints_each_write_and_a_closed_pipe_ends_it_quietly(spawn, harness, uri, db, orders):
    await harness.start()
    await harness.check(await harness.declare(TOTALS))
    follower = spawn("changes", "view", "--follow", "--uri", uri, "--database", db.name)

    async def next_keys():
        page = json.loads(await asyncio.to_thread(follower.stdout.readline))
        return sorted(row["key"] for row in page["changed"]) or await next_keys()

    assert await next_keys() == ["a", "b", "c"]
    await db.orders.insert_one({"customer": "d", "amount": 1})
    assert await next_keys() == ["d"]
    follower.stdout.close()
    await db.orders.insert_one({"customer": "e", "amount": 1})
    assert await asyncio.to_thread(follower.stderr.read) == ""


@pytest.mark.soak
def test_the_demo_shows_deltas_and_leaves_nothing_behind(spawn, tmp_path, silent_port):
    environment = {"TMPDIR": str(tmp_path), "MATERIALIZER_URI": f"mongodb://127.0.0.1:{silent_port}/mine"}
    process = spawn("demo", env=environment)
    assert process.stdout.readline().startswith("Starting")
    assert process.stdout.readline().startswith("Loading")
    assert processes_naming(tmp_path)
    out = process.stdout.read()
    assert process.wait() == 0
    assert '-> "Iceland"' in out
    assert out.count("equal to aggregate") == len(demo.WRITES)
    assert not processes_naming(tmp_path)
    assert not list(tmp_path.iterdir())


async def test_the_demo_notices_a_copy_that_differs(harness, db, orders):
    await harness.start()
    copy = demo._Copy(db, (await harness.declare(TOTALS)).view)
    await demo._catch_up(harness.views, [copy])
    await demo._check([copy])
    await db.orders.delete_one({})
    with pytest.raises(MaterializerError, match="differs"):
        await demo._check([copy])


@pytest.mark.soak
def test_dev_serves_the_dashboard_and_keeps_its_data(spawn, tmp_path):
    for start in (1, 2):
        process = spawn("dev", "--directory", tmp_path, "--http", "127.0.0.1:0")
        uri, dashboard = announced_by_dev(process)
        with MongoClient(uri) as client, urlopen(dashboard) as reply:
            assert reply.headers.get_content_type() == "text/html"
            db = client.get_default_database()
            if start == 1:
                Views(db).declare({"_id": "totals", "source": "orders", "pipeline": TOTALS})
            db.orders.insert_one({"customer": "a", "amount": 1})
            Views(db).wait("totals", timeout=60)
            assert db.totals.find_one()["total"] == start
        process.terminate()
        assert process.wait() == 0
        assert not processes_naming(tmp_path)
