"""`new Date()` and `Date.now()` in view files."""

from datetime import UTC, datetime, timedelta
from itertools import product
from random import Random
from unittest.mock import ANY

import bson
import pytest
from bson import Int64

from materializer.errors import ViewError
from materializer.files import read_views
from materializer.pipeline.analysis.bounds import at_time
from tests.support.harness import PATIENCE, eventually

DAY_AGO = {"$add": ["$$NOW", Int64(-86_400_000)]}
IS_DATE = {"at": {"$type": "date"}}


@pytest.fixture
def read(tmp_path):
    def read(stages, before=""):
        path = tmp_path / "job.js"
        path.write_text(f"{before}\ndb.events.aggregate([{stages}])")
        [view] = read_views(path)
        return view

    return read


def comparison(operator, time):
    return {"$expr": {operator: ["$at", time]}}


def bound(operator, time):
    """What a query's bound on `at` becomes. Its branch for arrays is left to the tests that run it."""
    return {"$expr": {"$cond": [{"$isArray": "$at"}, {operator: [ANY, time]}, {operator: ["$at", time]}]}}


def assert_stages(view, *stages):
    assert repr(view.definition["pipeline"]).count("Int64") == repr(stages).count("Int64")
    assert view.definition["pipeline"] == list(stages)


@pytest.mark.parametrize(
    ("before", "time", "meant"),
    [
        ("", "new Date()", "$$NOW"),
        ("", "ISODate()", "$$NOW"),
        ("", "new Date(Date.now())", "$$NOW"),
        ("", "new Date(Date.now() - 24*3600*1000)", DAY_AGO),
        ("", "new Date(new Date().getTime() - 864e5)", DAY_AGO),
        ("", "new Date(ISODate() - 864e5)", DAY_AGO),
        ("", "new Date(+new Date - 864e5)", DAY_AGO),
        ("", "new Date(5 + Date.now())", {"$add": ["$$NOW", Int64(5)]}),
        ("const now = new Date(), D = 864e5; const t = new Date(now.valueOf() - 2*D + D)", "t", DAY_AGO),
        ("const d = new Date(); d.setDate(d.getDate() - 1)", "d", DAY_AGO),
        ("const now = new Date(), d = new Date(now); d.setUTCDate(now.getUTCDate() - 2 + 1)", "d", DAY_AGO),
        ("const d = new Date(), same = d; same.setHours(d.getHours() - 2 * 12)", "d", DAY_AGO),
        ("const now = new Date(), d = new Date(now); d.setDate(d.getDate() - 1)", "now", "$$NOW"),
        (
            "const d = new Date(); d.setMilliseconds(d.getMilliseconds() - 3e9)",
            "d",
            {"$add": ["$$NOW", Int64(-3_000_000_000)]},
        ),
        ("const d = new Date(); d.setTime(d.getTime() - 864e5)", "d", DAY_AGO),
        ("", "new Date(new Date().setDate(new Date().getDate() - 1))", DAY_AGO),
        (
            "const d = new Date(); d.setDate(d.getDate() - 1); d.setUTCHours(0, 0, 0, 0)",
            "d",
            {"$dateTrunc": {"date": DAY_AGO, "unit": "day"}},
        ),
    ],
)
def test_a_bound_becomes_now(read, before, time, meant):
    view = read(f"{{$match: {{at: {{$gte: {time}}}}}}}", before)
    assert_stages(view, {"$match": {"$and": [IS_DATE, bound("$gte", meant)]}})
    assert "became $$NOW" in view.notes[-1]


def test_a_setter_does_not_reach_an_earlier_call(tmp_path):
    path = tmp_path / "job.js"
    path.write_text("""
        const d = new Date(), stages = [{$match: {at: {$gte: d}}}]
        db.createView("before", "events", stages)
        d.setDate(d.getDate() - 1)
        db.createView("after", "events", stages)
    """)
    before, after = read_views(path)
    assert_stages(before, {"$match": {"$and": [IS_DATE, bound("$gte", "$$NOW")]}})
    assert_stages(after, {"$match": {"$and": [IS_DATE, bound("$gte", DAY_AGO)]}})
    assert ["daylight saving" in " ".join(view.notes) for view in (before, after)] == [False, True]


@pytest.mark.soak
async def test_the_server_takes_a_date_that_was_moved_by_the_calendar(read, db):
    now = datetime.now(UTC)
    await db.events.insert_many({"_id": age, "at": now - timedelta(days=age)} for age in (0, 26, 34))
    moves = "const d = new Date(); d.setMonth(d.getMonth() - 1); d.setUTCHours(0, 0, 0, 0)"
    view = read("{$match: {at: {$gte: d}}}", moves)
    assert [row["_id"] async for row in await db.events.aggregate(view.definition["pipeline"])] == [0, 26]
    assert "in UTC" in " ".join(view.notes)


def test_other_conditions_stay(read):
    view = read(
        "{$match: {$and: [{a: 1}], at: {$gt: new Date(now - 864e5), $ne: 1, $lt: now}}}", "now = ISODate()"
    )
    conditions = [{"a": 1}, IS_DATE, bound("$gt", DAY_AGO), bound("$lt", "$$NOW")]
    assert_stages(view, {"$match": {"$and": conditions, "at": {"$ne": 1}}})


def test_an_expression_gets_only_the_time_at_any_depth(read):
    match = "{$match: {$or: [{$expr: {$lt: ['$at', new Date()]}}, {$expr: {$lt: ['$at', Date.now()]}}]}}"
    either = [comparison("$lt", "$$NOW"), comparison("$lt", {"$toLong": "$$NOW"})]
    assert_stages(read(f"{{$facet: {{a: [{match}]}}}}"), {"$facet": {"a": [{"$match": {"$or": either}}]}})


def test_a_pipeline_text_in_a_view_document_is_read_too(tmp_path):
    path = tmp_path / "view.yaml"
    path.write_text("_id: v\nsource: s\npipeline: |\n  [{$match: {at: {$lt: new Date()}}}, {$out: 't'}]")
    assert_stages(read_views(path)[0], {"$match": {"$and": [IS_DATE, bound("$lt", "$$NOW")]}}, {"$out": "t"})


def nested(random, dates, depth):
    """A value with dates and other types under the names `a` and `b`, in documents and arrays."""
    kind = random.choice(["leaf", "array", "document", "document"]) if depth else "leaf"
    if kind == "array":
        return [nested(random, dates, depth - 1) for _ in range(random.randrange(4))]
    if kind == "document":
        return {name: nested(random, dates, depth - 1) for name in "ab" if random.random() < 0.8}
    return random.choice([*dates, *dates, None, 5, "text", True, bson.Timestamp(1, 1), bson.MaxKey()])


async def test_the_server_finds_what_the_script_would(read, db):
    random, now = Random(0), datetime.now(UTC)
    dates = [now + timedelta(days=days) for days in (-3, -1, 1)]
    documents = [{"_id": n, "a": nested(random, dates, random.randrange(6))} for n in range(3000)]
    await db.events.insert_many([{"_id": -1}, *documents])
    times = {"NOW": ("new Date()", now), "PAST": ("new Date(Date.now() - 1728e5)", now - timedelta(days=2))}
    conditions = [*({name: "NOW"} for name in ("$gt", "$gte", "$lt", "$lte")), {"$gte": "PAST", "$lt": "NOW"}]
    for path, condition in product(["a", "a.b", "a.b.a"], conditions):
        script = ", ".join(f"{name}: {times[time][0]}" for name, time in condition.items())
        query = {path: {name: times[time][1] for name, time in condition.items()}}
        for written, meant in [("%s", query), ("{$nor: [%s]}", {"$nor": [query]})]:
            view = read("{$match: %s}" % (written % f"{{'{path}': {{{script}}}}}"))
            rows = await db.events.aggregate([*view.definition["pipeline"], {"$project": {"_id": 1}}])
            expected = set(await db.events.distinct("_id", meant))
            assert {row["_id"] async for row in rows} == expected, meant
            assert 0 < len(expected) < len(documents)


@pytest.mark.soak
async def test_a_bound_is_incremental_and_follows_the_clock_through_arrays(read, harness, db):
    now, far = datetime.now(UTC), datetime(2099, 1, 1)
    await db.events.create_index("installments.due")
    await db.events.insert_many(
        [{"installments": {"due": far}}, {"installments": {"due": datetime(2001, 1, 1)}}]
    )
    view = read("{$match: {'installments.due': {$lt: new Date()}}}").definition
    await harness.views.declare(view)
    await harness.start()
    status = await harness.views.wait("job", timeout=PATIENCE)
    assert (status.strategy, status.rows, status.table_bytes) == ("rows", 1, 0)

    soon = datetime.now(UTC) + timedelta(seconds=1.5)
    dues = {"never": [far], "soon": [far, soon, None], "late": [now - timedelta(days=1), far]}
    await db.events.insert_many(
        {"_id": k, "installments": [{"due": at} for at in v]} for k, v in dues.items()
    )
    await eventually(lambda: db.job.find_one({"_id": "soon"}))
    assert await db.job.distinct("_id", {"_id": {"$type": "string"}}) == ["late", "soon"]


@pytest.mark.parametrize(
    ("move", "now", "then"),
    [
        ("setUTCMonth(d.getUTCMonth() - 1)", datetime(2025, 3, 31, 7), datetime(2025, 3, 3, 7)),
        ("setUTCMonth(d.getUTCMonth() + 13)", datetime(2025, 1, 15, 7), datetime(2026, 2, 15, 7)),
        ("setUTCFullYear(d.getUTCFullYear() - 1)", datetime(2024, 2, 29), datetime(2023, 3, 1)),
    ],
)
async def test_a_day_that_a_month_lacks_runs_on_as_in_javascript(read, db, move, now, then):
    view = read("{$match: {$expr: {$lt: ['$at', d]}}}", f"const d = new Date(); d.{move}")
    time = at_time(view.definition["pipeline"][0]["$match"]["$expr"]["$lt"][1], now)
    assert await (await db.aggregate([{"$documents": [{"at": time}]}])).to_list() == [{"at": then}]


@pytest.mark.parametrize(
    ("before", "stage", "line", "said"),
    [
        ("const d = new Date(); d.setHours(0, 0, 0, 0)", "", 1, "$dateTrunc"),
        ("const d = new Date(); d.setDate(1)", "", 1, "$dateTrunc"),
        ("const d = new Date(); d.setDate(d.getDay() - 1)", "", 1, "not supported"),
        ("const d = new Date(); d.setDate(d.getDate() - 0.5)", "", 1, "whole number"),
        ("const d = new Date(); d.setDate(d.getDate() - d.getDay())", "", 1, "getDay()"),
        ("const d = new Date(Date.now() - 864e5); d.setDate(new Date().getDate())", "", 1, "not supported"),
        ("const d = new Date(); d.setMonth(d.getMonth() - 1e9)", "", 1, "range"),
        ("const d = new Date();" + " d.setUTCHours(0, 0, 0, 0);" * 9, "", 1, "too many"),
        ("", "{$match: {year: new Date().getFullYear()}}", 2, "getFullYear()"),
        ("", "{$match: {at: {$gt: new Date(new Date().setHours(0))}}}", 2, "setUTCHours(0, 0, 0, 0)"),
        ("", "{$match: {at: new Date()}}", 2, "$dateTrunc"),
        ("", "{$match: {at: {$in: [new Date()]}}}", 2, "Equality"),
        ("", "{$match: {$expr: {$eq: ['$at', new Date()]}}}", 2, "Equality"),
        ("", "{$match: {at: {$gt: Date.now() - 5}}}", 2, "$toLong"),
        ("", "{$match: {at: {$gt: new Date(new Date() + 5)}}}", 2, "gives a text"),
        ("", "{$match: {at: {$gt: new Date(5 - Date.now())}}}", 2, "Only milliseconds"),
        ("", "{$match: {at: {$gt: new Date(Date.now() - NaN)}}}", 2, "range"),
        ("", "{$match: {at: {$gt: NumberLong(Date.now())}}}", 2, "not supported"),
        ("", "{$match: {'at.0': {$gt: new Date()}}}", 2, "$arrayElemAt"),
        ("", "{$match: {at: {$elemMatch: {$gt: new Date()}}}}", 2, "would freeze"),
        ("", "{$set: {age: {$subtract: [new Date(), '$at']}}}", 2, '"$$NOW"'),
        ("", "{$match: new Date()}", 2, "malformed"),
    ],
)
def test_what_has_no_single_meaning_is_refused_at_its_line(read, before, stage, line, said):
    with pytest.raises(ViewError) as refusal:
        read(stage, before)
    assert f"job.js, line {line}," in refusal.value.cause
    assert said in str(refusal.value)


@pytest.mark.parametrize(
    ("stages", "left"),
    [
        ("{$set: {at: new Date()}}, {$merge: 'v'}", []),
        (
            "{$addFields: {n: 1, at: ISODate()}}, {$sort: {n: 1}}",
            [{"$addFields": {"n": 1}}, {"$sort": {"n": 1}}],
        ),
        ("{$project: {_id: 0, n: 1, at: new Date()}}", [{"$project": {"_id": 0, "n": 1}}]),
        ("{$project: {at: new Date()}}", [{"$project": {"_id": 1}}]),
        ("{$project: {n: 1, at: {$literal: new Date()}}}", [{"$project": {"n": 1}}]),
        ("{$project: {_id: 0, at: new Date()}}", [{"$replaceWith": {}}]),
        ("{$group: {_id: '$n', at: {$first: new Date()}}}", [{"$group": {"_id": "$n"}}]),
        ("{$set: {at: new Date()}}, {$project: {at: 1}}", [{"$project": {"at": 1}}]),
    ],
)
async def test_a_stamp_leaves_the_pipeline(read, db, stages, left):
    view = read(stages)
    assert_stages(view, *left)
    assert view.definition["stamp"] == "at"
    assert 'stamp: "at"' in view.notes[-1]
    await db.events.insert_one({"n": 1, "other": 2})
    assert len(await (await db.events.aggregate(left)).to_list()) == 1


@pytest.mark.parametrize(
    "stages",
    [
        "{$set: {at: new Date()}}, {$match: {at: {$ne: null}}}",
        "{$set: {at: new Date()}}, {$set: {copy: '$$ROOT'}}",
        "{$set: {at: new Date()}}, {$project: {n: 1}}",
        "{$set: {at: new Date()}}, {$unionWith: 'other'}",
        "{$set: {at: new Date(Date.now() + 5)}}",
        "{$set: {at: Date.now()}}",
        "{$set: {at: new Date(new Date().setUTCHours(0, 0, 0, 0))}}",
        "{$set: {'meta.at': new Date()}}",
        "{$set: {a: new Date(), b: new Date()}}",
        "{$group: {_id: 1, at: {$push: new Date()}}}",
        "{$facet: {a: [{$set: {at: new Date()}}]}}",
    ],
)
def test_what_is_no_stamp_is_refused(read, stages):
    with pytest.raises(ViewError, match=r"line 2, .*would freeze.*\$\$NOW"):
        read(stages)


def test_a_given_stamp_is_not_replaced(tmp_path):
    path = tmp_path / "view.js"
    path.write_text("[{_id: 'v', source: 's', stamp: 'seen', pipeline: [{$set: {at: new Date()}}]}]")
    with pytest.raises(ViewError, match="one stamp"):
        read_views(path)
