"""Owned fields on a sharded collection."""

from random import Random

import pytest

from materializer import ViewError
from materializer.records import VIEWS
from tests.fleet.conftest import daemons  # noqa: F401
from tests.fleet.shards import move, sharded_cluster
from tests.into import application
from tests.into.blog import COUNTS, error_of

pytestmark = pytest.mark.soak


@pytest.fixture(scope="module")
def uri():
    with sharded_cluster() as cluster:
        yield cluster.uri


async def test_while_chunks_move(harness, db, daemons):  # noqa: F811
    admin = db.client.admin
    await admin.command("balancerStop")
    await admin.command("enableSharding", db.name, primaryShard="shard0")
    for collection in ("posts", "orders", "comments"):
        await admin.command("shardCollection", f"{db.name}.{collection}", key={"_id": 1})
        await admin.command("split", f"{db.name}.{collection}", middle={"_id": application.SIZE // 2})
        await move(db, collection, application.SIZE, "shard1")
    await admin.command("split", f"{db.name}.posts", middle={"_id": 0})
    await db.posts.insert_many({"_id": -n} for n in range(1, 5))
    await db.twin_posts.insert_many({"_id": -n} for n in range(1, 5))
    shards = iter(["shard1", "shard0"])

    async def migrate(db, _):
        await move(db, "posts", -1, next(shards))

    await application.run(harness, db, daemons, Random(4), rounds=2, lease=6, between=migrate)


async def test_another_shard_key_serves_and_cannot_be_owned(harness, db):
    await db.client.admin.command("shardCollection", f"{db.name}.posts", key={"blog.id": "hashed"})
    await db.posts.insert_many({"_id": n, "blog": {"id": n}} for n in range(8))
    await db.comments.insert_many({"post": n} for n in range(4))
    await harness.start()
    await harness.views.declare(COUNTS)
    await harness.views.wait("counts", timeout=120)
    assert [each["commentCount"] async for each in db.posts.find().sort("_id")] == [1] * 4 + [0] * 4

    owning = {**COUNTS, "pipeline": [{"$project": {"blog": "$post"}}], "into": {"collection": "posts"}}
    with pytest.raises(ViewError, match="shard key"):
        await harness.views.declare(owning)
    await db[VIEWS].replace_one({}, owning)
    assert "shard key" in (await error_of(harness)).cause
    assert await db.posts.count_documents({"blog.id": {"$exists": True}}) == 8
