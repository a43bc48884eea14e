"""A view that counts comments, and ways to see what a daemon does to the posts."""

from contextlib import asynccontextmanager

import pytest

from materializer import ViewError
from tests.engine.profiling import start_profiler
from tests.support.harness import PATIENCE

COUNTING = [{"$group": {"_id": "$post", "commentCount": {"$sum": 1}}}]
COUNTS = {
    "_id": "counts",
    "source": "comments",
    "pipeline": COUNTING,
    "into": {"collection": "posts", "default": {"commentCount": 0}},
}
NAMES = {
    "_id": "names",
    "source": "orders",
    "pipeline": [
        {"$lookup": {"from": "customers", "localField": "customer", "foreignField": "_id", "as": "who"}},
        {"$unwind": "$who"},
        {"$project": {"customerName": "$who.name"}},
    ],
    "into": {"collection": "orders"},
}


async def settled(harness, name="counts"):
    return await harness.views.wait(name, timeout=PATIENCE)


async def counts(harness, name="counts", field="commentCount"):
    """Wait for the view, and give the field of each post."""
    await settled(harness, name)
    return await held(harness.db, field)


async def held(db, field="commentCount"):
    return [post.get(field) async for post in db.posts.find().sort("_id")]


async def error_of(harness, name="counts"):
    with pytest.raises(ViewError) as raised:
        await settled(harness, name)
    return raised.value


@asynccontextmanager
async def profiled(db):
    """Gives a list, which after the block has the profiler's entries for the daemons' commands."""
    entries = []
    await start_profiler(db)
    try:
        yield entries
    finally:
        await db.command("profile", 0)
    entries += await db.system.profile.find({"appName": "materializer"}).to_list()


def on(entries, collection, op=None):
    return [e for e in entries if e["ns"].partition(".")[2] == collection and op in (None, e["op"])]


def examined(entries, collection="posts"):
    return sum(each.get("docsExamined", 0) for each in on(entries, collection))


def modified(entries, collection="posts"):
    return sum(each.get("nModified", 0) for each in on(entries, collection, "update"))


def updates_of(collection):
    """For a proxy's rule."""
    return lambda call: call.name == "update" and call.command["update"] == collection
