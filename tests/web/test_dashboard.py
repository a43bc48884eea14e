"""The dashboard in a real browser. The tests share it, and most share one daemon."""

import asyncio
import os
import re
import sys
import uuid
from contextlib import aclosing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import pytest_asyncio
from bson import Binary, Decimal128, Int64, ObjectId
from playwright.async_api import expect
from pymongo import AsyncMongoClient

from materializer import Materializer
from storage import DocumentStorage
from tests.daemon.samples import show_as_building
from tests.docs.test_manual import BLOCK, ROOT
from tests.support.clock import ManualClock
from tests.support.harness import PATIENCE, Harness, eventually
from tests.web.site import TOTALS, chromium, listening
from tests.web.tenants import SECRET, token

pytestmark = pytest.mark.asyncio(loop_scope="module")
shared = pytest_asyncio.fixture(scope="module", loop_scope="module")
each = pytest_asyncio.fixture(loop_scope="module")

MARKUP = "<img src=x onerror=document.title=1></td><b class=made>&amp;</b>"
PHONE = {"width": 375, "height": 667}


@shared
async def browser():
    async with chromium() as browser:
        yield browser


@shared
async def site(server):
    async with AsyncMongoClient(server.uri) as client:
        harness = Harness(server.uri, client[f"test_{uuid.uuid4().hex[:12]}"])
        await harness.start()
        yield harness
        await harness.stop()
        await client.drop_database(harness.db)


@each
async def harness(site):
    yield site
    await site.db.materializer.views.delete_many({})


@each
async def page(browser):
    """Fails the test if a script throws, or the Content-Security-Policy has to stop something."""
    context, faults = await browser.new_context(viewport={"width": 1400, "height": 900}), []
    context.on("weberror", lambda event: faults.append(event.error))
    context.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    yield await context.new_page()
    await context.close()
    assert not faults


def serving(harness, clock=None, **settings):
    return listening(Materializer(), harness.db, clock, **{"uri": harness.uri, **settings})


async def built(harness, name, pipeline, **fields):
    await harness.declare(pipeline, name=name, **fields)
    await harness.views.wait(name, timeout=PATIENCE)


async def shell(text, **options):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    env |= {"NO_PROXY": "127.0.0.1", **options.pop("env", {})}
    process = await asyncio.create_subprocess_exec(
        "sh", "-ec", text, env=env, stdout=asyncio.subprocess.PIPE, **options
    )
    printed = (await process.communicate())[0].decode()
    assert process.returncode == 0
    return printed


@pytest.mark.soak
async def test_an_empty_database_offers_a_first_view_that_works_as_copied(harness, page, tmp_path):
    await harness.db["a name: it's odd"].insert_many([{}, {}])
    async with serving(
        harness, uri="mongodb://me:s3cret@db:1/shop?tlsCertificateKeyFilePassword=s3cret&tls=true"
    ) as http:
        assert (
            "='mongodb://USER:PASSWORD@db:1/shop?tls=true'\n"
            in (await http.get("/first-view")).json()["command"]
        )

    async with serving(harness) as http:
        await page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        await page.goto(str(http.base_url))
        await expect(page.locator("#start")).to_contain_text("first_view.yaml")
        copied = []
        for button in await page.locator("#start button").all():
            await button.click()
            await expect(button).to_have_text("Copied")
            copied.append(await page.evaluate("navigator.clipboard.readText()"))
        (tmp_path / "first_view.yaml").write_text(copied[0])
        await shell(copied[1], cwd=tmp_path)
        await expect(page.locator("#rows td")).to_have_text(["2"])
        await expect(page.locator("#start")).to_be_hidden()


@pytest.mark.soak
async def test_the_list_and_the_detail_show_the_phase_of_a_build(harness, page):
    await built(harness, "phased", TOTALS)
    await show_as_building(harness, "phased", 0.42, "catching_up")
    async with serving(harness) as http:
        assert (await http.get("/views/phased")).json()["phase"] == "catching_up"
        await page.goto(str(http.base_url))
        await page.click("#views >> text=phased")
        for place in ("#views .chosen .state", "#state"):
            await expect(page.locator(place)).to_have_text("building 42% (catching up)")


async def test_with_a_token_rows_change_live_and_markup_stays_text(harness, page):
    db = harness.db
    await db.orders.insert_many([{"customer": "ada", "amount": 1}, {"customer": "bo", "amount": 2}])
    await built(harness, "order_totals", TOTALS)
    marked = [{"$set": {MARKUP.replace(".", ""): MARKUP, "long": Int64(2**62 + 1)}}]
    await built(harness, MARKUP, marked, source="order_totals", target="marked")
    await db.materializer.views.insert_one({"_id": "..", "source": "orders", "pipeline": [], MARKUP: 1})
    requested = []
    page.on("request", lambda request: requested.append(request.url))

    async with serving(harness, http_token="s3cret", jwt_secret=SECRET) as http:
        response = await page.goto(str(http.base_url))
        assert "default-src 'none'" in response.headers["content-security-policy"]
        for wrong in ("wrong", token()):
            await page.fill("#token", wrong)
            await page.keyboard.press("Enter")
            await expect(page.locator("#token")).to_be_visible()
            await expect(page.locator("#trouble")).to_contain_text("refused")
        await page.fill("#token", "s3cret")
        await page.keyboard.press("Enter")

        await page.click("#views >> text=order_totals")
        cells = page.locator("#rows td")
        await expect(cells).to_have_text(["ada", "1", "bo", "2"])
        await db.orders.insert_one({"customer": "ada", "amount": 41})
        await db.orders.delete_one({"customer": "bo"})
        await expect(cells).to_have_text(["ada", "42"])
        await expect(page.locator("#pipeline")).to_contain_text('total: {$sum: "$amount"}')
        await expect(page.locator("#explanation")).to_contain_text("Why delta")
        await expect(page.locator("#printed-plan")).to_contain_text("1. Scan orders")
        await expect(page.locator("#plan .operation")).to_have_text(["1. Scan orders", "2. Accumulate"])
        await expect(page.locator("#plan .spent").first).to_have_text(re.compile(r"s\s·\s[1-9]\d*\sdocument"))
        await expect(page.locator("#plan .edge")).to_have_count(1)
        await expect(page.locator("#graph .edge")).to_have_count(2)
        await expect(page.locator("#plot polyline")).to_have_count(2)

        await page.locator("#views a").get_by_text(MARKUP, exact=True).click()
        await expect(page.locator("#name")).to_have_text(MARKUP)
        await expect(cells).to_have_text(["ada", "42", MARKUP, str(2**62 + 1)])
        await expect(page.locator("#rows th").nth(2)).to_have_text(MARKUP.replace(".", ""))
        await expect(page.locator("#pipeline")).to_contain_text(MARKUP)
        await expect(page.locator("#graph .chosen title")).to_have_text(MARKUP)
        assert await page.locator("main img, .made").count() == 0

        await page.locator("#views a").get_by_text("..", exact=True).click()
        await expect(page.locator("#error")).to_contain_text(MARKUP)
        await expect(page.locator("#explanation")).to_contain_text("no plan")
        assert await page.locator("main img, .made").count() == 0

    await expect(page.locator("#connection")).to_have_text("out of date")
    assert all(url.startswith(str(http.base_url)) and "s3cret" not in url for url in requested)

    (_, _, command), (_, _, output) = BLOCK.findall((ROOT / "docs/how-to/dashboard.md").read_text())
    async with serving(harness) as http:
        assert await shell(command, env={"DAEMON": str(http.base_url)}) == output.strip()


@pytest.mark.soak
async def test_an_operator_finds_values_failures_consumers_and_past_lag(harness, page):
    db, clock, identity = harness.db, ManualClock(), ObjectId()
    code = uuid.UUID("12345678-9abc-4ef0-8234-56789abcdef0")
    values = {
        "born": datetime(1965, 3, 4),
        "code": Binary.from_uuid(code),
        "none": None,
        "word": "null",
        "2024": 1,
    }
    wide = {f"f{number}": number for number in range(45)} | {"essay": "x" * 300 + "the end"}
    await db.people.insert_many(
        [{"_id": identity, **values, "n": "1", **wide}, {"_id": 7, "n": "twelve", "by": MARKUP}]
    )
    pipeline = [{"$set": {"n": {"$toInt": "$n"}}}, {"$sort": {"n": 1, "2024": -1}}]
    await built(harness, "persons", pipeline, source="people", on_error="skip")
    await built(harness, "by_word", [{"$count": "n"}], source="people", partition_by="word")
    await built(harness, "heads", [{"$count": "n"}], source="people", form="generations")
    async with aclosing(DocumentStorage(db, "persons").consume(MARKUP)) as pages:
        await anext(pages)

    async def is_asleep():
        return clock.deadlines

    async with serving(harness, clock) as http:
        for _ in range(3):
            clock.advance(200)
            await eventually(is_asleep)
        await page.clock.install()
        await page.goto(f"{http.base_url}/#view=persons")
        await expect(page.locator("#plot")).to_contain_text("min ago")
        await expect(page.locator("#rows td:nth-child(-n+6)")).to_have_text(
            [f'ObjectId("{identity}")', "1965-03-04T00:00:00Z", f'UUID("{code}")', "null", '"null"', "1"]
        )
        await expect(page.locator("#rows th").nth(5)).to_have_text("2024")
        await expect(page.locator("#pipeline")).to_contain_text('{$sort: {n: 1, "2024": -1}}')
        await expect(page.locator("#columns-note")).to_contain_text("13 more fields")
        await page.locator("#rows td").first.click()
        await expect(page.locator("#row-value")).to_contain_text(f'f44: 44,\n  essay: "{wide["essay"]}"')
        await page.keyboard.press("Escape")

        await expect(page.locator("#failures summary")).to_contain_text("document 7 of people")
        await expect(page.locator("#failures pre")).to_contain_text(f'n: "twelve", by: "{MARKUP}"')
        await expect(page.locator("#consumers td:nth-child(-n+3)")).to_have_text([MARKUP, "not running", "1"])
        assert await page.locator("main img, .made").count() == 0
        await db.people.update_one({"_id": 7}, {"$set": {"n": "12"}})
        await expect(page.locator("#failures")).to_be_hidden()

        async def keys(view="persons", **query):
            return [
                row["key"] for row in (await http.get(f"/views/{view}/rows", params=query)).json()["rows"]
            ]

        for spelling in (identity, f' ObjectId("{identity}")', f'{{"$oid": "{identity}"}}'):
            assert await keys(key=str(spelling)) == [f'{{"$oid":"{identity}"}}']
        assert [await keys(key=text) for text in ("7.0", "8", "]{", "/*", "\0", "1" * 5000)] == [["7"]] + [
            []
        ] * 5
        assert len(await keys("heads")) == 1
        assert (await http.get("/views/persons/rows?offset=-1")).json()["error_code"] == "bad_parameter"

        await page.click("#views >> text=by_word")
        await expect(page.locator("#rows-note")).to_have_text("Choose a tenant.")
        await page.get_by_label("Partition").fill("null")
        await page.keyboard.press("Enter")
        await expect(page.locator("#rows td")).to_have_text(["1"])

        await harness.views.remove("by_word")
        await expect(page.locator("#missing")).to_contain_text('There is no view "by_word"')

        held = asyncio.Queue()
        await page.route("**/views", held.put)
        await held.get()
        await page.clock.fast_forward(3000)
        assert await page.text_content("#connection") == "out of date"


@pytest.mark.soak
async def test_any_row_of_any_view_is_a_few_keys_away_also_on_a_phone(harness, page):
    db = harness.db
    await db.notes.insert_many([{"_id": number, "note": "old"} for number in range(1, 2501)])
    await built(harness, "v9", [], source="notes")
    await db.notes.update_one({"_id": 1234}, {"$set": {"note": "new"}})
    others = [{"_id": f"v{n}", "source": "notes", "pipeline": [], "queue": "other"} for n in range(10, 1009)]
    await db.materializer.views.insert_many(others)
    first = page.locator("#rows tbody tr").first.locator("td")

    async with serving(harness) as http:
        await page.set_viewport_size(PHONE)
        await page.goto(str(http.base_url))
        await expect(page.locator("#views-pager")).to_contain_text("to 200 of 1,000")
        await expect(page.locator("#graph .node")).to_have_count(2)
        await page.locator("#views-pager").get_by_label("Next").click()
        await expect(page.locator("#views-pager")).to_contain_text("to 400 of 1,000")

        await page.keyboard.press("/")
        await page.keyboard.type("v9")
        for key in ("ArrowDown", "ArrowDown", "ArrowUp", "Enter"):
            await page.keyboard.press(key)
        await expect(page.locator("#name")).to_have_text("v9")
        await expect(page.locator("#name")).to_be_focused()
        await expect(first).to_have_text(["1234", "new"])
        await expect(first.first).to_be_in_viewport()
        assert await page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]

        await page.keyboard.press("Tab")
        await page.keyboard.type("2321\n")
        await expect(page.locator("#rows td")).to_have_text(["2321", "old"])
        for key in ("Tab", "Tab", "Tab", "Enter"):
            await page.keyboard.press(key)
        await expect(page.locator("#row-key")).to_have_text("Row 2321")
        await page.keyboard.press("Escape")

        await page.get_by_label("Key", exact=True).clear()
        await page.get_by_label("Order").select_option("key")
        await expect(first).to_have_text(["1", "old"])
        await page.fill("#rows-pager input", "2321")
        await page.keyboard.press("Enter")
        await expect(first).to_have_text(["2321", "old"])
        await page.locator("#rows-pager").get_by_label("Next").click()
        await expect(page.locator("#rows tbody tr")).to_have_count(80)
        await page.click("#back")
        await expect(page.locator("#filter")).to_be_in_viewport()


@pytest.mark.soak
async def test_more_tabs_than_a_browser_has_connections_all_stay_live(harness, page):
    await built(harness, "tabs", [], source="pings")
    async with serving(harness) as http:
        tabs = [await page.context.new_page() for _ in range(8)]
        for tab in tabs:
            await tab.goto(str(http.base_url))
            await expect(tab.locator("#rows-note")).to_have_text("It has no rows.")
        await harness.db.pings.insert_one({"_id": "ping"})
        for tab in tabs:
            await expect(tab.locator("#rows td")).to_have_text(["ping"])
            await expect(tab.locator("#connection")).to_have_text("live")


async def test_what_is_wrong_is_marked_counted_and_first_and_what_is_busy_is_named(harness, page):
    db, today = harness.db, datetime.now(UTC)
    await db.codes.insert_many([{"_id": "fine", "org": "a", "n": "1"}, {"_id": "bad", "org": "b", "n": "x"}])
    await db.uses.create_index("at", expireAfterSeconds=8 * 86400)
    await db.uses.insert_many({"at": today - timedelta(days=age)} for age in (0, 5, 7.99))
    numbers, daily = [{"$set": {"n": {"$toInt": "$n"}}}], {"$dateTrunc": {"date": "$at", "unit": "day"}}
    ranked = [{"$match": {"n": "1"}}, {"$sortByCount": "$org"}, {"$limit": 3}]
    crm = db.client[f"{db.name}_crm"]
    await crm.codes.insert_one({"org": "a", "n": "1"})
    await built(harness, "a_fine", ranked, source="codes", source_database=crm.name, together="screen")
    await built(harness, "b_skips", numbers, source="codes", on_error="skip")
    await built(harness, "c_stopped", numbers, source="codes", partition_by="org")
    freeze = {"field": "_id", "after": "3d"}
    await built(harness, "d_late", [{"$sortByCount": daily}], source="uses", freeze=freeze)
    await db.uses.insert_one({"_id": "straggler", "at": today - timedelta(days=5)})
    await harness.declare([], name="e_unserved", source="codes", queue="nobody's")

    async def as_if_busy(route):
        answer = await (await route.fetch()).json()
        assert answer["views"][0]["load"] > 0
        answer["views"][0] |= {"load": 0.42}
        await route.fulfill(json=answer)

    async with serving(harness) as http:
        await page.route("**/views", as_if_busy)
        await page.goto(str(http.base_url))
        await expect(page.locator("#views a")).to_have_text(
            "e_unserved b_skips c_stopped d_late a_fine".split()
        )
        await expect(page.locator("#views small.flawed:visible")).to_have_text(
            ["skips 1", "1 tenant stopped", "1 late"]
        )
        await expect(page.locator("#views .state.ok")).to_have_count(1)
        for counted in (
            "1 ok",
            "1 skipping",
            "1 with stopped tenants",
            "1 with late documents",
            "1 unserved",
        ):
            await expect(page.locator("#totals")).to_contain_text(counted)
        await expect(page.locator("#busiest")).to_have_text("busiest: a_fine 42%")
        await page.click("#by-load")
        await expect(page.locator("#views tr").first).to_contain_text(f"from {crm.name} · together: screen")
        await expect(page.locator("#views .load").first).to_have_text("42%")
        await expect(page.locator("#facts")).to_contain_text(
            re.compile(f"Source database{crm.name}.*Togetherscreen")
        )
        await expect(page.locator("#graph")).to_contain_text(f"{crm.name}.codes")
        await expect(page.locator("#plan .stages")).to_have_text(["$match", "$group $sort", "$limit"])

        await page.click("#views >> text=e_unserved")
        await expect(page.locator("#advice")).to_contain_text("No running daemon holds this view")
        await page.click("#views >> text=d_late")
        await expect(page.locator("#failures summary")).to_contain_text(
            re.compile('late document "straggler" of uses.*materializer refresh --thaw')
        )
        await expect(page.locator("#failures pre")).to_contain_text("at: ISODate")
        await expect(page.locator("#facts")).to_contain_text(
            re.compile(r"Partly expired when built\d{4}-\d\d-\d\d")
        )

        await page.route("**/failures?*", lambda route: route.abort())
        await page.click("#views >> text=b_skips")
        await expect(page.locator("#failures-note")).to_contain_text("does not answer")
        await expect(page.locator("#failure-list")).to_be_empty()
        await page.unroute_all(behavior="ignoreErrors")
    await harness.views.remove("a_fine")
    await db.client.drop_database(crm)


@pytest.mark.soak
async def test_into_is_shown_with_its_database_and_the_documents_that_refuse(harness, page):
    db, crm = harness.db, harness.db.client[f"{harness.db.name}_sales"]
    await crm.create_collection("clients", validator={"total": {"$not": {"$gt": 5}}})
    for each in (db, crm):
        await each.clients.insert_one({"_id": "ada", "home": each.name})
        await each.deals.insert_one({"customer": "ada", "amount": 1})
    kept = {"source": "deals", "into": {"collection": "clients"}}
    await built(harness, "far", TOTALS, source_database=crm.name, **kept)
    await built(harness, "a_near", TOTALS, **kept)
    async with serving(harness) as http:
        await page.goto(str(http.base_url))
        await expect(page.locator("#views td:first-child small")).to_have_text(
            ["into clients", f"from {crm.name} · into clients"]
        )
        await expect(page.locator("#facts")).to_contain_text("Intoclients")
        drawn = await page.locator("#graph .collection title").all_text_contents()
        assert sorted(drawn) == ["clients", "deals", f"{crm.name}.clients", f"{crm.name}.deals"]

        await crm.deals.insert_one({"customer": "ada", "amount": 9})
        await expect(page.locator("#views a")).to_have_text(["far", "a_near"], timeout=PATIENCE * 1000)
        await expect(page.locator("#views .state.ok")).to_have_count(1)
        await page.click("#views >> text=far")
        await expect(page.locator("#failures summary")).to_contain_text('document "ada" of clients')
        await expect(page.locator("#failures pre")).to_contain_text(crm.name)
    await harness.views.remove("far")
    await db.client.drop_database(crm)


@pytest.mark.soak
async def test_a_failing_document_is_read_from_the_database_that_has_it(harness):
    db, far = harness.db, harness.db.client[f"{harness.db.name}_far"]
    for each in (db, far):
        await each.memos.insert_one({"_id": 1, "home": each.name})
    failing = [{"$set": {"home": {"$toInt": "$home"}}}]
    await built(harness, "near_notes", [], source="memos")
    for name, source in (("of_far", "memos"), ("of_view", "near_notes")):
        await built(harness, name, failing, source=source, source_database=far.name, on_error="skip")
    async with serving(harness) as http:
        for name, home in (("of_far", far.name), ("of_view", db.name)):
            [failure] = (await http.get(f"/views/{name}/failures")).json()["failures"]
            assert home in failure["document"].values(), failure
            await harness.views.remove(name)
    await db.client.drop_database(far)


async def test_a_tenant_is_chosen_in_any_spelling_and_a_stopped_one_is_marked(harness, page):
    oid, code = ObjectId(), uuid.uuid4()
    tenants = {"oid": oid, "uuid": Binary.from_uuid(code), "five": 5, "text": "5", "dime": Decimal128("0.1")}
    await harness.db.seats.insert_many({"_id": name, "org": org, "n": "1"} for name, org in tenants.items())
    await built(
        harness, "seated", [{"$project": {"n": {"$toInt": "$n"}}}], source="seats", partition_by="org"
    )
    await harness.db.seats.update_one({"_id": "uuid"}, {"$set": {"n": "x"}})
    spelled = {"uuid": f'UUID("{code}")', "dime": 'Decimal128("0.1")', "five": "5", "text": '"5"'}
    first, field = page.locator("#rows td").first, page.get_by_label("Partition")
    await harness.views.wait("seated", timeout=PATIENCE)

    async with serving(harness) as http:
        await page.goto(f"{http.base_url}/#view=seated")
        await expect(page.locator("#error")).to_contain_text(f"UUID('{code}')")
        await expect(page.locator("#tenants button").first).to_have_text(f"{spelled['uuid']} (stopped)")
        for place, name in enumerate(spelled):
            await page.locator("#tenants button").nth(place).click()
            await expect(first).to_have_text(name)
            await expect(field).to_have_value(spelled[name])
            await expect(page.locator("#rows-warning:visible")).to_have_text(
                [re.compile("stopped this")] * (not place)
            )
        await expect(page.locator("#plan .stages").first).to_have_text("$project")
        await field.fill(str(oid)[-9:].upper())
        await expect(page.locator("#tenants button")).to_have_text([f'ObjectId("{oid}")'])
        for typed, name in [(f'ObjectId("{oid}")', "oid"), (str(code), "uuid"), (str(oid), "oid")]:
            await field.fill(typed)
            await field.press("Enter")
            await expect(first).to_have_text(name)
        rows = await http.get("/views/seated/rows", params={"partition": f"ObjectId('{oid}')"})
        assert [row["key"] for row in rows.json()["rows"]] == ["oid"]


@pytest.mark.soak
async def test_find_gives_every_row_with_that_id_and_an_open_row_keeps_up(harness, page):
    db = harness.db
    await db.parts.insert_many(
        [{"_id": Decimal128("1.10"), "sku": "a", "tags": [1, 2, 3]}, {"_id": 7, "sku": "b", "tags": [1]}]
    )
    await built(harness, "by_sku", [], source="parts", key_fields=["sku"])
    await built(harness, "tagged", [{"$unwind": "$tags"}], source="parts")
    lines = page.locator("#rows tbody tr")

    async def find(text):
        await page.get_by_label("Key", exact=True).fill(text)
        await page.keyboard.press("Enter")

    async with serving(harness) as http:
        await page.goto(f"{http.base_url}/#view=tagged")
        await expect(lines).to_have_count(4)
        await find("1.10")
        await expect(lines).to_have_text(["1.10a1", "1.10a2", "1.10a3"])
        await page.click("#views >> text=by_sku")
        await expect(lines).to_have_count(2)
        await find("7")
        await expect(lines).to_have_text(["7b[1]"])

        await find("")
        await page.get_by_label("Order").select_option("changed")
        await expect(lines).to_have_count(2)
        await (last := lines.last).focus()
        sku = await last.locator("td").nth(1).text_content()
        await db.parts.update_one({"sku": sku}, {"$set": {"note": "moves up, with a new column"}})
        await expect(lines.first).to_contain_text("moves up")
        await expect(lines.first).to_be_focused()
        await page.keyboard.press("Enter")
        await db.parts.update_one({"sku": sku}, {"$set": {"note": "while open"}})
        await expect(page.locator("#row-value")).to_contain_text("while open")
        await db.parts.delete_one({"sku": sku})
        await expect(page.locator("#row-note")).to_have_text("This row has been deleted.")


@pytest.mark.soak
async def test_a_phone_shows_the_ends_of_names_and_keeps_the_warning_in_sight(harness, page):
    names = [f"revenue_by_customer_and_region_for_the_quarter_{number}" for number in (1, 2)]
    for name in names:
        await harness.declare([], name=name, queue="nobody's")
    await page.set_viewport_size(PHONE)
    async with serving(harness) as http:
        await page.goto(str(http.base_url))
        await expect(page.locator("#views a")).to_have_text(names)
        is_whole = "(cells) => cells.map((cell) => cell.scrollWidth <= cell.clientWidth)"
        assert await page.locator("#views td:first-child, html").evaluate_all(is_whole) == [True] * 3
        await expect(page.locator("#graph a text")).to_have_text([re.compile("_1$"), re.compile("_2$")])
        await expect(page.locator("#graph a").first).to_be_in_viewport(ratio=1)
        await page.click(f"#views >> text={names[0]}")
    await expect(page.locator("#trouble")).to_be_visible()
    await page.locator("#plot").scroll_into_view_if_needed()
    await expect(page.locator("#name")).not_to_be_in_viewport()
    await expect(page.locator("#trouble")).to_be_in_viewport()
