import pytest
from bson import Int64
from playwright.async_api import expect

from materializer import Materializer
from tests.support.harness import PATIENCE
from tests.web.site import TOTALS, chromium, listening

MARKUP = "<img src=x onerror=document.title=1></td><b class=made>&amp;</b>"


@pytest.fixture
async def page():
    """Fails the test if a script throws, or the Content-Security-Policy has to stop something."""
    async with chromium() as browser:
        page, faults = await browser.new_page(viewport={"width": 1400, "height": 900}), []
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        yield page
    assert not faults


async def test_with_a_token_rows_change_live_and_markup_stays_text(harness, daemon, db, page):
    await db.orders.insert_many([{"customer": "ada", "amount": 1}, {"customer": "bo", "amount": 2}])
    await harness.check(await harness.declare(TOTALS, name="totals"))
    marked = [{"$set": {MARKUP.replace(".", ""): MARKUP, "long": Int64(2**62 + 1)}}]
    await harness.check(await harness.declare(marked, name=MARKUP, source="totals", target="marked"))
    await db.materializer.views.insert_one({"_id": "..", "source": "orders", "pipeline": [], MARKUP: 1})
    requested = []
    page.on("request", lambda request: requested.append(request.url))

    async with listening(daemon, db, http_token="s3cret") as http:
        response = await page.goto(str(http.base_url))
        assert "default-src 'none'" in response.headers["content-security-policy"]
        await page.fill("#token", "wrong")
        await page.keyboard.press("Enter")
        await expect(page.locator("#trouble")).to_contain_text("refused")
        await page.fill("#token", "s3cret")
        await page.keyboard.press("Enter")

        await page.click("#views >> text=totals")
        cells = page.locator("#rows td")
        await expect(cells).to_have_text(["ada", "1", "bo", "2"])
        await db.orders.insert_one({"customer": "ada", "amount": 41})
        await db.orders.delete_one({"customer": "bo"})
        await expect(cells).to_have_text(["ada", "42"])
        await expect(page.locator("#pipeline")).to_contain_text('total: {$sum: "$amount"}')
        await expect(page.locator("#explanation")).to_contain_text("Why delta")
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


async def test_a_thousand_views_and_a_large_view_are_shown_in_part(harness, db, page):
    await db.orders.insert_many([{"_id": number, "note": "old"} for number in range(2500)])
    await harness.start()
    await harness.declare([], name="large")
    await harness.views.wait("large", timeout=PATIENCE)
    others = [{"_id": f"v{n:03}", "source": "orders", "pipeline": [], "queue": "other"} for n in range(999)]
    await db.materializer.views.insert_many(others)

    async with listening(Materializer(), db) as http:
        await page.goto(str(http.base_url))
        await expect(page.locator("#views-note")).to_contain_text("200 of 1,000 views")
        await expect(page.locator("#graph .node")).to_have_count(2)
        await expect(page.locator("#rows tbody tr")).to_have_count(100)
        await db.orders.update_one({"_id": 2400}, {"$set": {"note": "new"}})
        await expect(page.locator("#rows tbody tr").first.locator("td")).to_have_text(["2400", "new"])
        await expect(page.locator("#rows tbody tr")).to_have_count(100)

        await page.fill("#filter", "V998")
        await expect(page.locator("#views a")).to_have_text(["v998"])
