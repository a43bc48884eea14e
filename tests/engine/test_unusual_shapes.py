"""Pipelines that look like reruns and are none, and indexes that look useful and are not."""

from datetime import UTC, datetime, timedelta
from random import Random

import pytest

from tests.engine.random_writes import COLLECTIONS
from tests.engine.test_cost import GROWTH, costs_at_both_sizes
from tests.engine.test_generated import CONDITIONS, try_out
from tests.support.harness import eventually
from tests.support.marks import soak_but

DAY_MS = 24 * 60 * 60 * 1000.0


def last_days(days):
    today = {"$dateTrunc": {"date": "$$NOW", "unit": "day", "timezone": "$zone"}}
    start = {"$dateSubtract": {"startDate": today, "unit": "day", "amount": days, "timezone": "$zone"}}
    return {"$match": {"$expr": {"$gte": ["$at", start]}}}


BY_KIND = {"$group": {"_id": "$kind", "count": {"$sum": 1}}}
OWN = {"from": "kinds", "localField": "kind", "foreignField": "_id", "let": {"me": "$$ROOT"}, "as": "own"}
NO_RERUNS = {
    "whole_document": [{"$lookup": {**OWN, "pipeline": [{"$set": {"zone": "$$me.zone"}}]}}],
    "age": [{"$match": {"$expr": {"$lt": [{"$subtract": ["$$NOW", "$at"]}, 30 * DAY_MS]}}}, BY_KIND],
    "local_days": [last_days(7), BY_KIND],
}


async def fill_events(db, size):
    now, zones = datetime.now(UTC), ["Asia/Kathmandu", "America/Lima", "Pacific/Kiritimati"]
    await db.kinds.insert_many({"_id": number, "name": "a"} for number in range(size))
    await db.orders.insert_many(
        {"_id": n, "kind": n, "zone": zones[n % 3], "at": now - timedelta(hours=7 * n)} for n in range(size)
    )


@pytest.mark.soak
async def test_a_whole_document_in_let_an_age_as_a_double_and_local_days_are_no_reruns(uri, client):
    async def write(db):
        await db.orders.insert_one({"kind": 1, "zone": "Europe/Oslo", "at": datetime.now(UTC)})
        await db.kinds.update_one({"_id": 2}, {"$set": {"name": "b"}})

    small, large = await costs_at_both_sizes(uri, client, NO_RERUNS, fill_events, write)
    assert 0 < large < small + GROWTH


@pytest.mark.parametrize(
    "index",
    soak_but(
        [[("kind", 1), ("note", "text")], [("kind", 1), ("place", "2dsphere")]],
        [("kind", 1), ("note", "text")],
    ),
)
async def test_an_index_that_lacks_documents_is_not_trusted_for_a_join(uri, client, index):
    async def fill_with_index(db, size):
        await fill_events(db, size)
        await db.orders.create_index(index)

    async def rename(db):
        await db.kinds.update_one({"_id": 2}, {"$set": {"name": "b"}})

    join = {"from": "kinds", "localField": "kind", "foreignField": "_id", "as": "own"}
    small, large = await costs_at_both_sizes(
        uri, client, {"view": [{"$lookup": join}]}, fill_with_index, rename
    )
    assert 0 < large < small + GROWTH


def zone_whose_day_ends(time):
    """An offset from UTC at which this whole minute is midnight."""
    hours, minutes = divmod(-(60 * time.hour + time.minute) % (24 * 60), 60)
    return f"+{hours:02}:{minutes:02}"


@pytest.mark.soak
@pytest.mark.timeout(600)
async def test_passing_an_age_as_a_double_or_a_local_midnight_costs_the_same_at_ten_times_the_data(
    uri, client
):
    async def let_one_leave_each(db):
        end = (datetime.now(UTC) + timedelta(seconds=70)).replace(second=0, microsecond=0)
        orders = {"age": end - timedelta(days=30), "local_days": end - timedelta(days=7, hours=1)}
        for view, at in orders.items():
            await db.orders.insert_one({"kind": view, "zone": zone_whose_day_ends(end), "at": at})
            await eventually(lambda view=view: db[view].find_one({"_id": view}))
        for view in orders:
            await eventually(lambda view=view: db[f"{view}.tombstones"].find_one(), timeout=120)
            assert not await db[view].find_one({"_id": view})

    views = {name: NO_RERUNS[name] for name in ("age", "local_days")}
    small, large = await costs_at_both_sizes(uri, client, views, fill_events, let_one_leave_each)
    assert 0 < large < small + GROWTH


def unusual_view(random):
    """A join that is given the whole document, and perhaps a time bound before or after it."""
    local, foreign = random.choice(["a", "b", "n.x"]), random.choice(["_id", "a", "b"])
    inner = random.choice([{"$set": {"v": "$$me.v"}}, {"$match": {"$expr": {"$ne": ["$v", "$$me.v"]}}}])
    join = {"from": random.choice(COLLECTIONS), "localField": local, "foreignField": foreign, "as": "j"}
    joined = [
        {"$lookup": {**join, "let": {"me": "$$ROOT"}, "pipeline": [inner]}},
        {"$set": {"v": {"$size": "$j"}, "most": {"$max": "$j.v"}}},
        {"$unset": "j"},
    ]
    age = {"$lt": [{"$subtract": ["$$NOW", "$e"]}, random.choice([500.0, 1000.0, 1.5e3])]}
    bound = random.choice([[], [{"$match": {"$expr": age}}], [last_days(random.choice([0, 1, 7]))]])
    end = random.choice([[], [{"$group": {"_id": "$b", "count": {"$sum": 1}, "v": {"$sum": "$v"}}}]])
    return {"pipeline": [*random.choice([joined + bound, bound + joined]), *end]}


INCOMPLETE_INDEXES = [
    lambda field: ([(field, 1), ("note", "text")], {}),
    lambda field: ([(field, 1), ("place", "2dsphere")], {}),
    lambda field: ([(field, 1), ("place", 1)], {"sparse": True}),
    lambda field: ([(field, -1)], {"partialFilterExpression": {"v": {"$gt": 1}}}),
    lambda field: ([(f"{field}.$**", 1)], {}),
]


@pytest.mark.parametrize("seed", soak_but(range(10), 0))
async def test_generated_unusual_views_equal_aggregate_at_every_as_of(uri, client, harness, seed):
    random = Random(seed)
    views, zones = (
        [unusual_view(random) for _ in range(6)],
        ["UTC", "Asia/Kathmandu", "-11:00", "Pacific/Apia"],
    )
    for view in views:
        assert (await harness.views.explain({"_id": "view", "source": "orders", **view})).strategy != "rerun"

    async def adapt(db, shapes):
        for name, each in shapes.items():
            each.fields["zone"] = lambda: random.choice(zones)
            each.fields["at"] = lambda: (
                datetime.now(UTC) - timedelta(hours=random.choice([0, 9, 30, 175, 200]))
            )
            for field, index in zip(["a", "b", "n.x"], random.sample(INCOMPLETE_INDEXES, 3), strict=True):
                keys, options = index(field)
                await db[name].create_index(keys, **options)

    # A text index refuses an array in its other fields.
    conditions = {"arrays": False, "adapt": adapt, **CONDITIONS[seed % len(CONDITIONS)]}
    trial = await try_out(uri, client, views, random, 3, builds=seed % 2 == 1, **conditions)
    assert not trial.failures, "\n".join(trial.failures.values())
    assert trial.counts["comparisons with rows"] >= 10
