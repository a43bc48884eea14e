from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest
from playwright.async_api import expect

from tests.web.site import TOTALS, chromium, listening


@pytest.fixture
def origin():
    """Serves the examples, as `python -m http.server` does."""
    files = partial(SimpleHTTPRequestHandler, directory=Path(__file__).parents[2] / "examples")
    with ThreadingHTTPServer(("127.0.0.1", 0), files) as server:
        Thread(target=server.serve_forever, args=[0.05]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.soak
async def test_the_page_follows_a_view_across_a_restart_of_the_listener(harness, db, origin):
    await db.orders.insert_one({"customer": "a", "amount": 1})
    daemon = await harness.start()
    await harness.check(copy := await harness.declare(TOTALS))

    async with chromium() as browser:
        page = await browser.new_page()
        cells = page.locator("td")
        async with listening(daemon, db, allowed_origins=origin) as http:
            address = f"127.0.0.1:{http.base_url.port}"
            await page.goto(f"{origin}/live_page.html?port={http.base_url.port}&view=view")
            await expect(cells).to_have_text(["a", '{"_id":"a","total":1}'])
            await db.orders.insert_one({"customer": "a", "amount": 2})
            await expect(cells).to_have_text(["a", '{"_id":"a","total":3}'])

        await expect(page.locator("#connection")).to_contain_text("stale")
        await (other := await browser.new_page()).goto(page.url)
        await expect(other.locator("#connection")).to_contain_text("cannot be loaded")
        await db.orders.update_many({}, {"$set": {"customer": "<i>b</i>"}})
        await harness.check(copy)
        async with listening(daemon, db, allowed_origins=origin, http=address):
            await expect(cells).to_have_text(["<i>b</i>", '{"_id":"<i>b</i>","total":3}'])
