"""By the profiler, one write costs the documents that it affects, and the daemon's own cost nothing."""

import pytest

from materializer.records import DAEMONS, INTO
from tests.into.blog import COUNTS, NAMES, examined, modified, on, profiled, settled
from tests.support.harness import eventually, metric

SELLERS = {
    "_id": "sellers",
    "source": "users",
    "pipeline": [{"$project": {"_id": 0, "author": "$_id", "authorName": "$name"}}],
    "into": {"collection": "posts", "on": "author"},
}
VIEWS = COUNTS, SELLERS, NAMES


async def grow(db, start, end):
    """Each user has three posts, and each customer has three orders."""
    await db.users.insert_many({"_id": n, "name": f"u{n}"} for n in range(start // 3, end // 3))
    await db.customers.insert_many({"_id": n, "name": f"c{n}"} for n in range(start // 3, end // 3))
    await db.posts.insert_many({"_id": n, "author": n // 3} for n in range(start, end))
    await db.orders.insert_many({"_id": n, "customer": n // 3} for n in range(start, end))
    await db.comments.insert_many({"post": n} for n in range(start, end))


@pytest.mark.soak
async def test_one_write_costs_the_same_at_two_sizes(harness, db):
    daemon = await harness.start()
    await db.posts.create_index("author")
    await db.orders.create_index("customer")
    for view in VIEWS:
        await harness.views.declare(view)

    async def all_settled():
        for view in VIEWS:
            await settled(harness, view["_id"])

    async def cost(write, collection="posts"):
        async with profiled(db) as entries:
            await write
            await all_settled()
        rows = sum(examined(entries, view["_id"]) for view in VIEWS)
        return examined(entries, collection), modified(entries, collection), rows

    found = []
    for start, end in ((0, 30), (30, 900)):
        await grow(db, start, end)
        await all_settled()
        costs = [
            await cost(db.comments.insert_one({"post": 1})),
            await cost(db.posts.update_one({"_id": 2}, {"$set": {"commentCount": 40}})),
            await cost(db.posts.update_one({"_id": 2}, {"$set": {"title": end}})),
            await cost(db.users.update_one({"_id": 1}, {"$set": {"name": end}})),
        ]
        steps = metric(daemon, "runs_total", view="names")
        costs.append(await cost(db.customers.update_one({"_id": 1}, {"$set": {"name": end}}), "orders"))
        assert metric(daemon, "runs_total", view="names") == steps + 1
        found.append(costs)
    assert found[0] == found[1]
    # Each document is read once, and examined once more by its update.
    assert [each[:2] for each in found[1][:4]] == [(2, 1), (2, 1), (0, 0), (6, 3)]
    assert found[1][4][1] == 3

    first = (await db[DAEMONS].find_one())["cut"]
    async with profiled(db) as entries:
        await eventually(lambda: db[DAEMONS].find_one({"cut": {"$gt": first}}))
    assert entries and not [each for name in ("posts", "orders", INTO) for each in on(entries, name)]
