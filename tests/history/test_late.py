"""Documents that come for rows which have frozen."""

import re
import shlex
from datetime import UTC, datetime, timedelta

import pytest
from more_itertools import chunked

from materializer import ViewError, ViewStorage
from tests.engine.profiling import settled
from tests.history.expiry import expire
from tests.support.failpoints import fail_command, forget_the_past
from tests.support.harness import PATIENCE, eventually, metric
from tests.support.oracle import aggregate, assert_same_rows

TODAY = datetime.now(UTC).replace(tzinfo=None, hour=0, minute=0, second=0, microsecond=0)
DAY = {"$dateTrunc": {"date": "$at", "unit": "day"}}
BILLED = {"$match": {"status": "billed"}}
DAILY = {"$group": {"_id": {"day": DAY, "user": "$user"}, "qty": {"$sum": "$qty"}}}
FREEZE = {"field": "_id.day", "after": "3d"}
VIEW = {"_id": "daily", "source": "events", "pipeline": [BILLED, DAILY], "freeze": FREEZE}
AS_TEXT = {"$dateToString": {"date": "$at", "format": "%Y-%m-%d", "timezone": "America/Los_Angeles"}}
SHAPES = {
    "rows": ([{"$project": {"at": 1, "qty": 1}}], "at"),
    "text": ([{"$sortByCount": AS_TEXT}], "_id"),
    "having": ([DAILY, {"$match": {"qty": {"$gt": 1}}}, {"$set": {"cost": {"$sqrt": "$qty"}}}], "_id.day"),
    "regrouped": (
        [DAILY, {"$group": {"_id": "$_id.day", "users": {"$count": {}}}}, {"$project": {"day": "$_id"}}],
        "day",
    ),
    "window": (
        [DAILY, {"$setWindowFields": {"sortBy": {"qty": -1}, "output": {"rank": {"$rank": {}}}}}],
        "_id.day",
    ),
    "joined": (
        [
            {"$lookup": {"from": "users", "localField": "user", "foreignField": "_id", "as": "by"}},
            {"$unwind": "$by"},
            DAILY,
        ],
        "_id.day",
    ),
    "facet": ([{"$facet": {"all": [DAILY]}}, {"$unwind": "$all"}, {"$replaceWith": "$all"}], "_id.day"),
}


def event(age, **fields):
    return {
        "at": TODAY - timedelta(days=age, hours=-12),
        "user": "ann",
        "qty": 1,
        "status": "billed",
        **fields,
    }


def day(age):
    return str((TODAY - timedelta(days=age)).date())


@pytest.fixture(autouse=True)
async def _a_week_of_events(db):
    await db.events.create_index("at", expireAfterSeconds=8 * 86400)


async def declared(harness, *views):
    for view in views:
        await harness.views.declare(view, force=True)
    for view in views:
        await harness.views.wait(view["_id"], timeout=PATIENCE)


async def late(harness, name="daily"):
    return (await harness.views.wait(name, timeout=PATIENCE)).late


async def assert_right(harness, view, **partition):
    rows = await ViewStorage(harness.db, view["_id"], **partition).find()
    own = {**view, "partition": partition["partition"], "partition_field": "user"} if partition else view
    assert_same_rows(rows, await aggregate(harness.db, {**own, "partition_by": None}))


async def take_in(harness, cli, name="daily"):
    for text in {re.search("`(.*)`", each.cause)[1] for each in await harness.views.failures(name)}:
        result = await cli(*shlex.split(text)[1:])
        assert result.status == 0, result.err


async def test_inserts_and_updates_are_counted_until_the_listed_commands_take_them_in(harness, cli):
    db = harness.db
    await db.events.insert_many(event(age, _id=age) for age in (0, 5, 6, 7))
    daemon = await harness.start()
    await declared(harness, VIEW)
    await db.events.insert_many([event(0), event(5, status="free")])
    await db.events.update_one({"_id": 5}, {"$set": {"note": "read by no stage"}})
    await db.events.replace_one({"_id": 6}, event(6))
    assert await late(harness) == 0

    await db.events.insert_many([event(5, _id="under a row"), event(4, _id="under no row")])
    await db.events.update_one({"_id": 6}, {"$set": {"status": "refunded"}})
    await db.events.update_one({"_id": 7}, {"$set": {"at": TODAY}})
    assert await late(harness) == metric(daemon, "view_late") == 4
    listed = {each.key: each for each in await harness.views.failures("daily")}
    assert listed.keys() == {"under a row", "under no row", 6, 7}
    assert (
        f"`materializer refresh --thaw --from {day(4)} --to {day(4)} daily`" in listed["under no row"].cause
    )
    assert "daily: 4 late" in (await cli("status")).out

    await harness.views.refresh("daily")
    await harness.views.refresh("daily", thaw=True, start=day(4))
    assert await late(harness) == 3
    await harness.views.refresh("daily", thaw=True, start=day(6), lose_history=True)
    await harness.views.refresh("daily", thaw=True, end=day(7), lose_history=True)
    await db.events.insert_one(event(5))
    assert await late(harness) == 1
    await take_in(harness, cli)
    assert (await late(harness), await harness.views.failures("daily")) == (0, [])
    await assert_right(harness, VIEW)


@pytest.mark.first_case
@pytest.mark.parametrize(
    ("batch", "settings"),
    [(100, {}), (7200, {}), (7, {}), (7200, {"max_pending_ids": 500})],
    ids=["100", "one", "7", "more than a step holds"],
)
@pytest.mark.parametrize("exists", [True, False], ids=["empty", "missing"])
@pytest.mark.soak
async def test_an_import_into_an_empty_source_is_late_however_it_is_batched(harness, batch, settings, exists):
    db = harness.db
    await db.events.drop()
    if exists:
        await db.events.create_index("at", expireAfterSeconds=40 * 86400)
    await harness.start(**settings)
    await declared(harness, VIEW)
    for some in chunked([event(age, user=n % 20) for age in range(29, -1, -1) for n in range(240)], batch):
        await db.events.insert_many(some)
    assert await late(harness) == 27 * 240
    assert sum([row["qty"] async for row in db.daily.find()]) == 3 * 240
    await harness.views.refresh("daily", thaw=True)
    assert await late(harness) == 0
    await assert_right(harness, VIEW)


@pytest.mark.soak
async def test_every_shape_of_pipeline_tells_of_a_late_document(harness, cli):
    db = harness.db
    await db.users.insert_one({"_id": "ann"})
    await db.events.insert_many(event(age) for age in (0, 5, 6))
    views = [
        {**VIEW, "_id": name, "pipeline": pipeline, "freeze": {**FREEZE, "field": field}}
        for name, (pipeline, field) in SHAPES.items()
    ]
    views += [
        {**VIEW, "_id": "rerun", "mode": "rerun", "min_interval": 0},
        {**VIEW, "_id": "united", "source": "users", "pipeline": [BILLED, {"$unionWith": "events"}, DAILY]},
        {**VIEW, "_id": "one_tenant", "partition": "ann", "partition_field": "user"},
    ]
    await harness.start()
    await declared(
        harness, *views, {**VIEW, "_id": "other_tenant", "partition": "bob", "partition_field": "user"}
    )
    await db.events.insert_many([event(0), event(5, _id="late")])
    for view in views:
        await harness.views.wait(view["_id"], timeout=PATIENCE)
        assert [each.key for each in await harness.views.failures(view["_id"])] == ["late"], view["_id"]
    assert await late(harness, "other_tenant") == 0
    for view in views[:2]:
        await take_in(harness, cli, view["_id"])
        assert await late(harness, view["_id"]) == 0
        await assert_right(harness, view)


def joining(local, foreign, collection="events", **more):
    return {"$lookup": {"from": collection, "localField": local, "foreignField": foreign, "as": "e", **more}}


OWN = {"$match": {"$expr": {"$eq": ["$user", "$$id"]}}}
BY_LET = {"$lookup": {"from": "events", "let": {"id": "$_id"}, "pipeline": [OWN, BILLED], "as": "e"}}
EACH_EVENT = [{"$unwind": "$e"}, {"$replaceWith": "$e"}, BILLED, DAILY]
SIZE = {"$group": {"_id": {"day": DAY}, "n": {"$sum": {"$size": "$e"}}}}
JOINED = {
    "by_id": {"pipeline": [joining("_id", "user"), *EACH_EVENT]},
    "by_name": {"pipeline": [joining("name", "user"), *EACH_EVENT]},
    "by_let": {"pipeline": [BY_LET, *EACH_EVENT]},
    "parts": {
        "pipeline": [joining("_id", "user", pipeline=[BILLED]), {"$match": {"e.1": {"$exists": True}}}, SIZE]
    },
    "tenants": {"pipeline": [BY_LET, *EACH_EVENT], "partition_by": "org"},
    "tenant": {"pipeline": [joining("_id", "user"), *EACH_EVENT], "partition": "a", "partition_field": "org"},
}


@pytest.mark.first_case
@pytest.mark.parametrize("names", [["by_id", "parts"], ["by_name", "by_let", "tenants", "tenant"]], ids=str)
async def test_a_joined_document_is_late_if_it_belongs_to_a_source_document_or_gives_the_date(
    harness, cli, names
):
    db = harness.db
    await db.users.insert_one({"_id": "ann", "name": "ann", "org": "a", "at": event(5)["at"]})
    await db.events.insert_many(event(age, org="a") for age in (5, 6))
    views = [{**VIEW, "_id": name, "source": "users", **JOINED[name]} for name in names]
    await harness.start()
    await declared(harness, *views)
    await db.events.insert_many([event(5, org="a", user="nobody"), event(5, org="a", status="free")])
    await db.events.insert_one(event(5, org="a", _id="late"))
    for name in names:
        assert await late(harness, name) == 1, name
        assert [(each.collection, each.key) for each in await harness.views.failures(name)] == [
            ("events", "late")
        ]
    await take_in(harness, cli, names[0])
    assert await late(harness, names[0]) == 0
    await assert_right(harness, views[0])


@pytest.mark.soak
async def test_a_change_to_what_documents_refer_to_is_not_late(harness):
    db = harness.db
    await db.prices.insert_one({"user": "ann", "plan": "small"})
    await db.events.insert_one(event(5))
    by_plan = {"$group": {"_id": {"day": DAY, "plan": "$e.plan"}, "qty": {"$sum": "$qty"}}}
    await harness.start()
    await declared(
        harness, {**VIEW, "pipeline": [joining("user", "user", "prices"), {"$unwind": "$e"}, by_plan]}
    )
    await db.prices.update_one({}, {"$set": {"plan": "large"}})
    assert await late(harness) == 0


async def test_a_tenant_s_command_thaws_that_tenant_alone(harness, cli):
    db, odd = harness.db, "it's 7"
    view = {**VIEW, "partition_by": "user"}
    await db.events.insert_many(event(5, user=user) for user in (odd, "7", 7))
    await harness.start()
    await declared(harness, view)
    await db.events.delete_one({"user": 7})
    await db.events.insert_many(event(5, user=user) for user in (odd, "7"))
    assert await late(harness) == 2
    assert [each.partition for each in await harness.views.failures("daily", partition="7")] == ["7"]
    await take_in(harness, cli)
    assert await late(harness) == 0
    assert {row["user"]: row["qty"] async for row in db.daily.find()} == {odd: 2, "7": 2, 7: 1}


@pytest.mark.parametrize("cause", ["outage", "edit", "refresh", "removal", "old snapshots"])
async def test_one_that_comes_while_no_daemon_runs_is_counted_once(harness, cause):
    db, views = harness.db, harness.views
    await db.events.insert_many(event(age, _id=age) for age in (0, 5, 6))
    await harness.start()
    await declared(harness, VIEW)
    await db.events.insert_one(event(5))
    assert await late(harness) == 1
    if cause == "removal":
        await views.remove("daily")
        await settled(harness)
    await harness.stop()
    await db.events.insert_one(event(5))
    await db.events.update_one({"_id": 6}, {"$set": {"status": "refunded"}})
    if cause in ("edit", "removal"):
        await views.declare({**VIEW, "pipeline": [BILLED, {"$match": {"qty": {"$gt": 0}}}, DAILY]})
    if cause == "refresh":
        await views.reset("daily")
    if cause == "old snapshots":
        await forget_the_past(db)
    await harness.start()
    assert await late(harness) == 3


async def test_one_that_comes_and_expires_within_an_outage_is_counted(harness):
    db, now = harness.db, datetime.now(UTC)
    await db.seconds.create_index("at", expireAfterSeconds=20)
    await harness.start()
    rule = {"field": "_id", "after": 10}
    await declared(
        harness, {**VIEW, "source": "seconds", "pipeline": [{"$sortByCount": "$at"}], "freeze": rule}
    )
    await harness.stop()
    await db.seconds.insert_many(
        [{"_id": "expires", "at": now - timedelta(seconds=30)}, {"_id": "undone", "at": now}]
    )
    await db.seconds.delete_one({"_id": "undone"})
    await expire(db, "seconds", 0)

    async def is_an_outage():
        return (await db.command("hello"))["localTime"].replace(tzinfo=UTC) > stopped + timedelta(seconds=1)

    stopped = datetime.now(UTC)
    await eventually(is_an_outage)
    await harness.start()
    assert await late(harness) == 1
    assert [each.key for each in await harness.views.failures("daily")] == ["expires"]


@pytest.mark.soak
@pytest.mark.parametrize("has_snapshot", [True, False])
async def test_one_that_is_updated_and_then_expires_within_an_outage_is_reported(harness, has_snapshot):
    db, now = harness.db, datetime.now(UTC)
    await db.seconds.create_index("at", expireAfterSeconds=20)
    await db.seconds.insert_many({"_id": n, "at": now - timedelta(seconds=16), "qty": 1} for n in range(2))
    await harness.start()
    pipeline = [{"$group": {"_id": "$at", "qty": {"$sum": "$qty"}}}]
    await declared(
        harness, {**VIEW, "source": "seconds", "pipeline": pipeline, "freeze": {"field": "_id", "after": 10}}
    )
    await harness.stop()
    await db.seconds.update_one({"_id": 0}, {"$inc": {"qty": 1}})
    await db.seconds.update_one({"_id": 1}, {"$set": {"unread": 1}})

    async def is_past_its_life():
        return datetime.now(UTC) > now + timedelta(seconds=6)

    await eventually(is_past_its_life)
    await expire(db, "seconds", 0)
    if not has_snapshot:
        await forget_the_past(db)
    await harness.start()
    assert await late(harness) == 1
    assert [each.key for each in await harness.views.failures("daily")] == [0 if has_snapshot else None]


async def test_changes_that_cannot_be_read_are_reported(harness, cli):
    db = harness.db
    await db.events.insert_one(event(5))
    await harness.start()
    await declared(harness, VIEW)
    await db.restored.insert_many([event(5), event(5)])
    await db.restored.rename("events", dropTarget=True)
    assert await late(harness) == 1
    assert "could not be read" in (await harness.views.failures("daily"))[0].cause
    await take_in(harness, cli)
    assert await late(harness) == 0
    await assert_right(harness, VIEW)


async def test_a_bad_document_hides_no_late_one_and_a_lost_reply_counts_none_twice(harness):
    db = harness.db
    await db.events.insert_one(event(5))
    await harness.start()
    await declared(harness, {**VIEW, "on_error": "skip"})
    async with fail_command(
        db.client,
        ["commitTransaction"],
        times=3,
        app_name="materializer",
        writeConcernError={"code": 64, "errmsg": ""},
    ):
        await db.events.insert_many([event(5), event(0, at="no date"), event(5)])
        status = await harness.views.wait("daily", timeout=PATIENCE)
    assert (status.late, status.skipped) == (2, 1)


@pytest.mark.soak
async def test_a_time_series_tells_of_late_measurements_by_its_rows(harness, cli):
    db = harness.db
    await db.create_collection("readings", timeseries={"timeField": "at"}, expireAfterSeconds=8 * 86400)
    await db.readings.insert_many(event(age) for age in (0, 5))
    view = {**VIEW, "source": "readings", "refresh_every": "1h"}
    await harness.start()
    await declared(harness, view)
    await db.readings.insert_many(event(age) for age in (0, 5, 6))
    assert [await late(harness), await late(harness)] == [2, 2]
    await take_in(harness, cli)
    assert await late(harness) == 0
    await assert_right(harness, view)


@pytest.mark.soak
async def test_a_first_build_marks_the_day_that_has_begun_to_expire(harness, cli):
    await harness.db.events.insert_many(
        [event(0), event(7), {**event(8), "at": TODAY - timedelta(days=7, seconds=1)}]
    )
    await harness.start()
    await declared(harness, VIEW)
    await harness.views.refresh("daily")
    partial = (await harness.views.status("daily")).partial
    assert [str(each.date()) for each in partial] == [day(8)]
    assert f"The rows of {day(8)} may lack expired documents" in (await cli("status")).out
    await harness.db.events.insert_one({**event(8), "at": TODAY - timedelta(days=7, seconds=1)})
    assert await late(harness) == 1
    assert "will refuse" in (await harness.views.failures("daily"))[0].cause
    with pytest.raises(ViewError, match=f"earliest safe date is {day(7)}"):
        await harness.views.refresh("daily", thaw=True, start=day(8))
