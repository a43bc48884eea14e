"""A counter that `into` keeps on posts, beside the same `$merge` and a plain view of the same pipeline."""

import asyncio
from random import Random
from typing import Any

from benchmarks import rig
from storage.server.driver import Database, Document

_COUNTING = [{"$group": {"_id": "$post", "commentCount": {"$sum": 1}}}]
_MERGE = {"$merge": {"into": "posts", "whenMatched": "merge", "whenNotMatched": "discard"}}
_COMMENTS_A_POST, _AT_ONCE = 10, 10_000
_BUSY_POSTS, _TRANSACTIONS, _BETWEEN_COMMENTS = 20, 1000, 0.01


async def measure(uri: str, client: Any, size: int) -> Document:
    db, random, posts = client.blog, Random(0), size // _COMMENTS_A_POST
    for start in range(0, size, _AT_ONCE):
        await db.comments.insert_many(
            {"post": random.randrange(posts), "text": "x" * 100} for _ in range(min(_AT_ONCE, size - start))
        )

    async def comment() -> None:
        await db.comments.insert_one({"post": random.randrange(posts)})

    await _new_posts(db, posts)
    found: Document = {
        "comments": size,
        "merge_s": await rig.timed(db.comments.aggregate([*_COUNTING, _MERGE])),
    }
    await _new_posts(db, posts)
    with rig.daemon(uri, db):
        await rig.started(db)
        found["build_s"] = await rig.build(db, "counts", _COUNTING, source="comments")
        await rig.flush(db)
        found["plain_ms"] = rig.milliseconds(await rig.reader_latencies(db, "counts", comment))
        found["retries_in_1000_without"] = await _retries(db, random)
        into = {"collection": "posts"}
        found["first_pass_s"] = await rig.build(db, "counts", _COUNTING, source="comments", into=into)
        await rig.flush(db)
        async with await db.posts.watch() as stream:
            found["into_ms"] = rig.milliseconds(await rig.latencies(comment, stream.next))
        found["retries_in_1000"] = await _retries(db, random)
        await rig.build(db, "counts", _COUNTING, source="comments", into=into)
        kept = [{"$match": {"commentCount": {"$exists": True}}}, {"$project": {"commentCount": 1}}]
        await db.posts.aggregate([*kept, {"$out": "kept"}])
        await rig.check(db, "kept", _COUNTING, "comments")
    await client.drop_database(db)
    return found | {
        "into_over_plain": found["into_ms"] / found["plain_ms"],
        "first_pass_over_merge": found["first_pass_s"] / found["merge_s"],
        "build_and_pass_over_merge": (found["build_s"] + found["first_pass_s"]) / found["merge_s"],
    }


async def _new_posts(db: Database, count: int) -> None:
    await db.posts.drop()
    await db.posts.insert_many({"_id": n, "title": f"Post {n}", "body": "x" * 500} for n in range(count))
    await rig.flush(db)


async def _retries(db: Database, random: Random) -> int:
    """Count the retries of transactions that edit a few posts, while those get comments."""
    attempts = 0

    async def edit(session: Any) -> None:
        nonlocal attempts
        attempts += 1
        post = await db.posts.find_one({"_id": random.randrange(_BUSY_POSTS)}, session=session)
        await db.posts.update_one({"_id": post["_id"]}, {"$inc": {"edits": 1}}, session=session)

    async def edit_all() -> None:
        async with db.client.start_session() as session:
            for _ in range(_TRANSACTIONS):
                await session.with_transaction(edit)

    editing = asyncio.create_task(edit_all())
    while not editing.done():
        await db.comments.insert_one({"post": random.randrange(_BUSY_POSTS)})
        await asyncio.sleep(_BETWEEN_COMMENTS)
    await editing
    return attempts - _TRANSACTIONS
