import asyncio
import re
import signal
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.async_api import expect

from materializer.files import read_views
from tests.cli.conftest import spawn  # noqa: F401
from tests.daemon.samples import until
from tests.examples.firefox import firefox_window
from tests.examples.front import PREFIX, front
from tests.support.harness import eventually
from tests.web.site import chromium
from tests.web.tenants import SECRET

ROOT = Path(__file__).parents[2]
VIEWS = {each.definition["_id"]: each.definition for each in read_views(ROOT / "examples/tenants/views.yaml")}

# It notes the different sums after each change to the page, and the total whenever the button comes back.
WATCH = """() => {
  const totals = (view) => [...document.querySelectorAll(`#${view} td:last-child`)];
  const sum = (view) => totals(view).reduce((all, cell) => all + Number(cell.textContent), 0);
  const views = ["overall", "by_customer", "by_product", "by_seller", "by_size", "by_day"];
  const button = document.querySelector("#order button");
  const seen = (window.seen = { sums: [], whenEnabled: [] });
  new MutationObserver(() => seen.sums.push([...new Set(views.map(sum))]))
    .observe(document.querySelector("#views"), { childList: true, subtree: true });
  new MutationObserver(() => button.disabled || seen.whenEnabled.push(sum("overall")))
    .observe(button, { attributeFilter: ["disabled"] });
}"""


async def start_app(spawn, *options, **env):  # noqa: F811
    """Gives the process, the page's URL and the password."""
    env["PYTHONPATH"] = str(ROOT)
    app = spawn(ROOT / "examples/tenants/app.py", *options, program=[sys.executable], env=env)
    announced = await asyncio.to_thread(app.stdout.readline)
    return app, *re.fullmatch(r"Open (\S+) .* (\S+)\n", announced or app.stderr.read()).groups()


async def submit(page, form, **fields):
    for name, value in fields.items():
        await page.fill(f"#{form} [name={name}]", value)
    await page.click(f"#{form} button")


@asynccontextmanager
async def chromium_window():
    async with chromium() as browser:
        yield await browser.new_context()


async def texts(page, selector):
    return await page.evaluate(
        "(css) => [...document.querySelectorAll(css)].map((it) => it.textContent)", selector
    )


async def shows(page, selector, expected):
    async def matches():
        return await texts(page, selector) == expected

    with suppress(TimeoutError):
        await eventually(matches)
    assert await texts(page, selector) == expected, await texts(page, "#error, #connection")


async def shows_its_orders(page, db, org):
    """Every view on the page equals its pipeline over the tenant's orders, in order."""
    for name, view in VIEWS.items():
        rows = await (await db.orders.aggregate([{"$match": {"org": org}}, *view["pipeline"]])).to_list()
        fields = ("customer", "product", "amount") if name == "latest" else ("_id", "orders", "total")
        await shows(page, f"#{name} td", [str(row[each]) for row in rows for each in fields])
    await shows(page, "#connection", ["live"])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.mark.soak
@pytest.mark.parametrize("launch", [chromium_window, firefox_window])
async def test_two_tenants_screens_agree_behind_a_proxy_while_a_daemon_dies(spawn, uri, db, launch):  # noqa: F811
    place, daemons = ["--uri", uri, "--database", db.name], {}
    for port in (free_port(), free_port()):
        env = {"MATERIALIZER_JWT_SECRET": SECRET, "MATERIALIZER_LEASE": "3s"}
        daemons[port] = spawn(
            "run", *place, "--http", f"127.0.0.1:{port}", env=env, stderr=subprocess.DEVNULL
        )
    _, url, password = await start_app(spawn, *place, "--daemon", PREFIX, MATERIALIZER_JWT_SECRET=SECRET)

    async def sell_to_many():
        order = {"org": "acme", "seller": "bo", "product": "Rocket"}
        for number in range(14):
            amount, at = 7 * number % 60 + 1, datetime.now(UTC)
            await db.orders.insert_one({**order, "customer": f"c{number}", "amount": amount, "at": at})
            await asyncio.sleep(0.02)

    async with front(urlsplit(url).port, list(daemons)) as proxy, launch() as window:
        ada, gus = await window.new_page(), await window.new_page()
        for page, user, org in ((ada, "ada", "acme"), (gus, "gus", "globex")):
            await page.goto(proxy.url)
            await submit(page, "sign-in", user=user, password=password)
            await page.fill("#order [name=customer]", "")  # it waits until the page has loaded again
            await shows_its_orders(page, db, org)
            await page.evaluate(WATCH)
        await until(lambda: len(proxy.streams) == 2)  # one for each tab

        await sell_to_many()
        await shows_its_orders(ada, db, "acme")
        assert len(await texts(ada, "#top_ten tr")) == 10
        before = int(*await texts(ada, "#overall td:last-child"))
        await ada.fill("#order [name=customer]", "Coyote")
        await ada.fill("#order [name=amount]", "500")
        await ada.dblclick("#order button")
        await eventually(lambda: ada.evaluate("() => window.seen.whenEnabled.length"))

        # The daemon that dies holds the views and, once the proxy prefers it, both streams.
        holder = (await db.materializer.status.find_one({"_id": "overall"}))["daemon"]
        [port] = [port for port, daemon in daemons.items() if str(daemon.pid) in holder.split("-")]
        if proxy.streams != [port, port]:
            proxy.daemon_ports.reverse()
            proxy.cut_streams()
            await until(lambda: proxy.streams == [port, port])
        daemons[port].kill()
        await submit(ada, "order", customer="Road Runner", amount="1000")
        await submit(gus, "order", customer="<b>Coyote</b>", amount="7")
        await eventually(lambda: ada.evaluate("() => window.seen.whenEnabled.length == 2"))
        await eventually(lambda: gus.evaluate("() => window.seen.whenEnabled.length"))
        await sell_to_many()
        for page, org, totals in ((ada, "acme", [before + 500, before + 1500]), (gus, "globex", [107])):
            await shows_its_orders(page, db, org)
            seen = await page.evaluate("() => window.seen")
            assert (seen["whenEnabled"], await texts(page, "#error")) == (totals, [""])
            assert seen["sums"] and all(len(sums) == 1 for sums in seen["sums"])
        assert {sums[0] for sums in seen["sums"]} <= {100, 107}
        assert [await db.orders.distinct("org", {"amount": n}) for n in (500, 1000)] == [["acme"], ["acme"]]
        assert await db.orders.count_documents({"amount": 500}) == 1 and proxy.compressed

        await gus.click("#sign-out")
        await gus.fill("#sign-in [name=user]", "bo")
        await ada.reload()
        await shows(ada, "main h1", ["ada at acme"])


@pytest.mark.soak
async def test_it_runs_by_itself_and_says_what_has_failed(spawn):  # noqa: F811
    app, url, password = await start_app(spawn)
    async with chromium() as browser:
        page = await browser.new_page()
        await page.goto(url)
        await submit(page, "sign-in", user="ada", password="wrong")
        await expect(page.locator("#error")).to_contain_text("wrong")
        await submit(page, "sign-in", user="ada", password=password)
        await submit(page, "order", customer="Coyote", amount="0")
        await expect(page.locator("#error")).to_contain_text("amount")

        async def lose_the_answer(route):
            await route.fetch()
            await route.abort()

        await page.route("**/orders", lose_the_answer, times=1)
        await submit(page, "order", amount="50")
        await expect(page.locator("#error")).to_contain_text("does not answer")
        await submit(page, "order")
        await expect(page.locator("#order [name=amount]")).to_be_empty()
        await expect(page.locator("#order button")).to_be_enabled()
        assert await page.locator("#top_ten td").all_text_contents() == "Coyote,2,52,Road Runner,1,40".split(
            ","
        )

        app.send_signal(signal.SIGINT)
        await expect(page.locator("#connection")).to_have_text("stale")
    assert await asyncio.to_thread(app.communicate) == ("", "")
    assert app.returncode == 0
