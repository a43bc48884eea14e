"""A daemon with its listener, and the clients that tests point at it."""

import asyncio
import shutil
from contextlib import asynccontextmanager
from dataclasses import dataclass

import httpx
from bson import json_util
from playwright.async_api import async_playwright, expect

from materializer import Settings
from materializer.web import serving
from storage import Page, Row, Tombstone
from tests.support.harness import PATIENCE

TOTALS = [{"$group": {"_id": "$customer", "total": {"$sum": "$amount"}}}]


@asynccontextmanager
async def listening(daemon, db, clock=None, **settings):
    """An HTTP client of a new listener."""
    async with (
        serving(daemon, db, Settings(**{"http": "127.0.0.1:0", **settings}), clock=clock) as urls,
        client_of(urls[0]) as http,
    ):
        yield http


def client_of(url):
    return httpx.AsyncClient(base_url=url, timeout=PATIENCE, trust_env=False)


def page_of(text):
    body = json_util.loads(text)
    page = Page(
        body["version"],
        [Row(**row) for row in body["changed"]],
        [Tombstone(**tombstone) for tombstone in body["tombstones"]],
        body["reset"],
        body["has_more"],
        body["as_of"],
    )
    assert body["deleted"] == page.deleted
    return page


@dataclass
class Events:
    lines: object

    state: str | None = None

    async def next(self):
        """The next message's page, or None when the stream has ended."""
        fields = {}
        async for line in self.lines:
            name, _, value = line.partition(": ")
            fields[name] = value
            if not line and "data" in fields:
                page = page_of(fields["data"])
                self.state = json_util.loads(fields["data"])["state"]
                assert fields["id"] == page.version
                return page
        return None

    async def until(self, copy, holds):
        """Apply pages to the copy until its rows are as wanted, and give the pages."""
        pages = []
        while not (pages and holds(copy.rows)):
            pages.append(await asyncio.wait_for(self.next(), 2 * PATIENCE))
            await copy.apply(pages[-1])
        return pages


@asynccontextmanager
async def events(http, path="/views/view/events", **options):
    async with http.stream("GET", path, **options) as response:
        assert response.status_code == 200
        assert response.headers["content-type"].startswith("text/event-stream")
        lines = response.aiter_lines()
        yield Events(lines)
        await lines.aclose()


@asynccontextmanager
async def chromium():
    """The one on PATH, else Playwright's own."""
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]
    expect.set_options(timeout=PATIENCE * 1000)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=next(found, None), args=quiet)
        try:
            yield browser
        finally:
            await browser.close()
