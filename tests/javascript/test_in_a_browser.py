"""The client on a page, where a browser has six connections to a host for all its tabs."""

import pytest
from pymongo import AsyncMongoClient

from tests.daemon.samples import until
from tests.support.clock import ManualClock
from tests.support.harness import PATIENCE
from tests.support.proxy import proxy_to
from tests.web.site import TOTALS, chromium, listening
from tests.web.tenants import SECRET, token

OVERALL = [{"$group": {"_id": None, "total": {"$sum": "$amount"}}}]
TOP = [*TOTALS, {"$sort": {"total": -1}}, {"$limit": 10}]
OF_TENANTS = {"partition_by": "org", "readers": {"claim": "org"}}

# Each view has a token function of its own, as when each component calls `follow`.
START = """async ([names, token]) => {
  const { follow } = await import("/client.js");
  Object.assign(window, { token, copies: {}, leave: {}, seen: {}, sums: [] });
  const sum = (name) => copies[name]?.getSnapshot().list.reduce((all, row) => all + row.total, 0);
  window.add = (name) => {
    [copies[name], seen[name]] = [follow(location.origin, name, { token: async () => window.token }), []];
    leave[name] = copies[name].subscribe((snapshot) => {
      seen[name].push(snapshot);
      sums.push([sum("parts"), sum("overall")]);
    });
  };
  names.forEach(add);
}"""


async def opened(window, http, names):
    page = await window.new_page()
    await page.goto(f"{http.base_url}/healthz")
    await page.evaluate(START, [names, token()])
    return page


async def until_live(page, names, live=True):
    condition = "([names, live]) => names.every((name) => seen[name].at(-1).live === live)"
    await page.wait_for_function(condition, arg=[names, live], polling=20)


@pytest.mark.soak
async def test_eight_views_share_a_connection_as_they_come_and_go_and_stay_live(harness, db):
    await db.orders.insert_many({"org": "acme", "customer": f"c{n}", "amount": n * 7 % 13} for n in range(13))
    daemon, clock = await harness.start(max_transaction_rows=8), ManualClock()
    names = ["parts", "overall", "top", *(f"more{number}" for number in range(5))]
    for name, pipeline in zip(names, [TOTALS, OVERALL, TOP, *[OVERALL] * 5], strict=True):
        await harness.declare(
            pipeline, name=name, together="sums" if name in names[:2] else None, **OF_TENANTS
        )
    for name in names:
        await harness.views.wait(name, timeout=PATIENCE)

    def streams():
        return sum(deadline > clock.now() + 60 for deadline in clock.deadlines)

    async with listening(daemon, db, clock, jwt_secret=SECRET) as http, chromium() as browser:
        window = await browser.new_context(bypass_csp=True)
        page, second = await opened(window, http, names), await opened(window, http, names)
        for tab in (page, second):
            await until_live(tab, names)
        await until(lambda: streams() == 2)
        assert await page.evaluate("seen.top.at(-1).list.map((row) => row.total)") == list(range(12, 2, -1))

        await page.evaluate("() => (leave.more0(), add('later'))")
        await page.wait_for_function("() => seen.later.at(-1).error?.code === 'unknown_view'")
        await harness.declare(OVERALL, name="later", **OF_TENANTS)
        await until_live(page, ["later"])
        await until(lambda: streams() == 2)

        await page.evaluate("(renewed) => (window.token = renewed)", token(jti="renewed"))
        clock.advance(600)
        async with db.client.start_session() as session:  # this change takes several transactions
            orders = [{"org": "acme", "customer": f"new{number}", "amount": 1} for number in range(50)]
            await db.orders.insert_many(orders, session=session)
            time = {"t": session.operation_time.time, "i": session.operation_time.inc}
        reached = "async (time) => (await copies.overall.reached(time), seen.parts.at(-1).list.length)"
        assert await page.evaluate(reached, time) == 63
        steady = (
            "(name) => seen[name].slice(seen[name].findIndex((each) => each.live)).every((each) => each.live)"
        )
        assert [await page.evaluate(steady, name) for name in ("top", "more1")] == [True, True]
        assert all(
            parts == overall for parts, overall in await page.evaluate("sums") if None not in (parts, overall)
        )

        await harness.views.reset("top")
        await page.wait_for_function("() => seen.top.some((each) => each.rows.size && !each.live)")
        await until_live(page, ["top"])
        assert await page.evaluate("seen.top.every((each) => !each.live || each.list.length === 10)")


@pytest.mark.soak
async def test_a_page_is_stale_within_seconds_when_the_daemon_has_no_database(harness, db, server):
    daemon = await harness.start()
    await harness.check(await harness.declare(TOTALS, readers="any"))
    async with (
        proxy_to(server.nodes[0]) as proxy,
        AsyncMongoClient(proxy.uri) as client,
        listening(daemon, client[db.name], jwt_secret=SECRET) as http,
        chromium() as browser,
    ):
        page = await opened(await browser.new_context(bypass_csp=True), http, ["view"])
        await page.evaluate("""async () => {
          const polled = (await import("/client.js")).follow(location.origin, "view", { token, poll: 200 });
          seen.polled = [];
          polled.subscribe((snapshot) => seen.polled.push(snapshot));
        }""")
        await until_live(page, ["view", "polled"])
        # A request to the database times out only after 15 seconds, and a silent stream after 40.
        page.set_default_timeout(12_000)
        with proxy.holding(lambda call: True):
            await until_live(page, ["view", "polled"], live=False)
            assert await page.evaluate("seen.view.at(-1).error.code") == "database_unavailable"
        page.set_default_timeout(PATIENCE * 1000)
        await until_live(page, ["view", "polled"])


@pytest.mark.soak
async def test_a_page_goes_on_after_its_token_function_has_hung(harness, db):
    daemon = await harness.start()
    await harness.check(await harness.declare(TOTALS, readers="any"))
    async with listening(daemon, db, jwt_secret=SECRET) as http, chromium() as browser:
        page = await opened(await browser.new_context(bypass_csp=True), http, [])
        await page.evaluate("""async () => {
          const options = { token: () => window.token, patience: 2000 };
          seen.view = [];
          const copy = (await import("/client.js")).follow(location.origin, "view", options);
          copy.subscribe((each) => seen.view.push(each));
        }""")
        await until_live(page, ["view"])
        await page.evaluate("() => { window.token = new Promise(() => {}); }")
        await db.orders.insert_one({"customer": "a", "amount": 1})
        await page.wait_for_function("() => /token function/.test(seen.view.at(-1).error?.message)")
        assert not await page.evaluate("seen.view.at(-1).live")
        await page.evaluate("(back) => (window.token = back)", token())
        await until_live(page, ["view"])
        assert await page.evaluate("seen.view.at(-1).list") == [{"_id": "a", "total": 1}]
