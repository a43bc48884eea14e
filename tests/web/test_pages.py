import asyncio
from datetime import datetime
from urllib.parse import quote
from uuid import uuid4

from bson import Binary, Decimal128, Int64, ObjectId

from materializer.web import endpoints
from tests.support.failpoints import fail_command
from tests.support.harness import PATIENCE, eventually
from tests.web.site import TOTALS, events, page_of


async def changes(http, path="/views/view/changes", **params):
    response = await http.get(path, params=params or None)
    assert response.status_code == 200, response.text
    return page_of(response.text)


def followers():
    return [task for task in asyncio.all_tasks() if task.get_name().startswith("materializer followers")]


async def are_following(count):
    return sum(task.get_name().endswith(" of view") for task in followers()) == count


async def until_someone_follows():
    async def following():
        return followers()

    await eventually(following)


async def test_views_are_listed_and_described(harness, http, db):
    await db.orders.insert_one({"customer": "a", "amount": 1})
    join = {"$lookup": {"from": "customers", "localField": "_id", "foreignField": "_id", "as": "c"}}
    await harness.declare(TOTALS)
    await harness.check(await harness.declare([join], name="above", source="view"))
    await db.materializer.views.insert_one({"_id": "broken", "source": 5, "pipeline": []})
    await harness.until_state("broken", "errored")

    listed = (await http.get("/views")).json()
    assert listed["database"] == db.name
    assert [(v["name"], v["state"], v["rows"], v["inputs"], v["collections"]) for v in listed["views"]] == [
        ("above", "ok", 1, ["view"], ["view", "customers"]),
        ("broken", "errored", 0, [], []),
        ("view", "ok", 1, [], ["orders"]),
    ]
    view = (await http.get("/views/view")).json()
    assert view["definition"]["pipeline"] == TOTALS
    assert view["explanation"]["strategy"] == view["strategy"] == "delta"
    broken = (await http.get("/views/broken")).json()
    assert broken["explanation"] is None
    assert "'source'" in broken["error"]


async def test_pages_give_the_pipelines_result_with_its_types(harness, http, db):
    values = [
        ObjectId(),
        datetime(2024, 1, 2),
        Decimal128("1.10"),
        Int64(2**62 + 1),
        float("inf"),
        "é\u2028\n",
    ]
    await db.orders.insert_many([{"_id": number, "v": value} for number, value in enumerate(values)])
    copy = await harness.declare([])
    await harness.views.wait("view", timeout=PATIENCE)

    pages = [await changes(http, limit=4)]
    pages.append(await changes(http, since=pages[0].version, limit=4))
    await db.orders.delete_one({"_id": 0})
    await harness.views.wait("view", timeout=PATIENCE)
    pages.append(await changes(http, since=pages[1].version))
    for page in pages:
        await copy.apply(page)
    assert [(page.reset, page.has_more) for page in pages] == [(True, True), (False, False), (False, False)]
    assert (pages[2].deleted, copy.checks) == (["0"], 2)


async def test_a_page_is_bounded_by_bytes(harness, http, db):
    await db.orders.insert_many([{"_id": number, "text": "x" * 1_000_000} for number in range(10)])
    await harness.declare([])
    await harness.views.wait("view", timeout=PATIENCE)

    first = await changes(http)
    assert (len(first.changed), first.has_more) == (7, True)
    assert len((await changes(http, max_bytes=1)).changed) == 1
    async with events(http, params={"since": first.version, "max_bytes": 1_500_000}) as stream:
        pages = [await stream.next() for _ in range(3)]
    assert [(len(page.changed), page.has_more) for page in pages] == [(1, True), (1, True), (1, False)]


async def test_a_page_tells_that_its_view_has_stopped(harness, http, db):
    await db.orders.insert_one({"_id": 1, "amount": "1"})
    await harness.check(await harness.declare([{"$set": {"amount": {"$toInt": "$amount"}}}]))
    async with events(http) as stream:
        page = await stream.next()
        assert stream.state == "ok"
        poll = asyncio.create_task(
            http.get("/views/view/changes", params={"since": page.version, "wait": 300})
        )
        await eventually(lambda: are_following(2))
        await db.orders.insert_one({"_id": 2, "amount": "twelve"})
        assert ((await stream.next()).changed, stream.state) == ([], "errored")
        assert (await poll).json()["state"] == "errored"
        assert (await http.get("/views/view/changes")).json()["state"] == "errored"
        await db.orders.delete_one({"_id": 2})
        while stream.state != "ok":
            assert await stream.next()


async def test_a_partitioned_view_gives_its_own_rows_only(harness, http, db):
    mine, other = Binary.from_uuid(uuid4()), Binary.from_uuid(uuid4())
    await db.orders.insert_many([{"_id": 1, "tenant": mine}, {"_id": 2, "tenant": other}])
    for name, partition in (("view", mine), ("other", other)):
        await harness.declare([], name=name, target="shared", partition=partition, partition_field="tenant")
        await harness.views.wait(name, timeout=PATIENCE)
    await harness.declare([], name="rival", target="shared", partition=mine, partition_field="tenant")
    await harness.until_state("rival", "errored")

    assert [row.key for row in (await changes(http)).changed] == ["1"]
    assert (await changes(http, "/views/rival/changes")).changed == []


async def test_a_name_may_have_any_characters(harness, http, db):
    names = ["a", "a/changes", "a/b", "100% ?#&+ é\n<b>", "a%2Fb", ".."]
    await db.orders.insert_one({"_id": 1})
    for number, name in enumerate(names):
        await harness.declare([{"$set": {"number": number}}], name=name, target=f"t{number}")
    for number, name in enumerate(names):
        await harness.views.wait(name, timeout=PATIENCE)
        path, query = ("-", {"name": name}) if name == ".." else (quote(name, safe=""), {})
        assert (await http.get(f"/views/{path}", params=query)).json()["name"] == name
        assert (await changes(http, f"/views/{path}/changes", **query)).changed[0].value["number"] == number
    assert (await http.get("/views/a/b")).json()["name"] == "a/b"


async def test_a_bad_request_is_told_its_cause(harness, http):
    await harness.declare(TOTALS)
    await harness.declare(TOTALS, name="whole", form="generations")
    for path, status, cause in [
        ("/views/view/changes?since=yesterday", 400, "`since` cannot be 'yesterday'"),
        ("/views/view/events?since=7", 400, "`since`"),
        *((f"/views/view/changes?limit={bad}", 400, "`limit`") for bad in (0, -1, 1.5, "x", 10_001)),
        *((f"/views/view/changes?wait={bad}", 400, "`wait`") for bad in (-1, "nan", "1h", "9" * 400)),
        *((f"/views/view/events?max_bytes={bad}", 400, "`max_bytes`") for bad in (0, "8MB", 8_000_001)),
        ("/views/view/changes?partition=a", 403, "not of that partition"),
        ("/views/view/changes?sinse=0", 400, "no parameter 'sinse'"),
        ("/views/view/events?wait=1", 400, "no parameter 'wait'"),
        *((f"/views/nope{route}", 404, "no view 'nope'") for route in ("", "/changes", "/events")),
        ("/views/%00%ff", 404, "no view"),
        *((f"/views/whole/{route}", 409, "generations") for route in ("changes", "events")),
        ("/elsewhere", 404, "Nothing is served"),
    ]:
        response = await http.get(path)
        assert (response.status_code, cause in response.json()["error"]) == (status, True), path
    assert (await http.get("/views/view/events", headers={"Last-Event-ID": "x"})).status_code == 400
    assert (await http.delete("/views/view")).status_code == 405
    assert (await changes(http, since="", limit="", wait="")).reset


async def test_a_long_poll_returns_with_the_next_change_or_empty_on_time(harness, http, db):
    await db.orders.insert_many([{"customer": name, "amount": 1} for name in "abc"])
    await harness.check(await harness.declare(TOTALS))
    now = await changes(http, since="now")
    assert (now.changed, now.reset) == ([], False)

    poll = asyncio.create_task(changes(http, since=now.version, wait="5m"))
    await until_someone_follows()
    assert not poll.done()
    await db.orders.insert_one({"customer": "a", "amount": 2})
    page = await poll
    assert [row.value for row in page.changed] == [{"_id": "a", "total": 3}]

    quiet = await changes(http, since=page.version, wait="50ms")
    assert (quiet.version, quiet.changed, quiet.reset) == (page.version, [], False)


async def test_a_long_poll_that_is_abandoned_frees_its_change_stream(harness, http):
    await harness.check(await harness.declare(TOTALS))
    poll = asyncio.create_task(changes(http, since="now", wait=300))
    await until_someone_follows()
    poll.cancel()

    async def freed():
        return not followers()

    assert await eventually(freed)


async def test_a_database_that_hangs_is_reported_as_unavailable(http, client, db, monkeypatch):
    monkeypatch.setattr(endpoints, "PATIENCE", 0.05)
    blocked = {"blockConnection": True, "blockTimeMS": 1000, "namespace": f"{db.name}.materializer.views"}
    async with fail_command(client, "aggregate", **blocked):
        response = await http.get("/views")
    assert (response.status_code, response.json()["error_code"]) == (503, "database_unavailable")
