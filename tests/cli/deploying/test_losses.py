"""What would lose documents, blank rows or mix tenants is refused, and no advice leads to it."""

import json

import pytest

from materializer import ViewError
from materializer.records import VIEWS
from tests.support.harness import PATIENCE

COUNTS = [{"$group": {"_id": "$post", "commentCount": {"$sum": 1}}}]
JOB = [*COUNTS, {"$merge": {"into": "posts", "whenMatched": "merge"}}]
JOIN = {"$lookup": {"from": "customers", "localField": "customer", "foreignField": "_id", "as": "who"}}


@pytest.fixture
def file(tmp_path):
    def write(*views):
        (tmp_path / "views.json").write_text(json.dumps(views))
        return tmp_path / "views.json"

    return write


@pytest.fixture
async def posts(db):
    await db.posts.insert_many({"_id": n, "title": "t", "body": "b", "commentCount": 0} for n in range(100))
    await db.comments.insert_many({"post": n} for n in range(60))
    return await db.posts.find().to_list()


async def refusal_of(harness, name):
    with pytest.raises(ViewError) as refusal:
        await harness.views.wait(name, timeout=PATIENCE)
    return refusal.value


async def test_no_view_overwrites_or_advises_overwriting_an_application_s_documents(harness, db, posts):
    await harness.start()
    await harness.declare(JOB, source="comments")
    assert "overwrite_target" not in str(await refusal_of(harness, "view"))
    for fields in ({}, {"form": "generations"}):
        await harness.declare(JOB, source="comments", overwrite_target=True, **fields)
        refusal = await refusal_of(harness, "view")
        assert refusal.code == "target_occupied" and "'body', 'title'" in refusal.cause
        assert "`into`" in str(refusal)
    assert await db.posts.find().to_list() == posts


async def test_apply_foresees_that_a_target_is_an_application_s(cli, db, posts, file, tmp_path):
    (tmp_path / "job.js").write_text(f"db.comments.aggregate({json.dumps(JOB)})")
    overwriting = file({"_id": "v", "source": "comments", "pipeline": JOB, "overwrite_target": True})
    for path in (tmp_path / "job.js", overwriting):
        for options in ([], ["--dry-run"]):
            result = await cli("apply", path, *options)
            assert result.status == 1 and "'body', 'title'" in result.err
            assert "set overwrite_target" not in (result.out + result.err).lower()
    assert "overwrite_target" not in (await cli("explain", tmp_path / "job.js")).out
    assert not await db[VIEWS].find_one()


@pytest.mark.parametrize(
    ("stored", "row", "fields", "lost"),
    [
        ({"stats": {"n": 1, "likes": 2}}, {"stats": {"n": 1}}, {}, "'stats.likes'."),
        ({"lines": [{"n": 1}, {"note": ""}]}, {"lines": [{"n": 1}]}, {}, "'lines.note'."),
        ({"a": {"b": {"c": {"d": {"e": 1, "f": 1}}}}}, {"a": {"b": {"c": {"d": {"e": 1}}}}}, {}, "d.f'."),
        ({"lines": [{"by": {"mine": 1}}, {"by": {"n": 1}}]}, {"lines": [{"by": {"n": 1}}]}, {}, "by.mine'."),
        ({"lines": [{"by": {"a": 1}}]}, {"lines": [{"by": {"a": 1}}, {"by": None}]}, {}, None),
        ({"n": 1, "mine": {"a": 1}, "t": "x"}, {"n": 1}, {"partition_by": "t"}, ": 'mine'."),
        ({"n": 1}, {"n": 1}, {"source": "absent"}, "'n'."),
        ({"n": 1, "at": 1, "_key": "k", "_seq": 1}, {"n": 1, "more": 1}, {"stamp": "at"}, None),
    ],
)
async def test_fields_are_compared_at_any_depth(cli, db, file, stored, row, fields, lost):
    await db.view.insert_one({"_id": {"day": 1}, **stored})
    await db.orders.insert_one({"t": "x"})
    pipeline = [{"$replaceWith": {"$literal": {"_id": 1, **row}}}]
    view = {"_id": "view", "source": "orders", "pipeline": pipeline, "overwrite_target": True, **fields}
    result = await cli("apply", file(view))
    assert (result.status, lost in result.err) == (1, True) if lost else result.status == 0


async def test_a_job_s_own_collection_is_offered_for_overwriting(cli, db, posts, file):
    await db.comments.aggregate([*COUNTS, {"$merge": "counts"}])
    result = await cli(
        "apply", file({"_id": "counts", "source": "comments", "pipeline": COUNTS}), "--dry-run"
    )
    assert result.status == 1 and "set overwrite_target" in result.err


@pytest.mark.parametrize(
    "options",
    [
        {"into": "v", "whenMatched": "replace", "whenNotMatched": "discard"},
        {"into": "v", "whenNotMatched": "fail"},
        {"into": "v", "whenMatched": "keepExisting"},
        {"into": "v", "whenMatched": "fail"},
        {"into": "v", "whenMatched": [{"$set": {"n": 1}}]},
    ],
)
def test_a_job_s_merge_is_refused_as_in_a_view_document(command, file, tmp_path, options):
    pipeline = [{"$merge": options}]
    in_document = command("check", file({"_id": "v", "source": "a", "pipeline": pipeline}))
    cause = in_document.err.partition(": The final")[2]
    assert in_document.status == 1 and cause
    for name, text in [("job.js", "db.a.aggregate(%s)"), ("bare.json", "%s")]:
        (tmp_path / name).write_text(text % json.dumps(pipeline))
        result = command("check", tmp_path / name, "--source", "a")
        assert result.status == 1 and result.err.endswith(cause)


async def test_a_script_is_not_applied_to_another_database_than_it_names(cli, db, tmp_path):
    job = tmp_path / "job.js"
    for script in ("use NAME\ndb.a", "db.getSiblingDB('NAME').a", "db = db.getSiblingDB('NAME')\ndb.a"):
        job.write_text(f"{script}.aggregate([{{$out: 'v'}}])".replace("NAME", "other"))
        for name in ("apply", "explain"):
            result = await cli(name, job)
            assert result.status == 1 and "--database" in result.err
    assert not await db[VIEWS].find_one()
    job.write_text(f"use {db.name}\nconst o = db.getSiblingDB('other')\ndb.a.aggregate([{{$out: 'v'}}])")
    assert (await cli("apply", job)).status == 0


@pytest.mark.parametrize(
    "index",
    [{"sparse": True}, {"partialFilterExpression": {"n": {"$gt": 0}}}, {}],
    ids=["sparse", "partial", "whole"],
)
async def test_a_hint_that_leaves_out_documents_is_refused(cli, db, tmp_path, index):
    await db.a.insert_many([{"n": 1}, {}])
    await db.a.create_index("n", **index)
    job = tmp_path / "job.js"
    for name, hint in [("explain", "n_1"), ("apply", {"n": 1})]:
        assert len(await (await db.a.aggregate([], hint=hint)).to_list()) == (1 if index else 2)
        job.write_text(f"db.a.aggregate([{{$out: 'v'}}], {json.dumps({'hint': hint})})")
        result = await cli(name, job)
        assert (result.status, "'n_1'" in result.err) == ((1, True) if index else (0, False))


async def test_a_script_s_standard_view_ignores_the_source_s_collation(cli, harness, db, tmp_path):
    await db.create_collection("people", collation={"locale": "en", "strength": 1})
    await db.people.insert_many([{"name": "ada"}, {"name": "Ada"}])
    pipeline = [{"$match": {"name": "ada"}}]
    await db.create_collection("standard", viewOn="people", pipeline=pipeline)
    (tmp_path / "view.js").write_text(f"db.createView('v', 'people', {json.dumps(pipeline)})")
    await harness.start()
    assert (await cli("apply", tmp_path / "view.js", "--wait")).status == 0
    assert await db.v.distinct("_id") == await db.standard.distinct("_id")


async def test_an_edit_that_names_a_missing_collection_needs_force(cli, harness, db, orders, file):
    await db.customers.insert_one({"_id": "a"})
    await db.orders.update_many({}, {"$set": {"t": 1}})
    absent = {"$unionWith": "absent"}
    view = {"_id": "v", "source": "orders", "pipeline": [JOIN, absent]}
    tenants = {**view, "_id": "w", "partition_by": "t", "unpartitioned": ["customers"]}
    await harness.start()
    assert (await cli("apply", file(view, tenants), "--set", "s", "--wait")).status == 0
    declared = await db[VIEWS].find().to_list()
    for misspelt, *options in [
        ({**view, "source": "order"},),
        ({**view, "source": "order"}, "--dry-run"),
        ({**view, "pipeline": [{"$lookup": {**JOIN["$lookup"], "from": "custmers"}}]},),
        ({**view, "pipeline": [{"$facet": {"a": [{"$unionWith": "order"}]}}]},),
        ({**tenants, "unpartitioned": ["custmers"]},),
        ({**view, "_id": "renamed", "target": "v", "source": "order"}, "--set", "s", "--prune"),
    ]:
        result = await cli("apply", file(misspelt), *options)
        assert result.status == 1 and "The nearest one is" in result.err and "--force" in result.err
    assert await db[VIEWS].find().to_list() == declared

    assert (await cli("apply", file({**view, "pipeline": [absent]}))).status == 0
    assert (await cli("apply", file({**view, "source": "order"}), "--force", "--wait")).status == 0
    assert not await db.v.find_one()
    assert (await cli("apply", file({**view, "source": "ordr"}))).status == 0


async def test_declaring_such_an_edit_needs_force_too(harness, db, orders):
    absent = {"$unionWith": "absent"}
    await harness.start()
    copy = await harness.declare([absent])
    await harness.check(copy)
    for misspelt in ({"source": "order"}, {"pipeline": [JOIN]}):
        with pytest.raises(ViewError, match=r"does not exist.*force=True"):
            await harness.views.declare(copy.view | misspelt)
    assert await harness.views.definition("view") == copy.view

    await harness.views.declare({"_id": "input", "source": "order", "pipeline": [], "paused": True})
    await harness.views.declare(copy.view | {"pipeline": [absent, {"$unionWith": "input"}], "paused": True})
    await harness.views.declare(copy.view | {"source": "order"}, force=True)
    assert (await harness.views.definition("view"))["source"] == "order"


async def test_a_new_input_is_declared_at_one_time_with_the_view_that_is_to_read_it(cli, db, orders, file):
    views = [
        {"_id": name, "source": source, "pipeline": []} for name, source in ("cb", "ba", ("a", "orders"))
    ]
    async with await db[VIEWS].watch() as events:
        assert (await cli("apply", file(*views))).status == 0
        seen = [await anext(events) for _ in views]
    assert {event["documentKey"]["_id"] for event in seen} == {"a", "b", "c"}
    assert len({event["clusterTime"] for event in seen}) == 1


@pytest.mark.parametrize("field", [{"partition_field": "tenant"}, {"unpartitioned": ["rates"]}])
async def test_a_view_that_would_add_up_all_tenants_is_refused_and_keeps_its_rows(harness, db, field):
    await db.orders.insert_many([{"tenant": "a"}, {"tenant": "b"}])
    await harness.start()
    copy = await harness.declare([{"$count": "n"}])
    await harness.check(copy)
    rows = await db.view.find().to_list()
    with pytest.raises(ViewError, match="partition_by"):
        await harness.views.declare({**copy.view, **field})
    await db[VIEWS].update_one({"_id": "view"}, {"$set": field})
    assert (await refusal_of(harness, "view")).code == "invalid_definition"
    assert await db.view.find().to_list() == rows
    await harness.views.declare(copy.view)
    assert [(page.reset, page.changed) for page in await harness.check(copy)] == [(False, [])]
