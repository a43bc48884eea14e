"""As users of two tenants, with tokens that are signed with a shared secret."""

import asyncio
import resource
import time
from contextlib import AsyncExitStack
from uuid import uuid4

import pytest
import pytest_asyncio
from bson import Binary, Int64, ObjectId
from structlog.testing import capture_logs

from materializer.web import feed_endpoints
from tests.daemon.gates import gate
from tests.support.clock import ManualClock
from tests.support.failpoints import fail_command
from tests.support.harness import PATIENCE, eventually
from tests.web.site import events, listening, page_of
from tests.web.tenants import SECRET, bearer, token

pytestmark = pytest.mark.asyncio(loop_scope="module")

OPERATOR = bearer("s3cret")
BY_ORG = {"claim": "org"}


def listening_to(shop, **settings):
    return listening(shop.daemons[0], shop.db, jwt_secret=SECRET, **settings)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def http(shop):
    async with listening_to(shop, http_token="s3cret") as http:
        yield http


async def answer(http, view, headers, **params):
    """The keys of a page's rows, or else the status and the code of the refusal."""
    response = await http.get(f"/views/{view}/changes", headers=headers, params=params)
    if response.is_success:
        return [row.key for row in page_of(response.text).changed]
    streamed = await http.get(f"/views/{view}/events", headers=headers, params=params)
    assert (streamed.status_code, streamed.text) == (response.status_code, response.text)
    return response.status_code, response.json()["error_code"]


async def test_a_token_opens_its_own_tenant_and_no_other(http):
    assert await answer(http, "acme", bearer()) == ["acme's customer"]
    assert await answer(http, "acme", bearer(sub=7), partition="acme") == ["acme's customer"]
    assert await answer(http, "globex", bearer(org="globex")) == ["globex's customer"]
    for view, params in [("globex", {}), ("globex", {"partition": "globex"}), ("acme", {"partition": "x"})]:
        assert await answer(http, view, bearer(), **params) == (403, "wrong_partition")
    assert await answer(http, "acme", bearer(), name="globex") == (403, "wrong_partition")
    assert await answer(http, "acme", bearer(org="ACME")) == (403, "wrong_partition")


async def test_a_list_claim_allows_each_of_its_values(http):
    both = bearer(org=["acme", "globex"])
    assert await answer(http, "globex", both, partition="globex") == ["globex's customer"]
    assert await answer(http, "globex", both) == (400, "bad_parameter")
    assert await answer(http, "globex", both, partition="acme") == (403, "wrong_partition")
    assert await answer(http, "acme", bearer(org=["acme"])) == ["acme's customer"]


async def test_a_missing_or_ill_typed_claim_is_refused(http):
    for claim in (None, True, 1.5, 2**63, {"$ne": ""}, [], [["acme"]], ["acme", None], "\ud800"):
        assert await answer(http, "acme", bearer(org=claim)) == (403, "bad_claim"), claim


async def test_a_claim_is_converted_as_the_view_says(shop, http):
    oid, uuid, long = ObjectId(), uuid4(), 2**62 + 1
    for kind, partition, claim, other in [
        ("objectId", oid, str(oid), str(ObjectId())),
        ("uuid", Binary.from_uuid(uuid), str(uuid).upper(), str(uuid4())),
        ("long", Int64(long), str(long), long - 1),
        (None, 5, 5, "5"),
    ]:
        await shop.sell(partition, "theirs")
        await shop.open_view(view := f"as_{kind}", partition, {**BY_ORG, "as": kind}, target="totals")
        assert await answer(http, view, bearer(org=claim)) == ["theirs"]
        assert await answer(http, view, bearer(org=[claim, other]), partition=claim) == ["theirs"]
        assert await answer(http, view, OPERATOR, partition=claim) == ["theirs"]
        assert await answer(http, view, bearer(org=other)) == (403, "wrong_partition")
        if kind:
            assert await answer(http, view, bearer()) == (403, "bad_claim")
            assert await answer(http, view, bearer(org=claim), partition="x") == (400, "bad_parameter")


async def test_a_view_without_readers_looks_as_if_it_did_not_exist(shop, http):
    async def seen():
        response = await http.get("/views/private/changes?partition=acme", headers=bearer())
        return response.status_code, response.text

    absent = await seen()
    assert absent[0] == 404
    view = {"source": "orders", "pipeline": [], "queue": "nobody's"}
    for fields in [
        {},
        {"partition": "acme"},
        {"partition": "acme", "readers": "any"},
        {"partition": "acme", "readers": {"claims": "org"}},
        {"partition_by": "tenant", "readers": "any"},
        {"form": "generations", "readers": "any"},
    ]:
        await shop.db.materializer.views.replace_one({"_id": "private"}, view | fields, upsert=True)
        await eventually(lambda: shop.views.status("private"))
        assert await seen() == absent, fields


async def test_any_opens_a_view_to_every_valid_token(shop, http):
    await shop.db.rates.insert_one({"_id": "usd"})
    await shop.open_view("public", None, "any", pipeline=[], source="rates")
    assert await answer(http, "public", bearer(org=None)) == ["usd"]
    assert await answer(http, "public", bearer(), partition="acme") == (403, "wrong_partition")
    assert await answer(http, "public", {}) == (401, "unauthorized")


async def test_the_rows_of_an_earlier_definition_go_to_no_other_tenant(shop, http):
    await shop.open_view("moving", "acme", BY_ORG)
    for readers, partition in [(BY_ORG, "globex"), ("any", None)]:
        await shop.declare([], name="moving", readers=readers, partition=partition, queue="nobody's")
        assert await answer(http, "moving", bearer(org="globex")) == []
        assert await answer(http, "moving", OPERATOR) == ["acme's customer"]


async def test_a_user_gets_no_other_route_and_the_operator_gets_all(http):
    for path in ("/views", "/views/acme", "/views/changes?name=acme", "/views/acme%2Fchanges", "/metrics"):
        assert (await http.get(path, headers=bearer())).json()["error_code"] == "operator_only"
    assert (await http.get("/views/acme", headers=OPERATOR)).status_code == 200
    for params in ({}, {"partition": "globex"}, {"partition": '"globex"'}):
        assert await answer(http, "globex", OPERATOR, **params) == ["globex's customer"]
    for other in ("acme", "null", '{"$oid": 1}', "9" * 30, "[" * 2000):
        assert await answer(http, "globex", OPERATOR, partition=other) == (403, "wrong_partition")


async def test_an_invalid_token_is_told_its_fault_and_loopback_is_not_open(shop, caplog, capsys):
    good = {"aud": "shop", "iss": "login"}
    async with listening_to(shop, jwt_audience="shop", jwt_issuer="login") as http:
        assert await answer(http, "acme", bearer(**good)) == ["acme's customer"]
        for options, fault in [
            ({"exp": int(time.time()) - 1}, "has expired"),
            ({"exp": None}, "no `exp`"),
            *(({"exp": odd}, "well-formed") for odd in ("soon", [1], float("inf"), float("nan"))),
            ({"nbf": int(time.time()) + 600}, "not valid yet"),
            ({"key": None, "algorithm": "none"}, "unsigned"),
            ({"key": SECRET.upper()}, "wrong signature"),
            ({"aud": "other"}, "another audience"),
            ({"aud": None}, "no `aud`"),
            ({"iss": "other"}, "another issuer"),
        ]:
            text = token(**good | options)
            response = await http.get("/views/acme/changes", headers=bearer(text))
            assert (response.status_code, fault in response.text) == (401, True), options
            assert text not in response.text + caplog.text + "".join(capsys.readouterr())
        for header in (b"", b"Bearer", b"Bearer a.b.c", b"Bearer \xff"):
            for path in ("/views", "/metrics", "/views/acme/events"):
                assert (await http.get(path, headers={"Authorization": header})).status_code == 401
        assert [(await http.get(path)).status_code for path in ("/", "/healthz")] == [200, 200]


async def test_a_failure_of_the_database_is_not_quoted_to_a_user(shop, http):
    async with fail_command(
        shop.db.client, "aggregate", namespace=f"{shop.db.name}.storage.logs", errorCode=13
    ):
        told = [await http.get("/views/acme/changes", headers=who) for who in (OPERATOR, bearer())]
    assert [(each.status_code, "failCommand" in each.text) for each in told] == [(503, True), (503, False)]


async def test_neither_versions_nor_messages_tell_of_another_tenant(shop, http):
    for tenant in ("quiet", "busy"):
        await shop.sell(tenant, "first")
        await shop.open_view(tenant, tenant, BY_ORG, target="totals")
    async with events(http, "/views/quiet/events", headers=bearer(org="quiet")) as stream:
        first = await stream.next()
        for number in range(3):
            await shop.sell("busy", f"secret {number}")
            await shop.views.wait("busy", timeout=PATIENCE)
        await shop.sell("quiet", "second")
        assert (await stream.next()).changed == [
            ("second", first.changed[0].seq + 1, {"_id": "second", "total": 1})
        ]

    theirs = page_of((await http.get("/views/busy/changes", headers=bearer(org="busy"))).text).version
    ours = [
        (await http.get("/views/quiet/changes", headers=bearer(org="quiet"), params={"since": since})).json()
        for since in (theirs, "")
    ]
    assert ours[0] == ours[1]


async def test_a_stream_and_a_long_poll_end_when_their_token_expires(shop):
    clock = ManualClock()

    async def timed(count):
        # The other deadlines are those of the samples of lag.
        return sum(590 <= due <= 600 or due > 1000 for due in clock.deadlines) == count

    async with (
        listening_to(shop, clock=clock) as http,
        events(http, "/views/acme/events", headers=bearer()) as short,
        events(http, "/views/acme/events", headers=bearer(exp=10**400)),
    ):
        await short.next()
        poll = asyncio.create_task(answer(http, "acme", bearer(), since="now", wait=300))
        await eventually(lambda: timed(3))
        clock.advance(500)
        assert await timed(3)
        clock.advance(100)
        assert (await short.next(), await poll) == (None, [])
        assert await timed(1)


@pytest.mark.parametrize("edit", [{"readers": None}, {"readers": {"claim": "team"}}, {"partition": "globex"}])
async def test_a_stream_ends_with_an_edit_that_closes_the_view_and_gets_nothing_later(shop, http, edit):
    await shop.open_view(name := uuid4().hex, name, BY_ORG)
    async with events(http, f"/views/{name}/events", headers=bearer(org=name, team=name)) as stream:
        await shop.sell(name, "before")
        while not (await stream.next()).changed:
            pass
        await shop.db.materializer.views.update_one({"_id": name}, {"$set": edit})
        await shop.sell(name, "after")
        assert await stream.next() is None


@pytest.mark.parametrize("is_taken_over", [False, True])
async def test_a_slow_read_gets_nothing_that_was_written_once_its_rows_were_closed(
    shop, http, monkeypatch, is_taken_over
):
    monkeypatch.setattr(feed_endpoints, "PATIENCE", PATIENCE)
    await shop.open_view(name := uuid4().hex, name, BY_ORG)
    if is_taken_over:  # no daemon moves it, so it has the old target until another view takes that
        await shop.db.materializer.views.update_one({"_id": name}, {"$set": {"target": "t", "queue": "none"}})
    with gate(feed_endpoints, "first_page", when=lambda _, location, *rest: location is not None) as held:
        reading = asyncio.create_task(http.get(f"/views/{name}/changes", headers=bearer(org=name)))
        await held.reached()
        private = f"{name} private" if is_taken_over else name
        await shop.open_view(private, name, None, target=name)
        await shop.sell(name, "secret")
        await shop.views.wait(private, timeout=PATIENCE)
    response = await reading
    assert (response.status_code, "secret" in response.text) == (200 if is_taken_over else 404, False)


async def test_a_stream_outlives_other_edits(shop, http):
    await shop.open_view("edited", "edited", BY_ORG)
    async with events(http, "/views/edited/events", headers=bearer(org="edited")) as stream:
        await stream.next()
        await shop.open_view("edited", "edited", BY_ORG, max_rows=10)
        await shop.sell("edited", "after")
        while not (page := await stream.next()).changed:
            pass
        assert (page.reset, page.changed[0].key) == (False, "after")


async def test_streams_are_limited_for_each_subject_and_in_all(shop):
    async with (
        listening_to(shop, max_streams=3, max_streams_per_subject=2) as http,
        AsyncExitStack() as stack,
    ):

        async def poll(**claims):
            response = await http.get("/views/acme/changes?since=now&wait=1ms", headers=bearer(**claims))
            return response.status_code

        def stream(**claims):
            return events(http, "/views/acme/events", headers=bearer(**claims))

        for _ in range(4):  # a refused request keeps no place
            assert await answer(http, "globex", bearer(), since="now") == (403, "wrong_partition")
        await stack.enter_async_context(stream(jti="one tab"))
        async with stream(jti="another"):
            assert (await poll(), await poll(sub="bo")) == (429, 200)
            await stack.enter_async_context(stream(sub="bo"))
            refused = await http.get("/views/acme/events", headers=bearer(sub="cy"))
            assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
            assert await answer(http, "acme", bearer()) == ["acme's customer"]

        async def has_room():
            return await poll() == 200

        assert await eventually(has_room)


async def test_streams_are_limited_by_the_files_that_the_process_may_open(shop):
    soft, hard = limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft, 600), hard))
    try:
        with capture_logs() as logged:
            async with listening_to(shop, max_streams=500):
                assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 1000
            async with listening_to(shop, max_streams=2**52):
                allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    (lowered,) = [entry["max_streams"] for entry in logged if entry["event"] == "max_streams_lowered"]
    assert allowed // 2 <= lowered < allowed
