"""Documents of a job, or of a restored copy, that become frozen rows."""

import pytest
from bson import ObjectId

from storage import DocumentStorage
from tests.history.usage import (
    AGES,
    USERS,
    applied,
    billable,
    column,
    daily,
    day,
    dying_after,
    expire,
    refused,
    stock,
    stored,
    with_history,
)
from tests.support.harness import PATIENCE

VIEW = daily(overwrite_target=True)


@pytest.fixture
async def job(db):
    """Its totals are 7, where the events give 10."""
    await stock(db)
    await expire(db)
    await db.daily.insert_many(
        {"_id": {"day": day(a), "user": user}, "qty": 7} for a in AGES for user in USERS
    )


async def test_a_job_s_old_documents_freeze_and_the_rest_are_computed(harness, cli, folder, job):
    db = harness.db
    await db.daily.insert_one({"_id": {"day": day(0), "user": "gone"}, "qty": 7})
    assert (await cli("apply", folder(VIEW), "--dry-run", "--json")).json[0]["frozen"] == 6
    await harness.start()
    await applied(harness, VIEW)
    assert await column(db, "qty") == [7] * 6 + [10] * 2
    assert (await harness.views.verify("daily")).ok


@pytest.mark.soak
async def test_documents_that_do_not_fit_are_named_and_nothing_changes(harness, cli, folder, job):
    db = harness.db
    await harness.start()
    await refused(harness, daily(), "target_occupied")
    for unfit, words in (
        ({"user": "nodate"}, "'nodate'} has no date"),
        ({"user": "swapped", "day": day(20)}, "in that order"),
    ):
        await db.daily.insert_one({"_id": unfit, "qty": 1})
        before = await stored(db)
        assert words in (await cli("apply", folder(VIEW))).err
        assert words in await refused(harness, {**VIEW, "max_rows": len(words)}, "target_occupied")
        assert await stored(db) == before
        await db.daily.delete_one({"_id": unfit})


@pytest.mark.soak
async def test_documents_that_lack_a_field_need_a_migrate(harness, job):
    await harness.start()
    await refused(harness, billable(None, overwrite_target=True), "frozen_fields_changed")
    await applied(harness, billable([{"$set": {"billable": "$qty"}}], overwrite_target=True))
    assert await column(harness.db, "billable") == [7] * 6 + [10] * 2


@pytest.mark.soak
@pytest.mark.parametrize("options", [{}, {"partition_by": "org"}], ids=str)
async def test_documents_get_their_keys_by_key_fields_and_a_takeover_resumes(harness, options):
    db = harness.db
    await stock(db)
    await expire(db)
    flat = {"$project": {"_id": 0, "day": "$_id.day", "user": "$_id.user", "qty": 1}}
    view = daily(freeze={"field": "day"}, key_fields=["day", "user"], overwrite_target=True, **options)
    view["pipeline"].append(flat)
    tenant = {"org": "ann"} if options else {}
    await db.daily.insert_many({"day": day(age), "user": "ann", "qty": 7, **tenant} for age in AGES)
    await db.daily.insert_one({"_id": (twin := ObjectId()), "day": day(10), "user": "ann", **tenant})
    await harness.start(max_transaction_rows=2)
    assert f"{twin!r} has the key of" in await refused(harness, view, "target_occupied")
    await db.daily.delete_one({"_id": twin})
    with dying_after(2):
        await refused(harness, {**view, "max_rows": 100}, "died")
        await harness.stop()
    assert await db.daily.count_documents({"_key": {"$exists": True}}) == 2
    await harness.start()
    await harness.views.wait("daily", timeout=PATIENCE)
    page = await DocumentStorage(db, "daily", partition=tenant.get("org")).changes()
    rows = sorted(
        (each.value["day"], each.value["qty"]) for each in page.changed if each.value["user"] == "ann"
    )
    assert rows == [(day(11), 7), (day(10), 7), (day(5), 7), (day(0), 10)]


@pytest.mark.soak
@pytest.mark.parametrize("options", [{}, {"partition_by": "org"}], ids=str)
async def test_a_copy_without_the_daemon_s_records_opens_and_is_not_migrated_again(harness, options):
    db, partition = harness.db, "bob" if options else None
    migrate = [{"$set": {"billable": {"$multiply": ["$billable", 2]}}}]
    await with_history(harness, billable(migrate, **options))
    await harness.stop()
    copy = await stored(db)
    for name in await db.list_collection_names():
        if name != "events":
            await db.drop_collection(name)
    await db.daily.insert_many(copy)
    await db.events.update_many({}, {"$inc": {"qty": 1}})
    await harness.start(max_transaction_rows=3)
    await applied(harness, billable(migrate, overwrite_target=True, **options))
    assert await column(db, "billable", partition) == ([10, 10, 10, 11] if options else [10] * 6 + [11] * 2)
    reader = DocumentStorage(db, "daily", partition=partition)
    version = (await reader.changes()).version
    await harness.views.refresh("daily", timeout=PATIENCE)
    assert not (await reader.changes(version)).reset


@pytest.mark.soak
async def test_history_that_comes_during_an_unfinished_first_build_is_kept(harness):
    db = harness.db
    await stock(db)
    await expire(db)
    await harness.start(build_range=1)
    await refused(harness, {**VIEW, "max_rows": 2}, "too_many_rows")
    await harness.stop()
    await db.daily.insert_one({"_id": {"day": day(20), "user": "ann"}, "qty": 7})
    await harness.views.declare(VIEW)
    await harness.start()
    await harness.views.wait("daily", timeout=PATIENCE)
    assert await column(db, "qty") == [7] + [10] * 4


@pytest.mark.soak
async def test_only_the_documents_that_lack_a_field_are_migrated(harness, job):
    await harness.db.daily.update_many({"_id.day": {"$gte": day(5)}}, {"$set": {"billable": 6}})
    await harness.start()
    await refused(harness, billable(None, overwrite_target=True), "frozen_fields_changed")
    await applied(harness, billable([{"$set": {"billable": "$qty"}}], overwrite_target=True))
    assert await column(harness.db, "billable") == [7] * 4 + [6] * 2 + [10] * 2


IN_BERLIN = {"$dateTrunc": {"date": "$at", "unit": "day", "timezone": "Europe/Berlin"}}
AS_TEXT = {"$dateToString": {"date": "$at", "format": "%Y-%m-%d"}}


@pytest.mark.soak
@pytest.mark.parametrize(
    ("key", "theirs", "words"),
    [
        (None, {"day": f"{day(5):%Y-%m-%d}", "user": "ann"}, "a text, where"),
        (
            {"day": AS_TEXT, "user": "$user"},
            {"day": f"{day(5):%Y-%m-%dT00:00}", "user": "ann"},
            "another form",
        ),
        ({"day": IN_BERLIN, "user": "$user"}, {"day": day(5), "user": "ann"}, "no day in Europe/Berlin"),
        (None, {"day": day(5).replace(hour=1), "user": "ann"}, "no day in UTC"),
        ({"day": AS_TEXT, "user": "$user"}, {"day": day(5), "user": "ann"}, "a date, where"),
        (None, {"day": day(5)}, "none has '_id.user'"),
    ],
)
async def test_a_key_of_another_form_is_refused_and_not_counted_twice(harness, key, theirs, words):
    await stock(harness.db)
    await harness.db.daily.insert_one(document := {"_id": theirs, "qty": 10})
    await harness.start()
    assert words in await refused(harness, daily(key, overwrite_target=True), "target_occupied")
    assert await stored(harness.db) == [document]


@pytest.mark.soak
@pytest.mark.parametrize("date", [AS_TEXT, IN_BERLIN], ids=str)
async def test_the_output_of_the_same_pipeline_is_taken_over(harness, date):
    view = daily({"day": date, "user": "$user"}, overwrite_target=True)
    await stock(harness.db)
    await harness.db.events.insert_one({"at": day(5), "qty": 10})
    await harness.db.events.aggregate([*view["pipeline"], {"$set": {"qty": 7}}, {"$out": "daily"}])
    await harness.start()
    await applied(harness, view)
    assert await column(harness.db, "qty") == [7] * 7 + [10] * 2
