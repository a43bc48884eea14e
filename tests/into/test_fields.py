"""The owned fields follow the rows, whatever the application does, and nothing else changes."""

import bson
import pytest
from bson import Binary, Decimal128, Int64, ObjectId, Regex

from materializer import ViewError
from storage.server.driver import RAW
from tests.into.blog import COUNTING, COUNTS, NAMES, counts, error_of, held, modified, on, profiled, settled
from tests.support.harness import PATIENCE


async def test_a_counter_stays_right_whatever_the_application_does(harness, db, posts):
    await harness.start()
    await harness.views.declare(COUNTS)
    assert await counts(harness) == [0, 1, 2, 3]
    assert (await harness.views.status("counts")).into == "posts"

    await db.comments.insert_many([{"post": 0}, {"post": 4}, {"post": 99}])
    await db.comments.delete_many({"post": 1})
    await posts.insert_many([{"_id": 4}, {"_id": 5}])
    await posts.replace_one({"_id": 2}, {"title": "replaced"})
    await posts.update_one({"_id": 3}, {"$set": {"commentCount": 3.0, "title": "saved"}})
    await settled(harness)
    expected = [
        {"_id": 0, "title": "post 0", "commentCount": 1},
        {"_id": 1, "title": "post 1", "commentCount": 0},
        {"_id": 2, "title": "replaced", "commentCount": 2},
        {"_id": 3, "title": "saved", "commentCount": 3},
        {"_id": 4, "commentCount": 1},
        {"_id": 5, "commentCount": 0},
    ]
    stored = await posts.with_options(codec_options=RAW).find().sort("_id").to_list()
    assert [each.raw for each in stored] == list(map(bson.encode, expected))

    await db.create_collection("backup", clusteredIndex={"key": {"_id": 1}, "unique": True})
    await db.backup.insert_many({"_id": n, "commentCount": 7} for n in range(3))
    await db.backup.rename("posts", dropTarget=True)
    assert await counts(harness) == [1, 0, 2]
    await posts.drop()
    await settled(harness)
    assert "posts" not in await db.list_collection_names()
    await posts.insert_one({"_id": 3, "commentCount": 1})
    assert await counts(harness) == [3]
    assert [index["name"] async for index in await posts.list_indexes()] == ["_id_"]


async def test_a_collection_gets_a_field_from_its_own_join_and_other_views_see_it(harness, db):
    await db.customers.insert_many([{"_id": 1, "name": "Ada"}, {"_id": 2, "name": "Bo"}])
    await db.orders.insert_many({"_id": n, "customer": n} for n in (1, 2, 3))
    await harness.start()
    await harness.views.declare(NAMES)
    by_name = await harness.declare([{"$group": {"_id": "$customerName", "n": {"$sum": 1}}}])

    async def names():
        await settled(harness, "names")
        await harness.check(by_name)
        return [each.get("customerName", "-") async for each in db.orders.find().sort("_id")]

    assert await names() == ["Ada", "Bo", "-"]
    await db.customers.update_one({"_id": 1}, {"$set": {"name": "ADA"}})
    await db.orders.update_one({"_id": 2}, {"$set": {"customer": 9}})
    assert await names() == ["ADA", "-", "-"]
    assert {row["_id"] for row in by_name.rows.values()} == {"ADA", None}

    async with profiled(db) as entries:  # a right value must not be unset while its row is still to come
        await db.orders.insert_one({"_id": 4, "customer": 2, "customerName": "Bo"})
        assert await names() == ["ADA", "-", "-", "Bo"]
    assert not on(entries, "orders", "update")


@pytest.mark.first_case
@pytest.mark.parametrize(
    "tenants", [{"partition_by": "shop"}, {}, {"partition": "a", "partition_field": "shop"}]
)
async def test_on_finds_documents_by_any_kind_of_value_also_once_the_row_is_gone(harness, db, tenants):
    codes = [5, "5", "a", "A", ObjectId(), 2.5, {"x": 1}, Binary(b"1"), Int64(2**40), "null", "a\\xff", True]
    await db.products.insert_many({"shop": "a", "code": code, "name": n} for n, code in enumerate(codes))
    others = [Decimal128("5.0"), [5], None, Regex("a")]
    await db.create_collection("lines", collation={"locale": "en", "strength": 2})
    await db.lines.insert_many(
        {"_id": n, "shop": "a", "product": {"code": code}} for n, code in enumerate([*codes, *others])
    )
    await harness.start()
    pipeline = [{"$project": {"_id": 0, "product": {"code": "$code", "name": "$name"}}}]
    into = {"collection": "lines", "on": "product.code"}
    await harness.views.declare(
        {"_id": "v", "source": "products", "pipeline": pipeline, "into": into, **tenants}
    )

    async def names():
        await settled(harness, "v")
        return [line["product"].get("name") async for line in db.lines.find().sort("_id")]

    assert await names() == [*range(len(codes)), 0, None, None, None]
    await db.lines.update_one({"_id": 2}, {"$set": {"product.code": "A"}})
    await db.products.delete_one({"code": 5})
    assert await names() == [None, 1, 3, *range(3, len(codes)), *[None] * 4]
    await db.products.delete_many({"name": {"$ne": 10}})
    assert set(await names()) == {None, 10}
    await db.products.delete_many({})
    assert set(await names()) == {None}
    assert await harness.views.verify("v")


async def test_a_row_reaches_only_the_documents_of_its_tenant(harness, db):
    shops = ["a", "A", "b", ["a", "b"], None, 1.0]
    await db.create_collection("posts", collation={"locale": "en", "strength": 2})
    await db.posts.insert_many(
        {"_id": n, "shop": shop, "day": 1, "slug": "x"} for n, shop in enumerate(shops)
    )
    await db.comments.insert_many({"shop": shop, "day": 1, "slug": "x"} for shop in ["a", "b", "b", 1, 1, 1])
    await harness.start()

    def view(name, field, **tenants):
        group = {"$group": {"_id": {"day": "$day", "slug": "$slug"}, "n": {"$sum": 1}}}
        pipeline = [group, {"$project": {"day": "$_id.day", "slug": "$_id.slug", field: "$n"}}]
        into = {"collection": "posts", "on": ["slug", "day"], "default": {field: 0}}
        return {"_id": name, "source": "comments", "pipeline": pipeline, "into": into, **tenants}

    await harness.views.declare(view("all", "n", partition_by="shop"))
    for shop in "ab":
        await harness.views.declare(view(shop, "m", partition=shop, partition_field="shop", target="each"))
    assert await counts(harness, "all", "n") == [1, 0, 2, 0, 0, 3]
    await db.posts.update_one({"_id": 2}, {"$set": {"shop": "a"}})
    await db.comments.delete_many({"shop": 1})
    assert await counts(harness, "all", "n") == [1, 0, 1, 0, 0, 0]
    await settled(harness, "b")
    assert await counts(harness, "a", "m") == [1, None, 1, None, None, None]
    assert await harness.views.verify("all") and await harness.views.verify("a")


@pytest.mark.soak
async def test_rebuilds_and_edits_write_only_what_differs_and_never_half_a_result(harness, db, posts):
    await harness.start(max_transaction_rows=1)
    await harness.views.declare(COUNTS)
    await settled(harness)
    async with profiled(db) as entries:
        await harness.views.reset("counts")
        await settled(harness)
        await db.counts.delete_many({})
        await settled(harness)
        await db.counts.update_many({}, {"$set": {"commentCount": -1}})
        await harness.views.refresh("counts", timeout=PATIENCE)
        await harness.views.declare({**COUNTS, "pipeline": [{"$match": {"post": {"$ne": 3}}}, *COUNTING]})
        assert await counts(harness) == [0, 1, 2, 0]
    assert modified(entries) == 1

    nested = [*COUNTING, {"$project": {"stats.comments": "$commentCount"}}]
    await posts.update_one({"_id": 1}, {"$set": {"stats": {"likes": 9}}})
    into = {"collection": "posts", "default": {"stats.comments": 0}}
    await harness.views.declare({**COUNTS, "pipeline": nested, "into": into})
    assert (await counts(harness, field="stats"))[:2] == [{"comments": 0}, {"likes": 9, "comments": 1}]
    assert await counts(harness) == [0, 1, 2, 0]


async def test_a_document_that_refuses_is_a_failure_under_on_error(harness, db, posts):
    await db.command("collMod", "posts", validator={"$or": [{"commentCount": {"$lt": 3}}, {"big": True}]})
    await harness.start()
    await harness.views.declare(COUNTS)
    error = await error_of(harness)
    assert error.code == "pipeline_failed" and "'posts' with _id 3" in error.cause
    assert (await harness.views.status("counts")).state == "errored"
    assert [(each.kind, each.key) for each in await harness.views.failures("counts")] == [("into", 3)]
    await db.comments.insert_one({"post": 0})
    await posts.update_one({"_id": 3}, {"$set": {"big": True}})
    assert await counts(harness) == [1, 1, 2, 3]

    await harness.views.declare({**COUNTS, "on_error": "skip", "max_skipped": 2})
    await posts.insert_one({"_id": 4, "big": True, "text": "x" * (16 * 2**20 - 38)})
    await db.comments.insert_many({"post": n} for n in (0, 1, 1, 2))
    await db.comments.delete_one({"post": 2})
    assert await counts(harness) == [2, 1, 2, 3, None]
    assert (await settled(harness)).skipped == (await harness.views.verify("counts")).skipped == 2
    await harness.stop()
    await harness.start()
    await db.comments.insert_one({"post": 2})
    assert (await error_of(harness)).code == "too_many_skipped"
    await db.command("collMod", "posts", validator={})
    await posts.delete_one({"_id": 4})
    assert await counts(harness) == [2, 3, 3, 3]
    assert await harness.views.failures("counts") == []


@pytest.mark.soak
async def test_a_row_with_an_array_on_the_way_to_a_field_is_a_failure(harness, db):
    await db.customers.insert_one({"_id": 1, "name": "Ada"})
    await db.orders.insert_many([{"_id": 1, "customer": 1}, {"_id": 2, "customer": 9}])
    invoices = [{"_id": 1, "who": {"name": "Ada"}}, {"_id": 2}]
    await db.invoices.insert_many(invoices)
    await harness.start()
    (join, unwind, _), name = NAMES["pipeline"], {"$project": {"who.name": 1}}
    view = {**NAMES, "into": {"collection": "invoices"}}
    await harness.views.declare({**view, "pipeline": [join, name]})
    assert "its row has an array on the way to 'who.name'" in (await error_of(harness, "names")).cause
    assert [each.key for each in await harness.views.failures("names")] == [1]
    assert await db.invoices.find().to_list() == invoices

    await harness.views.declare({**view, "pipeline": [join, unwind, name]})
    await settled(harness, "names")
    assert await db.invoices.find().to_list() == invoices


async def test_bad_data_on_either_side_stops_only_its_tenant(harness, db):
    await db.posts.insert_many({"_id": n, "shop": shop} for n, shop in enumerate("aabc"))
    await db.comments.insert_many({"post": n, "shop": shop, "stars": 1} for n, shop in enumerate("aabc"))
    await harness.start()
    pipeline = [
        {"$group": {"_id": "$post", "s": {"$sum": {"$toInt": "$stars"}}}},
        {"$project": {"sum.s": "$s"}},
    ]
    into = {"collection": "posts", "default": {"sum": {"s": 0}}}
    await harness.views.declare({**COUNTS, "pipeline": pipeline, "into": into, "partition_by": "shop"})
    await settled(harness)
    await db.posts.update_one({"_id": 0}, {"$set": {"sum": ["mine"]}})
    await db.comments.insert_one({"_id": "bad", "post": 2, "shop": "b", "stars": "many"})
    assert set((await settled(harness)).stopped) == {"a", "b"}

    await db.comments.insert_many({"post": n, "shop": shop, "stars": 1} for n, shop in enumerate("aabc"))
    await db.posts.insert_one({"_id": 4, "shop": "b"})
    assert await counts(harness, field="sum") == [["mine"], {"s": 1}, {"s": 1}, {"s": 2}, None]
    assert [each.key for each in await harness.views.failures("counts", partition="a")] == [0]
    assert await harness.views.verify("counts")
    await db.posts.update_one({"_id": 0}, {"$unset": {"sum": ""}})
    await db.comments.delete_one({"_id": "bad"})
    assert await counts(harness, field="sum") == [{"s": 2}] * 4 + [{"s": 0}]
    assert (await settled(harness)).stopped == ()


@pytest.mark.soak
async def test_the_collection_is_in_the_source_database(harness, db, posts, sources):
    await harness.start()
    await harness.views.declare(COUNTS)
    for number, blog in enumerate(sources, 1):
        await blog.posts.insert_many({"_id": n} for n in range(2))
        await blog.comments.insert_many({"post": 1} for _ in range(number))
        job = {"$merge": {"into": {"db": blog.name, "coll": "posts"}, "whenNotMatched": "discard"}}
        view = {**COUNTS, "_id": blog.name, "source_database": blog.name, "pipeline": [*COUNTING, job]}
        assert (await harness.views.preview(view)).documents == 2
        await harness.views.declare(view)
    with pytest.raises(ViewError, match="only in the one that the pipeline reads"):
        await harness.views.declare({**view, "source_database": sources[0].name})
    with pytest.raises(ViewError, match="both own"):
        await harness.views.declare({**COUNTS, "_id": "rival", "source_database": db.name})
    await settled(harness, blog.name)
    await blog.comments.insert_one({"post": 0})
    await blog.posts.replace_one({"_id": 1}, {})
    await settled(harness, blog.name)
    assert await held(blog) == [1, 2]
    await blog.backup.insert_one({"_id": 1})
    await blog.backup.rename("posts", dropTarget=True)
    assert await harness.views.verify(blog.name) and await harness.views.verify(sources[0].name)
    assert [await held(blog), await held(sources[0]), await counts(harness)] == [[2], [0, 1], [0, 1, 2, 3]]
    assert sorted(await blog.list_collection_names()) == ["comments", "posts"]


async def test_including_a_document_owns_only_what_the_pipeline_has_put_in_it(harness, db, posts):
    await posts.update_many({}, {"$set": {"stats.views": 9}})
    pipeline = [*COUNTING, {"$set": {"stats.comments": "$commentCount"}}, {"$project": {"stats": 1}}]
    await harness.start()
    await harness.views.declare({**COUNTS, "pipeline": pipeline, "into": {"collection": "posts"}})
    assert await counts(harness, field="stats") == [{"views": 9}] + [
        {"views": 9, "comments": n} for n in (1, 2, 3)
    ]


async def test_no_text_in_a_key_stops_the_fields(harness, db):
    await db.posts.insert_one({"_id": 0, "shop": "a", "tag": "x"})
    pipeline = [{"$sortByCount": "$tag"}, {"$project": {"_id": 0, "tag": "$_id", "commentCount": "$count"}}]
    into = {"collection": "posts", "on": "tag"}
    await db.comments.insert_one({"shop": "a", "tag": "x"})
    await harness.start()
    await harness.views.declare({**COUNTS, "pipeline": pipeline, "into": into, "partition_by": "shop"})
    await settled(harness)
    tags = [
        '{"$gt": ""}',
        '{"$ref": 1, "$id": 1}',
        '{"$binary": {"base64": "AAAA", "subType": "07"}}',
        '{"a":' * 250 + "1" + "}" * 250,
        {"$gt": ""},
    ]
    for number, tag in enumerate(tags, 1):
        await db.posts.insert_one({"_id": number, "shop": "b", "tag": tag})
        await db.comments.insert_many([{"shop": "b", "tag": tag}, {"shop": "a", "tag": "x"}])
        assert await counts(harness) == [1 + number] + [1] * number
