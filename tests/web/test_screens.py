"""Many views on one stream, and waiting for one's own write, as users of two tenants."""

import asyncio
import gc
import socket
import tracemalloc
from contextlib import ExitStack, asynccontextmanager

import pytest
import pytest_asyncio
from bson import json_util
from pymongo import AsyncMongoClient
from structlog.testing import capture_logs

from materializer.web.feeds import watches
from tests.support.harness import PATIENCE, eventually
from tests.support.oracle import assert_same_rows
from tests.support.proxy import proxy_to
from tests.web.site import TOTALS, listening, page_of
from tests.web.tenants import SECRET, bearer

pytestmark = pytest.mark.asyncio(loop_scope="module")

OPERATOR = bearer("s3cret")
OF_TENANTS = {"partition_by": "tenant", "readers": {"claim": "org"}}
OVERALL = [{"$group": {"_id": None, "total": {"$sum": "$amount"}}}]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def http(shop):
    await shop.declare(TOTALS, name="parts", together="sales", **OF_TENANTS)
    await shop.declare(OVERALL, name="sum", together="sales", **OF_TENANTS)
    await shop.declare(TOTALS, name="private")
    for name in ("parts", "sum", "private"):
        await shop.views.wait(name, timeout=PATIENCE)
    async with listening(shop.daemons[0], shop.db, jwt_secret=SECRET, http_token="s3cret") as http:
        yield http


class Screen:
    """The messages of a stream. `latest` has each view's last entry, and `rows` its rows."""

    def __init__(self, lines):
        self._lines, self.id, self.latest, self.rows, self.text = lines, None, {}, {}, ""

    async def next(self):
        async for line in self._lines:
            self.text += line
            if line.startswith("id: "):
                self.id = line.removeprefix("id: ")
            elif line.startswith("data: "):
                entries = {each["view"]: each for each in json_util.loads(line[6:])["views"]}
                self.latest |= entries
                for name, entry in ((name, each) for name, each in entries.items() if "error" not in each):
                    rows = self.rows[name] = {} if entry["reset"] else self.rows.get(name, {})
                    rows |= {row["key"]: row["value"] for row in entry["changed"]}
                    for key in entry["deleted"]:
                        rows.pop(key, None)
                return entries
        return None

    async def until(self, holds):
        while not holds():
            assert await self.next() is not None


@asynccontextmanager
async def screen(http, views, headers, **params):
    async with http.stream("GET", "/events", params={"view": views, **params}, headers=headers) as response:
        assert response.status_code == 200
        lines = response.aiter_lines()
        yield Screen(lines)
        await lines.aclose()


async def write(shop, tenant, customer, collection="orders", **fields):
    """Gives the write's time as `after` takes it."""
    async with shop.db.client.start_session() as session:
        order = {"tenant": tenant, "customer": customer, "amount": 1, **fields}
        await shop.db[collection].insert_one(order, session=session)
        return f"{session.operation_time.time}.{session.operation_time.inc}"


async def wait(http, view, after, headers, **params):
    response = await http.get(f"/views/{view}/wait", params={"after": after, **params}, headers=headers)
    return response.status_code, response.json().get("error_code")


async def test_each_view_is_checked_as_on_its_own_route_and_nothing_crosses(shop, http):
    names = ["parts", "acme", "globex", "private", "absent"]
    async with (
        screen(http, names, bearer()) as ours,
        screen(http, names, bearer(org="globex")) as theirs,
    ):
        for each in (ours, theirs):
            await each.until(lambda each=each: len(each.latest) == len(names))
        for name in names[2:]:
            alone, entry = await http.get(f"/views/{name}/changes", headers=bearer()), ours.latest[name]
            refusal = {"status": alone.status_code, "ended": True, **alone.json()}
            assert entry == {"view": name, "partition": None, **refusal}
            assert await wait(http, name, "1.1", bearer()) == (alone.status_code, entry["error_code"])
        await shop.sell("globex", "a secret")
        await theirs.until(lambda: "a secret" in theirs.rows["parts"])
        await shop.sell("acme", "ours")
        await ours.until(lambda: "ours" in ours.rows["parts"])
    assert "secret" not in ours.text and "globex's" not in ours.text

    # Another tenant's id and partition open nothing.
    async with screen(http, names, {**bearer(), "Last-Event-ID": theirs.id}) as again:
        await again.until(lambda: "parts" in again.rows)
        assert again.latest["parts"]["reset"] and again.rows["parts"] == ours.rows["parts"]
    async with screen(http, ["parts", "sum"], bearer(), partition="globex") as refused:
        assert {each["error_code"] for each in (await refused.next()).values()} == {"wrong_partition"}
        assert await refused.next() is None
    assert await wait(http, "parts", "1.1", bearer(), partition="globex") == (403, "wrong_partition")
    assert await wait(http, "parts", "1.1", {}) == (401, "unauthorized")
    assert (await http.get("/events?view=parts")).status_code == 401
    assert (await http.get("/views/parts/partitions", headers=bearer())).status_code == 403


async def test_each_view_can_have_its_own_partition(http):
    both = bearer(org=["acme", "globex"])
    async with screen(http, ["acme", "parts"], both, partition=["acme", "globex"]) as stream:
        await stream.until(lambda: len(stream.rows) == 2)
    assert "acme's customer" in stream.rows["acme"] and "globex's customer" in stream.rows["parts"]
    assert [stream.latest[name]["partition"] for name in ("acme", "parts")] == ["acme", "globex"]


async def test_views_that_are_together_agree_in_every_message_and_resume_from_one_id(shop, http):
    names = ["lines", "total", "private"]
    group = {"source": "sales", "together": "books"}
    await write(shop, "any", "first", "sales")
    copies = {
        "lines": await shop.declare(TOTALS, name="lines", **group),
        "total": await shop.declare(OVERALL, name="total", **group),
    }
    for name in copies:
        await shop.views.wait(name, timeout=PATIENCE)

    async def keep_writing():
        for number in range(25):
            many = [{"customer": f"c{number}-{n}", "amount": 1} for n in range(20 if number % 8 == 0 else 1)]
            await shop.db.sales.insert_many(many)
            await shop.db.sales.delete_one({"customer": f"c{number - 1}-0"})
            await asyncio.sleep(0.01)
        await write(shop, "any", "last", "sales")

    writing, headers, whole = asyncio.create_task(keep_writing()), OPERATOR, 0
    while "last" not in copies["lines"].rows or copies["lines"].as_of is None:
        async with screen(http, names, headers, limit=5) as stream:
            for _ in range(3):
                entries = await stream.next()
                assert ("lines" in entries) == ("total" in entries)
                for name in copies.keys() & entries.keys():  # each checks itself against the server
                    await copies[name].apply(page_of(json_util.dumps(entries[name])))
                if "lines" in entries and all(each.as_of for each in copies.values()):
                    whole += 1
                    assert copies["lines"].as_of == copies["total"].as_of
                    if "last" in copies["lines"].rows:
                        break
        headers = {**OPERATOR, "Last-Event-ID": stream.id}
    await writing
    assert whole and [each.resets for each in copies.values()] == [1, 1]
    assert_same_rows(copies["lines"].rows.values(), await (await shop.db.sales.aggregate(TOTALS)).to_list())


async def test_a_view_that_is_closed_or_removed_leaves_the_others_live(shop, http):
    for name in ("closing", "going"):
        await shop.declare(TOTALS, name=name, **OF_TENANTS)
        await shop.views.wait(name, timeout=PATIENCE)
    async with screen(http, ["closing", "going", "parts"], bearer()) as stream:
        await stream.until(lambda: len(stream.rows) == 3)
        await shop.db.materializer.views.update_one({"_id": "closing"}, {"$set": {"readers": None}})
        await shop.views.remove("going")
        await shop.sell("acme", "later")
        await stream.until(lambda: "error" in stream.latest["closing"] and "error" in stream.latest["going"])
        await shop.sell("acme", "latest")
        await stream.until(lambda: "latest" in stream.rows["parts"])
    assert "later" not in stream.rows["closing"]


async def test_mistakes_and_too_many_views_are_refused_at_once(http):
    for query, code in [
        ("", "bad_parameter"),
        ("view=", "bad_parameter"),
        ("view=a&view=a", "bad_parameter"),
        ("view=a&view=b&since=1-ab-1-0", "bad_parameter"),
        ("view=a&view=b&since=x.y", "bad_parameter"),
        ("view=a&view=b&view=c&partition=1&partition=2", "bad_parameter"),
        ("view=a&views=b", "bad_parameter"),
        ("&".join(f"view=v{number}" for number in range(101)), "too_many_views"),
    ]:
        response = await http.get(f"/events?{query}", headers=bearer())
        assert (response.status_code, response.json()["error_code"]) == (400, code), query
    for params in [{"after": each} for each in ("", "5", "1.x", "9999999999.1", "4000000000.1")]:
        assert await wait(http, "parts", headers=bearer(), **params) == (400, "bad_parameter"), params
    assert await wait(http, "parts", "1.1", bearer(), timeout="1h") == (400, "bad_parameter")


async def test_a_wait_ends_when_the_view_holds_the_write_even_if_no_row_changed(shop, http):
    large = [{"$match": {"amount": {"$gt": 100}}}]
    await shop.declare(large, name="slow", debounce=0.1, **OF_TENANTS)
    for amount in (500, 1, 700):
        after = await write(shop, "acme", "waiter", amount=amount)
        answer = await http.get("/views/slow/wait", params={"after": after}, headers=bearer())
        page = page_of((await http.get("/views/slow/changes", headers=bearer())).text)
        assert answer.json() == {"version": page.version}
        assert (amount in [row.value["amount"] for row in page.changed]) == (amount > 100)
    assert await wait(http, "slow", after, bearer(org="has no rows")) == (200, None)
    assert await wait(http, "slow", after, OPERATOR, timeout=0) == (200, None)


async def test_a_wait_tells_a_stopped_tenant_so_and_no_other(shop, http):
    numbers = [{"$project": {"n": {"$toInt": "$n"}}}]
    await shop.declare(numbers, name="numbers", source="texts", **OF_TENANTS)
    await write(shop, "acme", "a", "texts", n="1")
    await shop.views.wait("numbers", timeout=PATIENCE)
    after = await write(shop, "globex", "b", "texts", n="a secret")
    stopped = await http.get("/views/numbers/wait", params={"after": after}, headers=bearer(org="globex"))
    assert (stopped.status_code, stopped.json()["error_code"]) == (409, "view_stopped")
    assert "secret" not in stopped.text
    assert await wait(http, "numbers", after, bearer()) == (200, None)
    await shop.views.pause("numbers")
    assert await wait(http, "numbers", await write(shop, "acme", "a", "texts"), bearer()) == (
        409,
        "view_stopped",
    )


@pytest.mark.soak
async def test_waits_are_limited_for_each_user_and_time_out(shop, http):
    await shop.declare(TOTALS, name="unserved", queue="nobody's", **OF_TENANTS)
    assert await wait(http, "unserved", "1.1", bearer(), timeout="10ms") == (504, "not_reached")
    request = (
        f"GET /views/unserved/wait?after=1.1 HTTP/1.0\r\nAuthorization: {bearer()['Authorization']}\r\n\r\n"
    )

    async def answers(status):
        return (await wait(http, "parts", "1.1", bearer()))[0] == status

    with ExitStack() as sockets:
        for _ in range(100):
            connection = sockets.enter_context(socket.create_connection(("127.0.0.1", http.base_url.port)))
            connection.sendall(request.encode())
            await asyncio.sleep(0.005)
        await eventually(lambda: answers(429))
        assert await wait(http, "parts", "1.1", bearer(sub="bo")) == (200, None)
        async with screen(http, ["parts"], bearer()) as stream:
            assert await stream.next()
    await eventually(lambda: answers(200))


async def test_a_servers_error_that_quotes_a_document_reaches_neither_a_user_nor_the_log(shop, http, server):
    quoting = {"errmsg": "Failed to parse number 'a diagnosis'", "codeName": "ConversionFailure"}
    async with (
        proxy_to(server.nodes[0]) as proxy,
        AsyncMongoClient(proxy.uri) as client,
        listening(shop.daemons[0], client[shop.db.name], jwt_secret=SECRET) as far,
        screen(far, ["parts", "sum"], bearer()) as stream,
    ):
        await stream.until(lambda: len(stream.rows) == 2)
        with capture_logs() as logged, proxy.failing(lambda call: True, 241, **quoting):
            await shop.sell("acme", "unread")
            await stream.until(lambda: all("error" in each for each in stream.latest.values()))
            refused = await far.get("/views/parts/changes", headers=bearer())
    causes = {each["event"]: each.get("error") for each in logged}
    assert "diagnosis" not in f"{logged}{stream.text}{refused.text}"
    assert causes["follower_dropped"] == causes["reading_for_user_failed"] == "ConversionFailure (241)"


async def test_a_stream_tells_when_the_daemon_has_lost_its_database_and_when_it_is_back(
    shop, http, server, monkeypatch
):
    monkeypatch.setattr(watches, "OUT_OF_REACH_AFTER", 1.5)
    async with (
        proxy_to(server.nodes[0]) as proxy,
        AsyncMongoClient(proxy.uri) as client,
        listening(shop.daemons[0], client[shop.db.name], jwt_secret=SECRET) as far,
        screen(far, ["parts", "acme"], bearer()) as stream,
    ):
        await stream.until(lambda: len(stream.rows) == 2)
        with proxy.holding(lambda call: True):
            await stream.until(lambda: all("error" in each for each in stream.latest.values()))
        assert {(each["error_code"], each["ended"]) for each in stream.latest.values()} == {
            ("database_unavailable", False)
        }
        await stream.until(lambda: all(each.get("as_of") for each in stream.latest.values()))


@pytest.mark.soak
async def test_clients_hold_little_memory_when_they_read_nothing_and_none_when_idle_or_gone(shop, http):
    """The view has 8 MB, which is more than sockets hold."""
    await shop.db.essays.insert_many([{"text": "x" * 20_000} for _ in range(400)])
    await shop.declare([], name="essays", source="essays", target="copied", readers="any")
    await shop.declare([{"$limit": 10}], name="few", source="essays", readers="any")
    for name in ("essays", "few"):
        await shop.views.wait(name, timeout=PATIENCE)

    async def settled():
        """Bytes in use, once they have stopped changing."""
        sizes = []
        while len(sizes) < 4 or max(sizes[-4:]) - min(sizes[-4:]) > 100_000:
            await asyncio.sleep(0.2)
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
        return sizes[-1]

    def ask(sockets, view):
        connection = sockets.enter_context(socket.socket())
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096 if view == "essays" else 2**20)
        connection.connect(("127.0.0.1", http.base_url.port))
        authorization = bearer()["Authorization"]
        connection.sendall(
            f"GET /events?view={view} HTTP/1.0\r\nAuthorization: {authorization}\r\n\r\n".encode()
        )

    tracemalloc.start()
    try:
        before, each = await settled(), {}
        for view in ("essays", "few"):
            with ExitStack() as sockets:
                for _ in range(10):
                    ask(sockets, view)
                each[view] = (await settled() - before) / 10
        each["gone"] = (await settled() - before) / 10
    finally:
        tracemalloc.stop()
    assert 200_000 < each["essays"] < 1_500_000 and each["few"] < 150_000 and each["gone"] < 50_000, each
