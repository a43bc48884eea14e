"""Restarts, outages, races with the application, and daemons that have lost their lease."""

import asyncio

import bson
import pytest

from materializer.into.keeper import AT_ONCE
from materializer.into.writing import PERMIT_SECONDS
from materializer.records import DAEMONS, INTO
from tests.into.blog import COUNTS, counts, examined, held, modified, profiled, settled, updates_of
from tests.support.harness import eventually


async def is_held(calls):
    async def any_call():
        return calls

    await eventually(any_call)


async def late_update(harness, proxy, write):
    """Give the daemon's update for a write, which the server has not seen when the daemon is gone."""

    async def swallow(call):
        if updates_of("posts")(call):
            swallowed.append(call)
            await asyncio.Event().wait()

    swallowed = []
    with proxy.rule(swallow):
        await write
        await is_held(swallowed)
        await harness.stop()
    call = swallowed[0]
    statements = call.message.partition(b"updates\0")[2]  # the driver sends them after the command
    return {"update": "posts", "updates": bson.decode_all(statements), "$db": call.command["$db"]}


async def test_a_successor_reads_only_what_changed_or_all_if_the_oplog_is_lost(harness, db, posts, proxy):
    await posts.insert_many({"_id": n} for n in range(4, 300))
    await harness.start()
    await harness.views.declare(COUNTS)
    await settled(harness)
    await harness.stop()
    await db.comments.insert_one({"post": 0})
    await posts.update_one({"_id": 1}, {"$set": {"commentCount": 50}})
    async with profiled(db) as entries:
        await harness.start()
        assert (await counts(harness))[:3] == [1, 1, 2]
    assert examined(entries) <= 6

    await harness.stop()
    await posts.update_one({"_id": 2}, {"$unset": {"commentCount": ""}})
    started = (await db.command("hello"))["lastWrite"]["opTime"]["ts"]

    def reads_the_past(call):
        stream = call.command.get("pipeline", [{}])[0].get("$changeStream", {})
        return stream.get("startAtOperationTime", started) < started

    with proxy.failing(reads_the_past, 286) as refused:
        async with profiled(db) as entries:
            await harness.start()
            assert (await counts(harness))[:3] == [1, 1, 2]
    assert refused and modified(entries) == 1


@pytest.mark.soak
async def test_a_dead_daemon_s_heartbeat_has_the_position_of_an_idle_view(harness, db, posts, proxy):
    await harness.start()
    await harness.views.declare(COUNTS)
    await settled(harness)
    await posts.update_many({}, {"$set": {"commentCount": 9}})
    await settled(harness)
    record, heartbeat = await db[INTO].find_one(), await db[DAEMONS].find_one()
    await harness.stop()
    await db[INTO].replace_one({}, record)
    await db[DAEMONS].insert_one({**heartbeat, "expires": heartbeat["expires"].replace(second=0, minute=0)})
    await posts.update_one({"_id": 1}, {"$set": {"commentCount": 9}})
    async with profiled(db) as entries:
        await harness.start()
        assert await counts(harness) == [0, 1, 2, 3]
    assert examined(entries) == 2


async def test_an_update_of_a_former_holder_is_refused_or_repaired(harness, db, posts, proxy):
    await harness.start()
    await harness.views.declare(COUNTS)
    await settled(harness)
    update = await late_update(harness, proxy, db.comments.insert_one({"_id": "new", "post": 1}))
    in_time = update["updates"][0]["q"].pop("$expr")
    await db.comments.insert_many({"post": 1, "spam": True} for _ in range(2))
    await harness.start()
    assert await counts(harness) == [0, 4, 2, 3]
    assert (await proxy.send(update))["n"] == 0

    # The counter is back at the value that the update has read, and its permit is taken to be still good.
    await db.comments.delete_many({"$or": [{"spam": True}, {"_id": "new"}]})
    assert await counts(harness) == [0, 1, 2, 3]
    assert (await proxy.send(update))["nModified"] == 1
    assert await counts(harness) == [0, 1, 2, 3]
    await harness.stop()
    assert (await proxy.send(update))["nModified"] == 1
    await harness.start()
    assert await counts(harness) == [0, 1, 2, 3]

    await harness.views.remove("counts", purge=True)
    await posts.update_one({"_id": 1}, {"$set": {"commentCount": 1}})
    update["updates"][0]["q"]["$expr"] = in_time
    assert (await proxy.send(update))["n"] == 0
    assert await held(db) == [None, 1, None, None]


async def test_the_application_s_write_beside_the_daemon_s_is_not_taken_for_it(harness, db, posts, proxy):
    await posts.update_many({}, {"$set": {"shop": "a"}})
    await db.comments.update_many({}, {"$set": {"shop": "a"}})
    await harness.start()
    await harness.views.declare({**COUNTS, "partition_by": "shop"})
    await settled(harness)

    async def overwrite_at_once(call):
        async def overwrite(reply):
            await posts.update_one({"_id": 1}, {"$set": {"commentCount": 77}})
            return reply

        if updates_of("posts")(call) and not overwritten:
            overwritten.append(call)
            call.on_reply = overwrite

    overwritten = []
    with proxy.rule(overwrite_at_once):
        await db.comments.insert_one({"post": 1, "shop": "a"})
        await is_held(overwritten)
        assert await counts(harness) == [0, 2, 2, 3]

    async with await posts.watch() as events:
        with proxy.holding(updates_of("posts")) as calls:
            await db.comments.insert_one({"post": 2, "shop": "a"})
            await is_held(calls)
            await posts.update_one({"_id": 2}, {"$set": {"shop": "b"}})
        assert await counts(harness) == [0, 2, 0, 3]
        seen = [(await anext(events))["updateDescription"]["updatedFields"] for _ in range(2)]
    assert seen == [{"shop": "b"}, {"commentCount": 0}]


async def test_the_first_pass_shows_its_progress_and_resumes(harness, db, proxy):
    ids = [*range(2 * AT_ONCE), *(f"post-{n}" for n in range(AT_ONCE // 2))]
    await db.posts.insert_many({"_id": id_} for id_ in ids)
    await db.comments.insert_many([{"post": 0}, {"post": 7}])
    await harness.start()

    def is_the_last(call):
        return updates_of("posts")(call) and call.mentions("post-0")

    async def progress():
        status = await harness.views.status("counts")
        return status if status.progress == 0.8 else None

    with proxy.failing(is_the_last, 262):
        await harness.views.declare(COUNTS)
        status = await eventually(progress)
        assert (status.state, status.phase) == ("building", "writing_fields")
        await db.posts.update_one({"_id": 5}, {"$set": {"commentCount": 5}})
        await harness.stop()
    async with profiled(db) as entries:
        await harness.start()
        assert (await settled(harness)).state == "ok"
    assert modified(entries) == AT_ONCE // 2 + 1 and examined(entries) < 1.1 * AT_ONCE
    others = await db.posts.find({"commentCount": {"$ne": 0}}).to_list()
    assert others == [{"_id": 0, "commentCount": 1}, {"_id": 7, "commentCount": 1}]


@pytest.mark.soak
async def test_an_update_that_outlasts_its_permit_is_made_again(harness, db, posts, proxy):
    await harness.start()
    await harness.views.declare(COUNTS)
    await settled(harness)
    with proxy.holding(updates_of("posts")) as calls:
        await db.comments.insert_one({"post": 0})
        await is_held(calls)
        await asyncio.sleep(PERMIT_SECONDS)
    assert await counts(harness) == [1, 1, 2, 3]


@pytest.mark.soak
async def test_more_changes_than_memory_holds_cost_a_pass(harness, db):
    await harness.start()
    await harness.views.declare(COUNTS)
    await settled(harness)
    await harness.stop()
    await db.posts.insert_many({"_id": n} for n in range(110_000))
    await harness.start()
    await harness.views.wait("counts", timeout=300)
    assert await db.posts.count_documents({"commentCount": 0}) == 110_000
