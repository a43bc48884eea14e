import asyncio
import json
import socket
from contextlib import AsyncExitStack, aclosing
from itertools import chain

import pytest
from pymongo import AsyncMongoClient

from materializer import Clock, Materializer, Settings
from materializer.targets.target import Target
from materializer.web import serving
from materializer.web.access.grants import Grant
from materializer.web.feeds import streams
from materializer.web.feeds.follower import Follower, Subscription
from materializer.web.feeds.followers import Followers
from materializer.web.feeds.logs import ITS_OWN, read_facts
from tests.daemon.gates import gate
from tests.support.commands import Aggregates
from tests.support.harness import PATIENCE, eventually
from tests.support.oracle import aggregate, assert_same_rows
from tests.web.site import TOTALS, client_of, events, listening, page_of


@pytest.fixture
def seen():
    return Aggregates()


@pytest.fixture
async def observed(uri, db, seen):
    """The test's database through a small pool of its own, whose commands `seen` counts."""
    async with AsyncMongoClient(uri, event_listeners=[seen], maxPoolSize=3) as client:
        yield client[db.name]


@pytest.mark.soak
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
    monkeypatch.setattr(streams, "KEEP_ALIVE", 0.02)
    await harness.check(await harness.declare(TOTALS))
    async with events(http) as stream:
        await stream.next()
        assert (await anext(stream.lines)).startswith(":")


@pytest.fixture
def until_waiting(monkeypatch):
    """Waits until this many followers have made their reads, and have had no wake since."""
    take, followers = Follower.take, set()

    def noting(follower, message):
        followers.add(follower)
        return take(follower, message)

    async def are_waiting(count):
        return sum(not follower.is_due for follower in followers) == count

    monkeypatch.setattr(Follower, "take", noting)
    return lambda count: eventually(lambda: are_waiting(count))


async def test_followers_share_one_change_stream_and_at_one_version_one_read(
    harness, daemon, db, observed, seen, until_waiting
):
    for name in "abcd":
        await db.create_collection(f"{name}_orders")  # made later, it would have the view rebuilt
        await harness.check(await harness.declare(TOTALS, name=name, source=f"{name}_orders"))
    async with listening(daemon, observed) as http, AsyncExitStack() as stack:
        opened = {
            name: [await stack.enter_async_context(events(http, f"/views/{name}/events")) for _ in range(n)]
            for name, n in {"a": 20, "b": 1, "c": 1, "d": 1}.items()
        }
        for stream in chain(*opened.values()):
            assert (await stream.next()).reset
        # Each follower begins with a read of its own, which must not meet a write.
        await until_waiting(23)
        for number, name in enumerate("abcda"):
            before = seen.pages
            await db[f"{name}_orders"].insert_one({"customer": f"c{number}", "amount": 1})
            for stream in opened[name]:
                assert [row.key for row in (await stream.next()).changed] == [f"c{number}"]
            await until_waiting(23)
            assert seen.pages - before == 1
    assert seen.streams == 1


async def test_nothing_is_read_or_queued_for_a_follower_that_takes_nothing(
    harness, daemon, db, observed, seen
):
    await harness.check(await harness.declare(TOTALS))
    followers = Followers(observed, Clock())
    subscription = Subscription(await read_facts(db, "view"), Grant(ITS_OWN), None, 1000)
    async with aclosing(followers.rounds({0: subscription}, 100_000, None)) as messages:
        await anext(messages)
        reads = seen.pages
        for _ in range(5):
            await db.orders.insert_one({"customer": "a", "amount": 1})
            await harness.views.wait("view", timeout=PATIENCE)
        assert seen.pages == reads
        assert [row.value["total"] for row in page_of((await anext(messages))[0].json).changed] == [5]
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
    monkeypatch.setattr(streams, "STALLED_AFTER", 0.2)

    async def dropped():
        return not await is_followed("large")

    async with serving(daemon, db, Settings(http="127.0.0.1:0")) as (url,):
        await stall(url)
        assert await eventually(dropped)


@pytest.mark.soak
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


async def test_the_first_rows_of_a_new_view_come_with_their_order(harness, db):
    await db.orders.insert_one({"customer": "a", "amount": 1})
    daemon = await harness.start()
    async with listening(daemon, db) as http, AsyncExitStack() as stack:
        with gate(Target, "look_for_clashes") as opening:
            await harness.declare([{"$sort": {"amount": -1}}])
            await opening.reached()  # the view has its target, whose record lacks the order
            response = await stack.enter_async_context(http.stream("GET", "/views/view/events"))
            pages = (
                json.loads(line[6:]) async for line in response.aiter_lines() if line.startswith("data: ")
            )
            page = await anext(pages)
        while not page["changed"]:
            page = await anext(pages)
        await pages.aclose()
    assert page["order"]["sort"][0] == ["amount", -1]
