"""Trying `into`, checking it and taking it away again, from the command line."""

import asyncio
import json

import pytest
from pymongo import MongoClient

from materializer import sync
from tests.into.blog import COUNTING, COUNTS, counts, error_of, held, settled


async def test_a_job_is_tried_applied_verified_and_purged(cli, harness, db, posts, tmp_path):
    await posts.update_one({"_id": 1}, {"$set": {"commentCount": 1}})
    await posts.update_one({"_id": 2}, {"$set": {"commentCount": 2.0}})
    before, job = await posts.find().to_list(), tmp_path / "counts.js"

    def write_job(**options):
        job.write_text(
            f"db.comments.aggregate({json.dumps([*COUNTING, {'$merge': {'into': 'posts', **options}}])})"
        )

    write_job(whenMatched="merge")
    refused = await cli("apply", job)
    assert refused.status == 1 and "`into`" in refused.err and '"discard"' in refused.err
    write_job(whenMatched="merge", whenNotMatched="discard")
    (tried,) = (await cli("apply", job, "--dry-run", "--json")).json
    assert (tried["name"], tried["into"]) == ("counts", {"collection": "posts", "change": 2, "drifted": 1})
    assert await posts.find().to_list() == before

    await harness.start()
    assert (await cli("apply", job, "--wait")).status == 0
    assert await held(db) == [None, 1, 2, 3]
    assert (await cli("verify", "counts")).status == 0
    await harness.stop()
    await posts.update_one({"_id": 3}, {"$set": {"commentCount": 30}})
    result = await cli("verify", "counts")
    assert result.status == 1 and "1 document with other values" in result.out and "30" in result.out

    await cli("remove", "counts")
    assert await held(db) == [None, 1, 2, 30]
    assert (await cli("remove", "counts", "--purge")).status == 0
    assert await posts.find().to_list() == [{"_id": n, "title": f"post {n}"} for n in range(4)]
    assert (await cli("remove", "counts", "--purge")).status == 1


@pytest.mark.parametrize("is_removed", [False, pytest.param(True, marks=pytest.mark.soak)])
async def test_uninstall_purges_only_fields_that_a_view_still_keeps(cli, harness, db, posts, is_removed):
    await harness.start()
    await harness.views.declare(COUNTS)
    await settled(harness)
    await harness.stop()
    if is_removed:
        await harness.views.remove("counts")
    result = await cli("uninstall", "--purge", "--yes")
    assert result.status == 0 and ("posts: commentCount" in result.out) != is_removed
    assert await held(db) == ([0, 1, 2, 3] if is_removed else [None] * 4)
    assert sorted(await db.list_collection_names()) == ["comments", "posts"]


@pytest.mark.soak
async def test_a_purge_leaves_fields_that_the_view_no_longer_owns(harness, db, posts):
    await harness.start()
    await harness.views.declare(COUNTS)
    await settled(harness)
    await harness.views.remove("counts")
    await harness.views.declare({**COUNTS, "_id": "heir"})
    await settled(harness, "heir")
    await harness.views.pause("heir")
    await harness.until_state("heir", "paused")
    await harness.views.remove("counts", purge=True)
    await harness.views.declare({**COUNTS, "_id": "heir", "into": None, "paused": False})
    assert await counts(harness, "heir") == [0, 1, 2, 3]
    await harness.views.remove("heir", purge=True)
    assert await held(db) == [0, 1, 2, 3]


@pytest.mark.soak
@pytest.mark.parametrize(
    ("into", "by_uninstall", "left"),
    [
        (None, False, {"commentCount": 3, "stars": {"0": 3}}),
        ({"collection": "posts", "fields": ["stars.0"]}, False, {"commentCount": 3, "stars": {}}),
        ({"collection": "others"}, True, {"commentCount": 3, "stars": {"0": 3}}),
        ({"collection": "posts"}, True, {"stars": {}}),
    ],
)
async def test_a_purge_leaves_arrays_and_what_an_edit_gave_up_while_no_daemon_ran(
    cli, harness, db, posts, into, by_uninstall, left
):
    await posts.update_one({"_id": 0}, {"$set": {"stars": [7]}})
    pipeline = [*COUNTING, {"$project": {"commentCount": 1, "stars.0": "$commentCount"}}]
    await harness.start()
    await harness.views.declare({**COUNTS, "pipeline": pipeline})
    await settled(harness)
    await harness.stop()
    await harness.views.declare({**COUNTS, "pipeline": pipeline, "into": into})
    command = ["uninstall", "--yes"] if by_uninstall else ["remove", "counts"]
    assert (await cli(*command, "--purge")).status == 0
    assert await posts.find_one(3, {"_id": 0, "title": 0}) == left
    assert (await posts.find_one(0))["stars"] == [7]


@pytest.mark.soak
async def test_the_blocking_client_finds_no_false_difference_under_writes(harness, uri, db, posts):
    def work():
        with MongoClient(uri) as client:
            views = sync.Views(client[db.name])
            assert views.preview(COUNTS).documents == 4
            views.declare(COUNTS)
            assert all(views.verify("counts") for _ in range(8))
            views.remove("counts", purge=True)

    await harness.start()
    working = asyncio.create_task(asyncio.to_thread(work))
    while not working.done():
        await db.comments.insert_one({"post": 1})
        await asyncio.sleep(0.005)
    await working
    assert await held(db) == [None] * 4


async def test_explain_names_the_index_that_on_needs(harness, db, posts):
    pipeline = [{"$project": {"_id": 0, "author": "$_id", "authorName": "$name"}}]
    view = {
        "_id": "v",
        "source": "users",
        "pipeline": pipeline,
        "into": {"collection": "posts", "on": "author"},
    }
    (index,) = (await harness.views.explain(view)).indexes
    assert index.command == 'db.getCollection("posts").createIndex({"author": 1})'
    await posts.create_index(list(index.keys))
    assert not (await harness.views.explain(view)).indexes
    assert not (await harness.views.explain(COUNTS)).indexes


@pytest.mark.parametrize("name", ["check", "apply"])
async def test_files_whose_views_own_one_field_are_refused(cli, command, tmp_path, name):
    (tmp_path / "views.json").write_text(json.dumps([COUNTS, {**COUNTS, "_id": "rival"}]))
    result = await (asyncio.to_thread(command, name, tmp_path) if name == "check" else cli(name, tmp_path))
    assert result.status == 1 and "both own 'commentCount'" in result.err


@pytest.mark.parametrize("has_run", [True, pytest.param(False, marks=pytest.mark.soak)])
async def test_a_purge_leaves_fields_that_the_view_has_never_written(harness, db, posts, has_run):
    await harness.start()
    if has_run:
        await harness.views.declare(COUNTS)
        await settled(harness)
    failing = {"$set": {"title": {"$divide": [1, {"$multiply": [0, "$commentCount"]}]}}}
    await harness.views.declare({**COUNTS, "pipeline": [*COUNTING, failing]})
    await error_of(harness)
    await harness.views.remove("counts", purge=True)
    assert await posts.find().to_list() == [{"_id": n, "title": f"post {n}"} for n in range(4)]


@pytest.mark.soak
async def test_a_purge_after_a_prune_leaves_what_an_edit_gave_up(cli, harness, posts, tmp_path):
    other = {"_id": "other", "source": "comments", "pipeline": []}

    async def apply(*views):
        (path := tmp_path / "views.json").write_text(json.dumps(views))
        assert (await cli("apply", path, "--set", "blog", "--prune", "--force")).status == 0

    await harness.start()
    await apply({**COUNTS, "pipeline": [*COUNTING, {"$set": {"score": 1}}]}, other)
    await settled(harness)
    await harness.stop()
    await apply(COUNTS, other)
    await apply(other)
    await harness.views.remove("counts", purge=True)
    assert await posts.find_one(3) == {"_id": 3, "title": "post 3", "score": 1}
