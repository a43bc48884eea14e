"""What `freeze.field` stands for, and the rules that are refused."""

import json
import math
import re
from datetime import UTC, datetime, timedelta

import pytest

from materializer import ViewError
from materializer.plan import Facts, Setting, make_plan
from materializer.records import VIEWS
from materializer.views.definition import Definition
from tests.support.harness import PATIENCE

HOUR, DAY = 3600, 86400
LA = "America/Los_Angeles"


def trunc(unit, date="$at", **options):
    return {"$dateTrunc": {"date": date, "unit": unit, **options}}


def text(format, date="$at", **options):
    return {"$dateToString": {"date": date, "format": format, **options}}


def by(key, **fields):
    return {"$group": {"_id": key, "n": {"$sum": 1}, **fields}}


def view(*pipeline, field="_id", after="3d"):
    return {
        "_id": "v",
        "source": "events",
        "pipeline": list(pipeline),
        "freeze": {"field": field, "after": after},
    }


def planned(definition, life=None):
    return make_plan(
        Definition.parse(definition), {"events": Facts("collection", expires_after=life)}, Setting("p")
    )


YEAR_AND_MONTH = {"year": {"$year": "$at"}, "month": {"$month": "$at"}}


@pytest.mark.parametrize(
    ("pipeline", "field", "period", "zone"),
    [
        ([], "at", 0, None),
        ([by("$at")], "_id", 0, None),
        ([by(trunc("minute", binSize=15))], "_id", 900, None),
        ([by(trunc("day", timezone=LA))], "_id", 25 * HOUR, None),
        ([by(text("%Y-%m-%d", timezone=LA))], "_id", 25 * HOUR, LA),
        ([by(text("%Y-%m-%dT%H", timezone="+05:30"))], "_id", HOUR, "+05:30"),
        ([by(text("%Y-%m-01"))], "_id", 31 * DAY, None),
        ([by(text("%Y-%m-%d", trunc("week")))], "_id", 7 * DAY, None),
        ([by(text("%Y-%m-%d", timezone="$zone"))], "_id", 37 * HOUR, None),
        ([by({"$substrCP": ["$at", 0, 10]})], "_id", 37 * HOUR, None),
        ([by({"$substrCP": [text("%Y-%m-%d", timezone="-03"), 0, 7]})], "_id", 31 * DAY, "-03"),
        ([by({"$toDate": text("%Y-%m-%d")})], "_id", DAY, None),
        ([by({"$dateFromParts": YEAR_AND_MONTH})], "_id", 31 * DAY, None),
        ([by({"$subtract": ["$at", {"$mod": [{"$toLong": "$at"}, 60_000]}]})], "_id", 60, None),
        ([by(YEAR_AND_MONTH, at={"$min": "$at"})], "at", 31 * DAY, None),
        ([by(trunc("day"), at={"$max": "$at"})], "at", DAY, None),
        ([by("$session", at={"$max": "$at"})], "at", None, None),
        (
            [by(trunc("day")), by(trunc("month", "$_id")), {"$project": {"a.b": "$_id"}}],
            "a.b",
            31 * DAY,
            None,
        ),
        (
            [{"$set": {"d": {"$ifNull": [trunc("day"), None]}}}, by({"d": "$d"}), {"$replaceWith": "$_id"}],
            "d",
            DAY,
            None,
        ),
        ([by("$k", all={"$push": "$$ROOT"}), {"$unwind": "$all"}], "all.at", None, None),
    ],
)
def test_the_pipeline_shows_the_period_and_the_zone(pipeline, field, period, zone):
    dating = planned(view(*pipeline, field=field, after="99d")).dating
    assert (dating.period, dating.zone) == (period, zone)


@pytest.mark.parametrize(
    ("pipeline", "field", "said"),
    [
        ([by({"day": trunc("day")})], "_id.dya", "no such field. Set `freeze.field` to '_id.day'"),
        ([by({"day": trunc("day")})], "_id", "it is a document"),
        ([by(trunc("day"))], "n", "it is a number"),
        ([by(YEAR_AND_MONTH)], "_id.month", "it is a number"),
        ([{"$unset": "at"}], "at", "no such field"),
        ([{"$project": {"v": 1}}], "at", "no such field"),
        *(([by(text(each))], "_id", "cannot be read") for each in ("%d/%m/%Y", "%Y-%d-%m", "%Y", "%G-%V")),
    ],
)
def test_a_field_that_holds_no_date_is_refused(pipeline, field, said):
    with pytest.raises(ViewError, match=said) as raised:
        planned(view(*pipeline, field=field))
    assert raised.value.code == "refused"


@pytest.mark.parametrize(
    ("definition", "life"),
    [
        (view(by(trunc("month"))), None),
        (view(by(trunc("month"))), math.inf),
        (view(by(trunc("month", timezone=LA))), 32 * DAY),
        (view(by(trunc("day")), after="7d"), 7 * DAY),
        (view(by(trunc("day")), after="3d"), 25 * HOUR),
        (view(by(trunc("day", timezone=LA)), after="1d"), 0),
        (view(by(text("%Y-%m-%d", timezone="$zone")), after="26h"), 7 * DAY),
        (view(by(trunc("day"), at={"$max": "$at"}), field="at", after="6d"), 7 * DAY),
        (view(by("$at"), after=100), 100),
    ],
)
def test_the_time_that_a_refusal_gives_is_accepted(definition, life):
    with pytest.raises(ViewError) as raised:
        planned(definition, life)
    [after] = re.findall(r"Set `freeze.after` to (\w+)\.", str(raised.value))
    planned({**definition, "freeze": {**definition["freeze"], "after": after}}, life)


JOIN = {"$lookup": {"from": "events", "localField": "_id", "foreignField": "user", "as": "e"}}


def planned_for_users(*pipeline, after):
    facts = {"users": Facts("collection"), "events": Facts("collection", expires_after=7 * DAY)}
    return make_plan(
        Definition.parse({**view(*pipeline, after=after), "source": "users"}), facts, Setting("p")
    )


@pytest.mark.parametrize(
    "pipeline",
    [
        [{"$unionWith": "events"}, by(trunc("day"))],
        [JOIN, {"$unwind": "$e"}, by(trunc("day", "$e.at"))],
        [JOIN, {"$unwind": "$e"}, {"$replaceWith": "$e"}, by(text("%Y-%m-%d"))],
    ],
)
def test_the_ttl_counts_of_every_collection_that_gives_the_date(pipeline):
    assert planned_for_users(*pipeline, after="3d").shortest_life == 7 * DAY
    with pytest.raises(ViewError, match="documents of 'events' expire"):
        planned_for_users(*pipeline, after="8d")


def test_the_ttl_of_another_joined_collection_refuses_nothing():
    assert planned_for_users(JOIN, {"$unwind": "$e"}, by(trunc("day")), after="8d").shortest_life is None


def test_check_refuses_what_the_pipeline_shows(command, tmp_path):
    for wrong, said in (
        (view(by(trunc("month"))), "33d"),
        (view(by(trunc("day")), field="day"), "no such field"),
    ):
        (path := tmp_path / "v.json").write_text(json.dumps(wrong))
        result = command("check", str(path))
        assert result.status == 1
        assert said in result.err


@pytest.mark.soak
async def test_apply_and_the_daemon_refuse_months_that_outlast_their_documents(harness, cli, tmp_path):
    await harness.db.events.create_index("at", expireAfterSeconds=7 * DAY)
    monthly = view(by(trunc("month")), after="33d")
    (path := tmp_path / "v.json").write_text(json.dumps(monthly))
    result = await cli("apply", str(path))
    assert result.status == 1
    assert re.search("Freeze the days .* `after: 3d`, and sum them into months", result.err)
    await harness.db[VIEWS].insert_one(monthly)
    await harness.start()
    assert (await harness.until_state("v", "errored")).error_code == "refused"


@pytest.mark.parametrize("key", [trunc("day"), pytest.param(text("%Y-%m-%d"), marks=pytest.mark.soak)])
@pytest.mark.soak
async def test_verify_and_a_preview_pass_over_a_bad_document_under_a_frozen_row(harness, key):
    db, now = harness.db, datetime.now(UTC)
    await db.events.create_index("at", expireAfterSeconds=30 * DAY)
    await db.events.insert_many({"at": now - timedelta(days=days), "v": "1"} for days in (0, 9))
    definition = view({"$set": {"v": {"$toInt": "$v"}}}, by(key, total={"$sum": "$v"}))
    await harness.views.declare(definition)
    await harness.start()
    await harness.views.wait("v", timeout=PATIENCE)
    await db.events.insert_one({"at": now - timedelta(days=9), "v": "bad"})
    verification = await harness.views.verify("v")
    assert (verification.ok, verification.rows, verification.frozen) == (True, 1, 1)
    doubled = view(definition["pipeline"][0], by(key, total={"$sum": {"$multiply": ["$v", 2]}}))
    assert (await harness.views.preview(doubled)).changed == 1
