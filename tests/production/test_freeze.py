"""Rows that outlive their documents."""

from datetime import UTC, datetime, timedelta

import pytest

from materializer import ViewError
from materializer.plan import Facts, Setting, make_plan
from materializer.records import TABLES
from materializer.views.definition import Definition
from storage import DocumentStorage
from tests.engine.profiling import counting, settled
from tests.support.harness import PATIENCE, eventually, metric
from tests.support.oracle import Copy, aggregate, assert_same_rows

DAY = {"$dateTrunc": {"date": "$at", "unit": "day"}}
DAILY = [{"$group": {"_id": {"day": DAY, "kind": "$kind"}, "n": {"$sum": 1}, "most": {"$max": "$v"}}}]
FREEZE = {"field": "_id.day", "after": "3d"}
EXACTLY = [{"$group": {"_id": {"day": "$at"}, "n": {"$sum": 1}}}]
"""With a rule of a few seconds, a test can watch these rows freeze."""
LEEWAY = 8
"""Seconds until such a row freezes, by the server's clock. The view is built before they begin."""
VIEWS = {
    "daily": {"pipeline": DAILY, "freeze": FREEZE},
    "texts": {
        "pipeline": [
            {"$group": {"_id": {"$dateToString": {"date": "$at", "format": "%Y-%m-%d"}}, "n": {"$sum": 1}}}
        ],
        "freeze": {"field": "_id", "after": "3d"},
    },
    "distinct": {
        "pipeline": [
            {"$lookup": {"from": "kinds", "localField": "kind", "foreignField": "_id", "as": "k"}},
            {"$group": {"_id": {"day": DAY, "v": "$v"}}},
            {"$group": {"_id": "$_id.day", "n": {"$sum": 1}}},
            {"$project": {"_id": 0, "day": "$_id", "n": 1}},
        ],
        "freeze": {"field": "day", "after": "3d"},
    },
    "rerun": {"pipeline": DAILY, "freeze": FREEZE, "mode": "rerun", "min_interval": 0},
    "rows": {"pipeline": [{"$project": {"at": 1, "v": 1}}], "freeze": {"field": "at", "after": "3d"}},
}


def ago(**time):
    return datetime.now(UTC).replace(tzinfo=None, microsecond=0) - timedelta(**time)


OLD, RECENT = {"at": {"$lt": ago(days=5)}}, {"at": {"$gte": ago(days=5)}}


async def stock(db, each=2):
    days = (0, 1, 10, 11, 40)
    await db.events.insert_many({"at": ago(days=d), "kind": n % 2, "v": n} for d in days for n in range(each))


async def declare(harness, name, **fields):
    view = {"_id": name, "source": "events", **fields}
    await harness.views.declare(view)
    return view


async def rows_of(harness, name):
    await harness.views.wait(name, timeout=PATIENCE)
    return await DocumentStorage(harness.db, name).find()


async def of_some(db, view, query):
    return await aggregate(db, {**view, "pipeline": [{"$match": query}, *view["pipeline"]]})


async def until(harness, moment):
    async def has_come():
        return (await harness.db.command("hello"))["localTime"] > moment

    await eventually(has_come)


@pytest.mark.parametrize(
    "limits",
    [pytest.param({}, marks=pytest.mark.soak), {"build_range": 6, "max_transaction_rows": 5}],
    ids=["whole", "in parts"],
)
@pytest.mark.soak
async def test_nothing_but_a_thaw_changes_a_frozen_row(harness, limits):
    db, client = harness.db, harness.views
    await stock(db)
    views = [await declare(harness, name, **fields) for name, fields in VIEWS.items()]
    copies = [Copy(db, view, checked=False) for view in views]
    frozen = [await of_some(db, view, OLD) for view in views]
    await harness.start(**limits)

    async def check():
        for view, copy, old in zip(views, copies, frozen, strict=True):
            expected = [*old, *await of_some(db, view, RECENT)]
            assert_same_rows(await rows_of(harness, view["_id"]), expected)
            await copy.pull()
            assert_same_rows(copy.rows.values(), expected)

    await check()
    await db.events.delete_many({"at": {"$lt": ago(days=20)}})
    await db.events.update_many({}, {"$inc": {"v": 5}})
    await db.events.insert_many({"at": ago(days=d), "kind": 0, "v": 77} for d in (0, 10, 20))
    await check()
    await client.refresh(VIEWS)
    await client.reset()
    await check()
    for name, old in zip(VIEWS, frozen, strict=True):
        verification = await client.verify(name)
        assert (verification.ok, verification.frozen) == (True, len(old))
    for view in views:
        view["pipeline"] = [{"$match": {"kind": 0}}, *view["pipeline"]]
        assert (await client.preview(view)).extra <= 4
        await client.declare(view)
    await check()
    await client.refresh(VIEWS, thaw=True, lose_history=True)
    frozen = [await of_some(db, view, OLD) for view in views]
    await db.events.delete_many(OLD)
    await check()


async def test_an_edit_of_the_rule_or_a_removal_unfreezes_nothing_but_a_purge_does(harness):
    db = harness.db
    await harness.start()
    await stock(db)
    view = await declare(harness, "view", **VIEWS["daily"])
    rows = await rows_of(harness, "view")
    await db.events.delete_many(OLD)
    for rule in ({**FREEZE, "after": "100d"}, None):
        await harness.views.declare({**view, "freeze": rule})
        await harness.views.refresh("view")
        assert_same_rows(await rows_of(harness, "view"), rows)
    await harness.views.declare({**view, "freeze": None, "form": "generations"})
    with pytest.raises(ViewError, match="frozen rows"):
        await harness.views.wait("view", timeout=PATIENCE)
    for purge in (False, True):
        await harness.views.remove("view", purge=purge)
        await harness.views.declare({**view, "freeze": None})
        assert_same_rows(await rows_of(harness, "view"), await aggregate(db, view) if purge else rows)
    assert (await harness.views.verify("view")).frozen == 0


@pytest.mark.soak
async def test_tables_drop_what_only_frozen_rows_need_and_its_expiry_reads_no_document(harness, daemon):
    db = harness.db
    await stock(db, each=200)
    for name in ("daily", "distinct"):
        await declare(harness, name, **VIEWS[name])
    rows = await rows_of(harness, "daily")
    await harness.views.wait("distinct", timeout=PATIENCE)
    tables = await db.list_collection_names(filter={"name": {"$regex": f"^{TABLES}"}})

    async def are_small():
        return max([await db[table].count_documents({}) for table in tables]) <= 1 + 2 * 200

    await eventually(are_small)
    version = (await DocumentStorage(db, "daily").changes()).version
    async with counting(harness):
        await db.events.delete_many(OLD)
        await harness.views.wait("daily", timeout=PATIENCE)
        ours = {
            "appName": "materializer",
            "ns": {"$regex": f"events$|{TABLES}"},
            "command.aggregate": {"$exists": True},
        }
        assert await db.system.profile.count_documents(ours) > 0
        assert sum([read["docsExamined"] async for read in db.system.profile.find(ours)]) < 20
    assert (await DocumentStorage(db, "daily").changes(version)).version == version
    assert_same_rows(await rows_of(harness, "daily"), rows)


@pytest.mark.soak
async def test_a_row_freezes_at_its_time_with_no_write(harness, daemon):
    db = harness.db
    await db.create_collection("events")
    await declare(harness, "view", pipeline=EXACTLY, freeze={"field": "_id.day", "after": LEEWAY})
    await harness.views.wait("view", timeout=PATIENCE)
    at = ago(seconds=0)
    for _ in range(2):
        await db.events.insert_one({"at": at})
        assert (await harness.views.wait("view", timeout=PATIENCE)).table_bytes

    async def has_no_table():
        return not (await harness.views.status("view")).table_bytes

    await eventually(has_no_table)
    await db.events.delete_one({})
    assert await rows_of(harness, "view") == [{"_id": {"day": at}, "n": 2}]


@pytest.mark.soak
async def test_after_an_outage_a_row_catches_up_unless_its_documents_may_have_expired(harness):
    db = harness.db
    for name, life in (("doomed", 101), ("safe", 3600)):
        await db[name].create_index("other", expireAfterSeconds=life)
        await declare(harness, f"of_{name}", source=name, pipeline=EXACTLY, freeze={**FREEZE, "after": 100})
    await harness.start()
    await settled(harness)
    at = ago(seconds=100 - LEEWAY)
    for name in ("doomed", "safe"):
        await db[name].insert_many({"at": at} for _ in range(3))
    for name in ("of_doomed", "of_safe"):
        assert (await harness.views.wait(name, timeout=PATIENCE)).rows == 1
    await harness.stop()
    await db.doomed.delete_one({})
    await db.safe.insert_one({"at": at})
    await until(harness, at + timedelta(seconds=102))
    daemon = await harness.start()
    for name, count, kept in (("of_doomed", 3, 1), ("of_safe", 4, 0)):
        assert [row["n"] for row in await rows_of(harness, name)] == [count]
        assert (await harness.views.status(name)).kept == kept
    assert not metric(daemon, "fallbacks_total")


@pytest.mark.soak
@pytest.mark.parametrize("case", ["outage", "first build", "written in the outage"])
async def test_a_document_that_expires_within_the_second_of_a_cut_is_not_lost_in_silence(harness, case):
    """A cut's time has whole seconds, and the server deletes by milliseconds."""
    db, views = harness.db, harness.views
    await db.events.create_index("other", expireAfterSeconds=100)
    by_second = {"_id": {"day": {"$dateTrunc": {"date": "$at", "unit": "second"}}}, "n": {"$sum": 1}}
    fields = {"pipeline": [{"$group": by_second}], "freeze": {**FREEZE, "after": 99}}
    await harness.start()
    second = ago(seconds=100 - 2 * LEEWAY)
    first, last = ({"at": second + timedelta(milliseconds=n)} for n in (1, 999))
    await db.events.insert_many([last] if case == "written in the outage" else [first, last])
    if case != "first build":
        await declare(harness, "view", **fields)
        await views.wait("view", timeout=PATIENCE)
        await views.pause("view")

        async def is_paused():
            return (await views.status("view")).state == "paused"

        await eventually(is_paused)
    if case == "written in the outage":
        await db.events.insert_one(first)
    await until(harness, first["at"] + timedelta(seconds=100))
    await db.events.delete_one(first)
    await (declare(harness, "view", **fields) if case == "first build" else views.resume("view"))
    status = await views.wait("view", timeout=PATIENCE)
    [row] = await rows_of(harness, "view")
    assert (row["n"], status.kept, len(status.partial), status.late) == {
        "outage": (2, 1, 0, 0),
        "first build": (1, 0, 1, 0),
        "written in the outage": (1, 0, 0, 1),
    }[case]


@pytest.mark.parametrize("field", ["ta", "v"])
async def test_a_field_that_only_the_documents_show_to_be_no_date_is_an_error(harness, daemon, field):
    await stock(harness.db)
    await declare(harness, "view", pipeline=[], freeze={**FREEZE, "field": field})
    with pytest.raises(ViewError, match=f"needs a date in '{field}'"):
        await harness.views.wait("view", timeout=PATIENCE)


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({}, "expire after 7d, and the view's rows will shrink"),
        ({"freeze": FREEZE}, None),
        ({"pipeline": [{"$match": {"kind": 1}}]}, None),
    ],
)
async def test_explain_warns_of_a_ttl_index_that_would_shrink_rows(harness, fields, warning):
    await harness.db.events.create_index("at", expireAfterSeconds=7 * 86400)
    explanation = await harness.views.explain({"_id": "v", "source": "events", "pipeline": DAILY, **fields})
    assert [warning in each for each in explanation.warnings] == [True] * bool(warning)
    assert set(explanation.warnings) <= set(explanation.advice)


@pytest.mark.soak
async def test_a_thaw_from_before_the_rule_does_not_thaw_a_later_build(harness, daemon):
    db = harness.db
    await stock(db)
    view = await declare(harness, "view", pipeline=VIEWS["rows"]["pipeline"])
    await harness.views.refresh("view", thaw=True)
    await harness.views.declare({**view, **VIEWS["rows"]})
    rows = await rows_of(harness, "view")
    await db.events.delete_many(OLD)
    await harness.views.refresh("view")
    assert_same_rows(await rows_of(harness, "view"), rows)


@pytest.mark.soak
async def test_an_unfinished_build_in_another_target_thaws_nothing_in_this_one(harness):
    db = harness.db
    await stock(db)
    view = await declare(harness, "view", pipeline=DAILY, freeze=FREEZE)
    await harness.start(build_range=3)
    rows = await rows_of(harness, "view")
    await db.events.delete_many(OLD)
    await harness.views.declare({**view, "target": "elsewhere", "max_rows": 1})
    await harness.until_state("view", "errored")
    await harness.views.declare(view)
    assert_same_rows(await rows_of(harness, "view"), rows)


@pytest.mark.parametrize(
    ("source", "joined", "life"), [(None, 99, None), (0, 99, None), (10**7, 0, None), (10**7, 9, 9)]
)
def test_the_ttl_of_a_joined_collection_does_not_vouch_for_the_source(source, joined, life):
    view = Definition.parse({"_id": "view", "source": "events", **VIEWS["distinct"]})
    lives = {"events": source, "kinds": joined}
    facts = {name: Facts("collection", expires_after=seconds) for name, seconds in lives.items()}
    assert make_plan(view, facts, Setting("_part")).shortest_life == life
