"""Edits of a view that has frozen rows."""

import pytest

from materializer import ViewError
from materializer.plan import Facts, Setting, make_plan
from materializer.records import TARGETS
from materializer.targets.history.record import shape_of
from materializer.views.definition import Definition
from storage import DocumentStorage
from tests.history.usage import (
    DAY,
    applied,
    billable,
    column,
    daily,
    dying_after,
    expire,
    refused,
    stock,
    stored,
    with_history,
)
from tests.support.harness import PATIENCE
from tests.support.oracle import Copy

IN_TOKYO = {"$dateTrunc": {"date": "$at", "unit": "day", "timezone": "Asia/Tokyo"}}
OTHER_KEYS = {
    "zone": daily({"day": IN_TOKYO, "user": "$user"}),
    "hour": daily({"day": {"$dateTrunc": {"date": "$at", "unit": "hour"}}, "user": "$user"}),
    "part": daily({"day": DAY, "user": "$user", "org": "$org"}),
    "order": daily({"user": "$user", "day": DAY}),
    "key_fields": daily(key_fields=["_id.day", "_id.user"]),
    "collation": daily(collation={"locale": "en", "strength": 2}),
    "earlier stage": daily(pipeline=[{"$set": {"user": {"$toUpper": "$user"}}}, *daily()["pipeline"]]),
}
DOUBLE = [{"$set": {"qty": {"$multiply": ["$qty", 2]}, "billable": "$qty"}}]
"""Shows how often it has run."""
INVOICE = {
    "_id": "invoice",
    "source": "daily",
    "pipeline": [{"$group": {"_id": None, "sum": {"$sum": "$billable"}}}],
}


def shape(document):
    view = Definition.parse(document)
    facts = dict.fromkeys(["events", "users"], Facts("collection"))
    return shape_of(view, make_plan(view, facts, Setting("_part")))


def after(*stages):
    return daily(pipeline=[*daily()["pipeline"], *stages])


@pytest.mark.parametrize("name", OTHER_KEYS)
def test_another_key_is_told_from_the_pipeline(name):
    assert shape(OTHER_KEYS[name])["key"] != shape(daily())["key"]


@pytest.mark.parametrize(
    "view",
    [
        daily(pipeline=[{"$match": {"qty": {"$gt": 0}}}, *daily()["pipeline"], {"$sort": {"qty": 1}}]),
        daily(fields={"qty": {"$max": {"$abs": "$qty"}}}),
        daily({"day": {"$dateTrunc": {"unit": "day", "timezone": "UTC", "date": "$at"}}, "user": "$user"}),
        daily(pipeline=[{"$set": {"d": DAY}}, *daily({"day": "$d", "user": "$user"})["pipeline"]]),
        after({"$set": {"x": 1}}, {"$project": {"qty": {"$add": ["$qty", "$x"]}}}),
    ],
)
def test_a_filter_a_formula_or_a_spelling_changes_neither_key_nor_fields(view):
    assert shape(view) == shape(daily())


@pytest.mark.parametrize(
    "view",
    [
        billable(None),
        daily(stamp="changed"),
        after({"$unset": "qty"}),
        after({"$set": {"qty": {"net": "$qty"}}}),
        after({"$lookup": {"from": "users", "localField": "_id.user", "foreignField": "_id", "as": "u"}}),
    ],
)
def test_other_fields_are_told_from_the_pipeline(view):
    assert [shape(view)[part] == shape(daily())[part] for part in ("key", "fields")] == [True, False]


@pytest.mark.parametrize("stages", [[{"$match": {}}], [{"$unwind": "$a"}], "[{$out: 'a'}]", {"$set": {}}])
def test_migrate_takes_only_stages_that_keep_each_row(stages):
    with pytest.raises(ViewError, match=r"freeze\.migrate"):
        Definition.parse(billable(stages))


def test_migrate_is_no_part_of_the_rule():
    one, other = (Definition.parse(view).freeze for view in (daily(), billable("[{$set: {a: 1}}]")))
    assert (one, one.model_dump()) == (other, other.model_dump())


async def test_a_new_field_needs_a_migrate_which_runs_once_and_reaches_readers(harness):
    db = harness.db
    await with_history(harness, daily(), INVOICE)
    copy, before = Copy(db, daily(), checked=False), await stored(db)
    await copy.pull()
    await refused(harness, OTHER_KEYS["zone"], "frozen_key_changed")
    assert "adds 'billable'" in await refused(harness, billable(None), "frozen_fields_changed")
    assert await stored(db) == before

    await applied(harness, billable(DOUBLE))
    await harness.views.wait("invoice", timeout=PATIENCE)
    assert (await db.invoice.find_one())["sum"] == 80
    resets = copy.resets
    await copy.pull()
    assert ([row["billable"] for row in copy.rows.values()], copy.resets) == ([10] * 8, resets)
    await applied(harness, billable(DOUBLE, max_rows=100))
    assert await column(db, "qty") == [20] * 6 + [10] * 2


@pytest.mark.soak
async def test_another_key_is_refused_under_any_name_and_going_back_mends_it(harness):
    await with_history(harness, daily())
    before = await stored(harness.db)
    for view in OTHER_KEYS.values():
        await refused(harness, {**view, "freeze": {**view["freeze"], "migrate": []}}, "frozen_key_changed")
    await refused(harness, {**OTHER_KEYS["hour"], "freeze": None}, "frozen_key_changed")
    for name in ("daily", "renamed"):
        await harness.views.remove("daily")
        await refused(harness, {**OTHER_KEYS["zone"], "_id": name, "target": "daily"}, "frozen_key_changed")
    await applied(harness, {**daily(), "_id": "renamed", "target": "daily"})
    assert await stored(harness.db) == before
    await harness.views.remove("renamed", purge=True)
    await applied(harness, OTHER_KEYS["zone"])


@pytest.mark.soak
async def test_with_no_frozen_rows_any_edit_passes(harness):
    await with_history(harness, daily(freeze={"after": "6d"}, target="other"))
    await harness.db.events.delete_many({})
    await applied(harness, daily())
    await harness.db.events.insert_one({"at": (await harness.db.command("hello"))["localTime"], "qty": 1})
    for view in (daily(), OTHER_KEYS["hour"], billable(None)):
        await applied(harness, view)
    assert await column(harness.db, "billable") == [1]


@pytest.mark.soak
async def test_a_migrate_that_stays_in_the_file_does_no_harm_and_excuses_nothing(harness):
    db = harness.db
    await with_history(harness, billable(DOUBLE))
    for view in (billable(None), billable(DOUBLE)):
        await applied(harness, view)
    assert await column(db, "qty") == [10] * 8

    def wider(migrate, *names):
        return daily(freeze={"migrate": migrate}, fields={n: {"$sum": 1} for n in ("billable", *names)})

    assert "earlier edit" in await refused(harness, wider(DOUBLE, "a"), "frozen_fields_changed")
    await applied(harness, wider([], "a"))
    await refused(harness, wider([], "a", "b"), "frozen_fields_changed")
    for view in (wider(None, "a"), wider([], "a", "b")):
        await applied(harness, view)
    assert await column(db, "b") == [None] * 6 + [1] * 2


@pytest.mark.soak
async def test_a_failing_migrate_changes_nothing(harness):
    await with_history(harness, daily(), max_transaction_rows=2)
    before = await stored(harness.db)
    by_zero = {"$divide": [1, {"$cond": [{"$eq": ["$_id.user", "bob"]}, 0, 1]}]}
    assert "'bob'" in await refused(harness, billable([{"$set": {"billable": by_zero}}]), "migrate_failed")
    for change in ({"_id.user": "x"}, {"_id.day": "$$NOW"}):
        await refused(harness, billable([{"$set": {"billable": 1, **change}}]), "migrate_failed")
    await refused(harness, billable([{"$set": {"bilable": 1}}]), "frozen_fields_changed")
    await applied(harness, daily())
    assert await stored(harness.db) == before


@pytest.mark.soak
@pytest.mark.parametrize("commits", [2, 5], ids=["half way", "before the rebuild"])
@pytest.mark.parametrize("options", [{}, {"partition_by": "org"}, {"together": "bills"}], ids=str)
async def test_a_migration_resumes_and_has_no_as_of_meanwhile(harness, options, commits):
    db, partition = harness.db, "ann" if "partition_by" in options else None
    fellow = {"_id": "fellow", "source": "events", "pipeline": [], **options}
    await with_history(harness, billable(None, **options), fellow, max_transaction_rows=2)
    with dying_after(commits):
        await refused(harness, billable(DOUBLE, **options), "died")
        await harness.stop()
    assert await db.daily.count_documents({"qty": 20}) == min(2 * commits, 8)
    for name in ["daily", *["fellow"] * ("together" in options)]:
        assert (await DocumentStorage(db, name, partition=partition).changes()).as_of is None
    await harness.start()
    await harness.views.wait("daily", timeout=PATIENCE)
    assert await column(db, "qty", partition) == ([20, 20, 20, 10] if partition else [20] * 6 + [10] * 2)
    assert await db.daily.count_documents({"qty": 20}) == 6


async def test_a_migration_waits_for_an_earlier_one_that_is_half_way(harness):
    plus_one = billable([{"$set": {"qty": {"$add": ["$qty", 1]}}}])
    await with_history(harness, billable(None), max_transaction_rows=2)
    with dying_after(2):
        await refused(harness, billable(DOUBLE), "died")
        await harness.stop()
    await harness.views.declare(plus_one)
    await harness.start()
    await refused(harness, plus_one, "migrate_failed")
    for view in (billable(DOUBLE), plus_one):
        await applied(harness, view)
    assert await column(harness.db, "qty") == [21] * 6 + [10] * 2


@pytest.mark.soak
async def test_apply_foresees_the_refusals_also_for_a_record_with_no_history(harness, cli, folder):
    db = harness.db
    await with_history(harness, daily())
    for is_of_an_earlier_release in (False, True):
        if is_of_an_earlier_release:
            await harness.stop()
            await db[TARGETS].update_many({}, {"$unset": {"history": ""}})
        failing = billable([{"$set": {"billable": {"$toInt": "$_id.user"}}}])
        for view, words in (
            (OTHER_KEYS["zone"], "6 frozen rows"),
            (billable(None), "adds"),
            (failing, "fails"),
        ):
            for flags in (["--dry-run"], []):
                result = await cli("apply", folder(view), *flags)
                assert (result.status, words in result.err) == (1, True), result
        assert await harness.views.definition("daily") == daily()
    (report,) = (await cli("apply", folder(billable(DOUBLE)), "--dry-run", "--json")).json
    assert report["frozen"] == 6
    await harness.start()
    await harness.views.wait("daily", timeout=PATIENCE)
    assert await column(db, "qty") == [10] * 8
    await refused(harness, OTHER_KEYS["zone"], "frozen_key_changed")


@pytest.mark.soak
async def test_an_edit_that_adds_freeze_cannot_freeze_rows_of_another_key(harness):
    await stock(harness.db)
    await harness.start()
    await applied(harness, {**daily(), "freeze": None})
    await refused(harness, OTHER_KEYS["zone"], "frozen_key_changed")
    await applied(harness, daily())
    await expire(harness.db)
    assert await column(harness.db, "qty") == [10] * 8
