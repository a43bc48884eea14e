"""Writes to a view's target that are not the view's."""

import asyncio

import pytest
from bson import Int64

from materializer import ViewStorage
from storage import DocumentStorage, Forbidden
from tests.support.harness import PATIENCE, metric
from tests.support.oracle import Copy, assert_same_rows

TOTALS = [{"$group": {"_id": "$k", "total": {"$sum": "$n"}}}]
ROWS = [{"_id": k, "total": 1} for k in "abcd"]
A = {"_key": "a"}
KINDS = [{}, {"partition": "t"}]


def raw_writes(rows, scope):
    def setting(query, **fields):
        return lambda: rows.update_many(query, {"$set": fields})

    async def in_transaction():
        async with rows.database.client.start_session() as session, await session.start_transaction():
            await rows.update_one(A, {"$set": {"total": 9}}, session=session)
            await rows.insert_one({**scope, "total": 9}, session=session)

    async def forge():
        await rows.delete_one(A)
        await rows.insert_one({**scope, **A, "_ord": 1, "_seq": "junk"})

    return {
        "insert": lambda: rows.insert_one({**scope, "total": 9}),
        "insert with numbers": lambda: rows.insert_one({**scope, "_key": "z", "_seq": 1, "_ord": 1}),
        "update": setting(A, total=9, more=1),
        "replace": lambda: rows.replace_one(A, {"total": 9}),
        "delete": lambda: rows.delete_one(A),
        "delete all": lambda: rows.delete_many({}),
        "transaction": in_transaction,
        "no partition": lambda: rows.update_many({}, {"$unset": {"_part": "", "total": ""}}),
        "other partition": setting(A, _part="other"),
        "other key": setting(A, _key="z"),
        "key of no text": setting(A, _key=[5, "y"]),
        "number of no type": setting(A, _seq="junk"),
        "number too high": setting(A, _seq=Int64(2**60)),
        "number below zero": setting(A, _seq=-3),
        "one number for all": setting({}, _seq=1),
        "place": setting(A, _ord={"junk": 1}),
        "packed row": setting(A, _json='{"total": 9}', _kid=7),
        "generation": setting(A, _gen="junk"),
        "old generation": setting({}, _gen=-1),
        "forged key": forge,
    }


async def declare(harness, **fields):
    await harness.db.orders.insert_many({"_part": "t", "k": k, "n": 1} for k in "abcd")
    copy = await harness.declare(TOTALS, min_interval=0, **fields)
    await harness.views.wait("view", timeout=PATIENCE)
    return copy


@pytest.mark.parametrize("fields", KINDS)
@pytest.mark.parametrize("most", [10_000, 1])
@pytest.mark.soak
async def test_raw_writes_are_repaired_for_old_and_new_readers(harness, db, fields, most):
    await harness.start(max_transaction_rows=most)
    copy = await declare(harness, **fields)
    await harness.check(copy)
    writes = raw_writes(db.view, {"_part": "t"} if fields else {})
    for name in writes if most > 1 else ["replace", "other key", "one number for all", "forged key"]:
        print("after", name)
        await writes[name]()
        await harness.check(copy)
        await harness.check(Copy(db, copy.view, limit=2))
        assert await db.view.count_documents({}) == len(ROWS)
        assert await db.view.count_documents({"_ord": {"$type": "number"}}) == len(ROWS)


@pytest.mark.parametrize("fields", KINDS)
@pytest.mark.first_case
async def test_raw_writes_to_a_generation_are_repaired(harness, db, fields):
    await harness.start()
    await declare(harness, form="generations", **fields)
    for name, write in raw_writes(db.view, {"_part": "t"} if fields else {}).items():
        print("after", name)
        await write()
        await harness.views.wait("view", timeout=PATIENCE)
        assert_same_rows(await ViewStorage(db, "view").find(), ROWS)
        assert await db.view.count_documents({}) == len(ROWS)


@pytest.mark.parametrize("fields", KINDS)
@pytest.mark.soak
async def test_raw_writes_with_no_daemon_are_repaired_even_if_the_row_has_left(harness, db, fields):
    await harness.start()
    copy = await declare(harness, **fields)
    for name in ("other key", "delete", "replace"):
        await db.orders.insert_one({"_part": "t", "k": "a", "n": 1})
        await harness.check(copy)
        await harness.stop()
        await raw_writes(db.view, {})[name]()
        await db.orders.delete_many({"k": "a"})
        await harness.start()
        await harness.check(copy)
        assert await db.view.count_documents({}) == 3


async def test_a_reader_gets_an_update_whose_number_was_lowered_before_it_came(harness, db):
    await harness.start()
    copy = await declare(harness)
    await harness.check(copy)
    number = (await db.view.find_one(A))["_seq"]
    await db.orders.update_one({"k": "a"}, {"$inc": {"n": 1}})
    await harness.views.wait("view", timeout=PATIENCE)
    await db.view.update_one(A, {"$set": {"_seq": number}})
    await harness.check(copy)


async def test_a_raw_update_costs_readers_that_one_row(harness, db):
    await harness.start()
    copy = await declare(harness)
    await harness.check(copy)
    await db.view.update_one(A, {"$set": {"total": 9}})
    [page] = await harness.check(copy)
    assert ([row.key for row in page.changed], page.reset) == (["a"], False)


@pytest.mark.parametrize("form", ["versioned", "generations"])
@pytest.mark.first_case
async def test_commits_are_not_taken_as_raw_by_their_own_daemon_or_the_next(harness, db, form):
    for _ in range(2):
        daemon = await harness.start()
        await harness.declare(TOTALS, form=form)
        for k in "aab":
            await db.orders.insert_one({"k": k, "n": 1})
            await harness.views.wait("view", timeout=PATIENCE)
        await db.orders.delete_many({"k": "b"})
        await harness.views.wait("view", timeout=PATIENCE)
        await harness.views.wait("view", timeout=PATIENCE)
        assert metric(daemon, "runs_total", strategy="delta") >= 3
        assert not metric(daemon, "fallbacks_total", reason="target_changed")
        await harness.stop()
    daemon = await harness.start()
    await db.view.update_one(A, {"$set": {"total": 9}})
    await harness.views.wait("view", timeout=PATIENCE)
    assert metric(daemon, "fallbacks_total", reason="target_changed") == 1


@pytest.mark.parametrize("form", ["versioned", "generations"])
async def test_applications_can_write_to_a_partition_only_while_no_view_has_it(harness, db, form):
    await harness.start()
    await declare(harness, partition="t", form=form)
    storage = DocumentStorage(db, "view", partition="t")
    with pytest.raises(Forbidden, match="'view'"):
        await storage.set("x", {})
    with pytest.raises(Forbidden):
        await storage.clear()
    await storage.for_partition("free").set("x", {"n": 0})
    await harness.stop()
    await harness.views.remove("view")
    await storage.set("x", {"n": 1})
    assert await storage.get("x") == {"n": 1}
    assert await db.view.count_documents({"_part": "t"}) == len(ROWS) + 1


async def test_a_views_writes_reach_a_watcher_as_neither_own_nor_raw(harness, db):
    await harness.start()
    copy = await declare(harness)
    await harness.check(copy)
    async with copy.storage.watch(own_writes="skip", raw_writes="adopt") as hints, asyncio.timeout(PATIENCE):
        await db.orders.update_one({"k": "a"}, {"$set": {"k": "e"}})
        hint = await anext(hints)
        assert (hint.changed, hint.deleted, hint.reset) == (["e"], ["a"], False)
        await db.orders.delete_one({"k": "b"})
        hint = await anext(hints)
        assert (hint.changed, hint.deleted, hint.reset) == ([], ["b"], False)
    [page] = await harness.check(copy)
    assert sorted(entry.seq for entry in (*page.changed, *page.tombstones)) == [5, 6, 7]


async def test_purging_tombstones_the_rows_of_one_partition(harness, db):
    await harness.start()
    copy = await declare(harness, partition="t")
    await harness.check(copy)
    await copy.storage.for_partition("free").set("x", {})
    await harness.views.remove("view", purge=True)
    [page] = await copy.pull()
    assert (sorted(page.deleted), page.reset, page.as_of) == (list("abcd"), False, None)
    assert await db.view.distinct("_part") == ["free"]
    await harness.check(await harness.declare(TOTALS, partition="t"))


async def test_resetting_makes_readers_start_over_once(harness, db):
    await harness.start()
    copy = await declare(harness)
    await harness.check(copy)
    await harness.views.reset("view")
    await harness.check(copy)
    await db.orders.delete_one({})
    await harness.check(copy)
    assert copy.resets == 2


@pytest.mark.parametrize(
    "own", [{"_key": "mine"}, {}, {"_gen": 3}, {"_key": "mine", "_seq": 1}, {"_seq": 1, "_ord": 1}], ids=str
)
@pytest.mark.parametrize("form", ["versioned", "generations"])
@pytest.mark.first_case
async def test_an_application_s_own_document_stops_the_view_and_is_not_deleted(harness, db, form, own):
    await db.comments.insert_one({"post": 1})
    await harness.start()
    counts = [{"$group": {"_id": "$post", "commentCount": {"$sum": 1}}}, {"$merge": "posts"}]
    await harness.views.declare({"_id": "view", "source": "comments", "pipeline": counts, "form": form})
    await harness.views.wait("view", timeout=30)
    await db.posts.insert_one(post := {"_id": 2, "title": "Mine", **own})
    status = await harness.until_state("view", "errored")
    assert status.error_code == "target_occupied" and "'title'" in status.error
    assert await db.posts.find_one_and_delete({"_id": 2}) == post
    await harness.until_state("view", "ok")


async def test_such_a_document_is_no_row_that_an_earlier_view_left(harness, db):
    await harness.start()
    await declare(harness)
    await harness.views.remove("view")
    await db.view.insert_one(mine := {"_id": 2, "_key": "mine", "total": 5})
    await harness.declare(TOTALS)
    assert (await harness.until_state("view", "errored")).error_code == "target_occupied"
    assert await db.view.find_one({"_id": 2}) == mine
