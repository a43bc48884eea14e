import asyncio
import socket
from contextlib import AsyncExitStack, aclosing

import pytest
from pymongo import AsyncMongoClient, monitoring

from materializer import Materializer, Settings
from materializer.web import endpoints, serving
from materializer.web.followers import Followers
from tests.support.harness import PATIENCE, eventually
from tests.support.oracle import aggregate, assert_same_rows
from tests.web.site import TOTALS, client_of, events, listening, page_of


class Aggregates(monitoring.CommandListener):
    def __init__(self):
        self.streams = self.pages = 0

    def started(self, event):
        stages = [name for stage in event.command.get("pipeline", ()) for name in stage]
        self.streams += "$changeStream" in stages
        self.pages += "$unionWith" in stages

    def succeeded(self, event):
        pass

    failed = succeeded


@pytest.fixture
def seen():
    return Aggregates()


@pytest.fixture
async def observed(uri, db, seen):
    """The test's database through a small pool of its own, whose commands `seen` counts."""
    async with AsyncMongoClient(uri, event_listeners=[seen], maxPoolSize=3) as client:
        yield client[db.name]


async def test_a_client_that_reconnects_with_its_last_event_id_misses_nothing(harness, http, db):
    await db.orders.insert_many([{"_id": n, "customer": f"c{n}", "amount": n} for n in range(6)])
    copy = await harness.declare(TOTALS)
    await harness.views.wait("view", timeout=PATIENCE)
    path, headers = "/views/view/events?since=0&limit=2", {}

    # The stream is lost after every page: in the middle of the first read, and with writes in between.
    for number in range(6):
        async with events(http, path, headers=headers) as stream:
            await copy.apply(await stream.next())
        headers = {"Last-Event-ID": copy.version}
        await db.orders.delete_one({"_id": number})
        await db.orders.insert_one({"customer": f"c{number // 2}", "amount": 10})
        await harness.views.wait("view", timeout=PATIENCE)
    async with events(http, path, headers=headers) as stream:
        await db.orders.insert_one({"customer": "last", "amount": 1})
        await stream.until(copy, lambda rows: "last" in rows)

    assert_same_rows(copy.rows.values(), await aggregate(db, copy.view))
    assert copy.resets == 1


async def test_a_stream_stays_with_its_view_from_before_the_build_until_it_is_removed(harness, db):
    await db.orders.insert_one({"customer": "a", "amount": 1})
    copy = await harness.declare(TOTALS)
    async with listening(Materializer(), db) as http, events(http) as stream:
        await copy.apply(await stream.next())
        assert copy.rows == {}
        await harness.start()
        await stream.until(copy, lambda rows: "a" in rows)

        await harness.declare(TOTALS, target="elsewhere")
        await harness.views.wait("view", timeout=PATIENCE)
        await db.orders.insert_one({"customer": "b", "amount": 1})
        pages = await stream.until(copy, lambda rows: rows.keys() == {"a", "b"})
        assert any(page.reset for page in pages)

        await harness.views.remove("view")
        while await stream.next():
            pass
        assert (await http.get("/views/view/events")).status_code == 404


async def test_an_idle_stream_sends_keep_alives(harness, http, monkeypatch):
    monkeypatch.setattr(endpoints, "KEEP_ALIVE", 0.02)
    await harness.check(await harness.declare(TOTALS))
    async with events(http) as stream:
        await stream.next()
        assert (await anext(stream.lines)).startswith(":")


async def test_many_followers_of_a_view_share_one_change_stream(harness, daemon, db, observed, seen):
    await harness.check(await harness.declare(TOTALS))
    async with listening(daemon, observed) as http, AsyncExitStack() as stack:
        streams = [await stack.enter_async_context(events(http)) for _ in range(20)]
        for stream in streams:
            await stream.next()
        await db.orders.insert_one({"customer": "a", "amount": 1})
        for stream in streams:
            assert [row.key for row in (await stream.next()).changed] == ["a"]
    assert seen.streams == 1


async def test_followed_views_cannot_use_up_the_connections(harness, daemon, observed):
    for name in "abc":
        await harness.check(await harness.declare(TOTALS, name=name))
    async with listening(daemon, observed) as http, AsyncExitStack() as stack:
        for name in "aba":
            await (await stack.enter_async_context(events(http, f"/views/{name}/events"))).next()
        refused = await http.get("/views/c/events")
        assert (refused.status_code, refused.json()["error_code"]) == (503, "too_many_followed")
        assert (await http.get("/views/c/changes")).status_code == 200


async def test_nothing_is_read_or_queued_for_a_follower_that_takes_nothing(
    harness, daemon, db, observed, seen
):
    await harness.check(await harness.declare(TOTALS))
    followers = Followers(observed)
    async with aclosing(followers.pages("view", "0", 1000)) as pages:
        await anext(pages)
        reads = seen.pages
        for _ in range(5):
            await db.orders.insert_one({"customer": "a", "amount": 1})
            await harness.views.wait("view", timeout=PATIENCE)
        assert seen.pages == reads
        assert [row.value["total"] for row in (await anext(pages)).changed] == [5]
    await followers.close()


@pytest.fixture
async def stall(harness, daemon, db):
    """Asks for more than sockets hold, and reads none of it."""
    await db.orders.insert_many([{"text": "x" * 1_000_000} for _ in range(12)])
    await harness.declare([], name="large")
    await harness.views.wait("large", timeout=PATIENCE)
    loop = asyncio.get_running_loop()
    with socket.socket() as connection:
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)

        async def stall(url):
            await loop.sock_connect(connection, ("127.0.0.1", int(url.rpartition(":")[2])))
            request = b"GET /views/large/events?limit=8 HTTP/1.1\r\nHost: localhost\r\n\r\n"
            await loop.sock_sendall(connection, request)
            await eventually(lambda: is_followed("large"))

        yield stall


async def is_followed(view):
    return any(task.get_name() == f"materializer followers of {view}" for task in asyncio.all_tasks())


async def test_a_stalled_client_is_dropped(daemon, db, stall, monkeypatch):
    monkeypatch.setattr(endpoints, "STALLED_AFTER", 0.2)

    async def dropped():
        return not await is_followed("large")

    async with serving(daemon, db, Settings(http="127.0.0.1:0")) as (url,):
        await stall(url)
        assert await eventually(dropped)


async def test_stopping_ends_streams_and_long_polls_and_waits_for_no_client(
    harness, daemon, db, stall, caplog
):
    await harness.check(await harness.declare(TOTALS))
    await harness.check(await harness.declare(TOTALS, name="polled"))
    async with AsyncExitStack() as clients, asyncio.timeout(PATIENCE):
        async with serving(daemon, db, Settings(http="127.0.0.1:0")) as (url,):
            http = await clients.enter_async_context(client_of(url))
            stream = await clients.enter_async_context(events(http))
            await stream.next()
            poll = asyncio.create_task(http.get("/views/polled/changes?since=now&wait=300"))
            await eventually(lambda: is_followed("polled"))
            await stall(url)
        assert await stream.next() is None
        assert page_of((await poll).text).changed == []
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
