import asyncio
from contextlib import AsyncExitStack, closing
from itertools import count

import pytest
from bson import ObjectId, Timestamp

from storage import DocumentStorage
from storage.adopting.adoption import adopt
from storage.errors import Overtaken
from storage.log import Log
from tests.storage.actors import Copy, View, on_async_clients, soon, until, until_streams
from tests.storage.steps import Steps
from tests.support.failpoints import fail_command

PRE_IMAGES = {"changeStreamPreAndPostImages": {"enabled": True}}


async def told(hints):
    hint = await soon(hints)
    return "reset" if hint.reset else (hint.changed, hint.deleted)


async def changed_up_to(hints, last):
    keys = []
    while last not in keys:
        hint = await soon(hints)
        assert not hint.reset
        keys += hint.changed
    return keys


@on_async_clients
async def test_hints_leave_out_the_familys_own_writes_unless_asked(open_storage, db):
    mine, other = open_storage(partition="t1"), open_storage(partition="t1")
    async with mine.watch() as skipping, mine.watch(own_writes="publish", raw_writes="ignore") as publishing:
        await until_streams(db, 2)
        await mine.set("own", {})
        assert await told(publishing) == (["own"], [])
        await mine.for_partition("t2").for_partition("t1").set("kin", {})
        await other.for_partition("t2").set("elsewhere", {})
        await other.set("foreign", {})
        assert await told(skipping) == (["foreign"], [])
        await mine.delete("kin")
        await other.delete("own")
        hint = await soon(skipping)
        assert (hint.changed, hint.deleted, hint.version) == ([], ["own"], (await mine.changes()).version)
    await until_streams(db, 0)
    assert not [task for task in asyncio.all_tasks() if task.get_name().startswith("storage ")]


async def test_an_own_write_is_left_out_even_before_its_commit_returns(steps, storage, client):
    mine = DocumentStorage(steps.db, "things")
    await storage.set("earlier", {})
    async with mine.watch(raw_writes="ignore") as hints:
        # The first reply is an error, though the commit stands; the retry then waits.
        unconfirmed = {"code": 64, "errmsg": "not yet replicated"}
        async with (
            fail_command(
                client, "commitTransaction", app_name=steps.app_name, times=1, writeConcernError=unconfirmed
            ),
            steps.held(
                mine.set("own", {}), before=lambda: steps.names().count("commitTransaction") == 2
            ) as write,
        ):
            assert not write.done()
            await storage.set("foreign", {})
            assert await told(hints) == (["foreign"], [])


@on_async_clients
async def test_raw_writes_are_adopted_with_their_fields_untouched(storage, db):
    oid = ObjectId()
    await db.things.insert_one({"_id": "before", "n": 0})
    copy = Copy(storage)
    async with storage.watch() as hints:
        assert await told(hints) == (["before"], [])
        await db.things.insert_one({"_id": oid, "n": 1.0, "_seq": "junk", "_key": [1]})
        key = f'{{"$oid":"{oid}"}}'
        assert await told(hints) == ([key], [])
        assert await db.things.find_one(oid) == {"_id": oid, "n": 1.0, "_key": key, "_ord": 2, "_seq": 2}
        await storage.set([1], {"n": 1})
        await copy.pull()
        for write in (
            db.things.update_one({"_id": "before"}, {"$inc": {"n": 1}}),
            db.things.replace_one({"_key": "[1]"}, {"n": 5}),
            db.things.update_one({"_id": oid}, {"$set": {"_key": "renamed", "n": 2}}),
        ):
            await write
            assert len((await soon(hints)).changed) == 1
    assert {key: row["n"] for key, row in (await copy.pull()).items()} == {"before": 1, "[1]": 5, key: 2}
    assert (await db.things.find_one("before"))["_ord"] == 1


async def test_raw_writes_can_be_ignored(storage, open_storage, db):
    async with storage.watch(raw_writes="ignore") as hints:
        await db.things.insert_one({"_id": "raw"})
        await open_storage().set("a", {})
        assert await told(hints) == (["a"], [])
    assert await db.things.find_one("raw") == {"_id": "raw"}
    for option in ("own_writes", "raw_writes"):
        with pytest.raises(ValueError, match=option):
            storage.watch(**{option: "yes"})


async def test_several_watchers_number_a_raw_write_once(open_storage, db):
    await db.create_collection("things", **PRE_IMAGES)
    await open_storage().set_many({"a": {}, "b": {}})
    async with AsyncExitStack() as stack:
        watchers = [await stack.enter_async_context(open_storage().watch()) for _ in range(3)]
        for write, expected in [
            (db.things.update_one({"_id": "a"}, {"$set": {"n": 1}}), (["a"], [])),
            (db.things.delete_one({"_id": "b"}), ([], ["b"])),
            (db.things.insert_one({"_id": "b"}), (["b"], [])),
            (db.things.insert_one({"_id": "c"}), (["c"], [])),
        ]:
            await write
            assert [await told(hints) for hints in watchers] == [expected] * 3
    assert await db["things.tombstones"].count_documents({}) == 0


async def test_adoption_keeps_a_write_that_lands_in_the_middle_of_it(steps, db):
    storage = DocumentStorage(steps.db, "things")
    await storage.set("a", {"n": 0})
    async with storage.watch() as hints:

        async def write_and_hint():
            await db.things.update_one({"_id": "a"}, {"$inc": {"n": 1}})
            await soon(hints)

        async with steps.held(write_and_hint(), before="findAndModify"):
            await db.things.update_one({"_id": "a"}, {"$inc": {"n": 1}})
    assert await storage.get("a") == {"n": 2}


async def test_burying_a_key_never_hides_a_row_written_meanwhile(storage, steps, db):
    """1. An adopter that found the key gone stops anywhere. 2. A writer sets the key. 3. Both finish."""
    log = Log(steps.db, "things")
    await storage.set("first", {})
    copy = Copy(storage)
    for step in count():
        await copy.pull()
        async with steps.held(adopt(log, (await log.state()).head, [], [str(step)]), before=step) as burying:
            if burying.done():
                break
            write = asyncio.create_task(storage.set(str(step), {}))
            if steps.sent_in_transaction() < 3:
                await asyncio.wait([write])
        burying.exception()
        await write
        assert str(step) in await copy.pull()
    assert step > 6


async def test_a_key_is_buried_once_though_the_second_adopter_saw_the_first_one_s_number(
    storage, steps, uri, db
):
    await storage.set("first", {})

    async def bury(db):
        log = Log(db, "things")
        await adopt(log, (await log.state()).head, [], ["gone"])

    with closing(Steps(uri, db.name, "second")) as second:
        async with AsyncExitStack() as holding_the_second:
            async with steps.held(bury(steps.db), before="commitTransaction"):
                late = await holding_the_second.enter_async_context(
                    second.held(bury(second.db), before="findAndModify")
                )
            once = await db["things.tombstones"].find().to_list()
    assert isinstance(late.exception(), Overtaken)
    assert len(once) == 1 and await db["things.tombstones"].find().to_list() == once


async def test_a_raw_delete_without_pre_images_resets_readers(storage, db):
    await storage.set_many({"a": {}, "b": {}})
    copy = Copy(storage)
    await copy.pull()
    async with storage.watch() as hints:
        await db.things.delete_one({"_id": "a"})
        assert await told(hints) == "reset"
        await db.things.insert_one({"_id": "c"})
        assert await told(hints) == (["c"], [])
    assert list(await copy.pull()) == ["b", "c"]


async def test_adoption_keeps_to_its_partition_and_sees_documents_move(open_storage, db):
    one, two = open_storage(partition="t1"), open_storage(partition="t2")
    await two.set("theirs", {})
    async with one.watch() as hints:
        await db.things.delete_one({"_key": "theirs"})
        await db.things.insert_many([{"_id": "x", "_part": "t2"}, {"_id": "a", "_part": "t1"}])
        assert await told(hints) == (["a"], [])
        assert await one.find({"_id": "a"}) == [{"_id": "a"}]
        assert await db.things.find_one("x") == {"_id": "x", "_part": "t2"}
        await db.things.update_one({"_id": "a"}, {"$set": {"_part": "t2"}})
        assert await told(hints) == ([], ["a"])
        await db.things.update_one({"_id": "x"}, {"$set": {"_part": "t1"}})
        assert await told(hints) == (["x"], [])


async def test_a_document_whose_key_is_taken_is_left_alone(storage, db, caplog):
    await storage.set("5", {"n": 1})
    async with storage.watch() as hints:
        await db.things.insert_many([{"_id": 5}, {"_id": "last"}])
        assert await changed_up_to(hints, "last") == ["last"]
    assert await storage.get(5) == {"n": 1}
    assert "another has its key" in caplog.text


async def test_a_views_writes_are_neither_own_nor_raw_and_its_partition_is_never_adopted(open_storage, db):
    view = await View(db, partition="t1").claim()
    await db.things.insert_one({"_id": "before", "_part": "t1"})
    async with open_storage(partition="t1").watch() as hints, open_storage(partition="t2").watch() as others:
        await db.things.insert_many([{"_id": "raw", "_part": "t1"}, {"_id": "other", "_part": "t2"}])
        assert await told(others) == (["other"], [])
        await view.run({"a": {}}, Timestamp(1, 1))
        assert await told(hints) == (["a"], [])
    assert await db.things.count_documents({"_seq": None}) == 2


async def test_a_watcher_that_falls_below_the_floor_or_loses_its_collection_is_reset(open_storage, db):
    writer = open_storage(max_tombstones=0)
    await writer.set_many({"a": {}, "b": {}})
    async with open_storage().watch() as hints:
        await writer.delete("a")
        assert await told(hints) == "reset"
        await db.things.drop()
        assert await told(hints) == "reset"


async def test_lost_history_resets_readers_who_may_have_missed_a_raw_write(steps, storage, db, client):
    await storage.set("a", {"n": 1})
    copy = Copy(storage)
    await copy.pull()
    async with AsyncExitStack() as stack:
        async with fail_command(client, "getMore", app_name=steps.app_name, errorCode=286):
            hints = await stack.enter_async_context(DocumentStorage(steps.db, "things").watch())
            await db.things.update_one({"_id": "a"}, {"$set": {"n": 2}})
            assert await told(hints) == "reset"

        async def repaired():
            return await copy.pull() == {"a": {"n": 2}}

        await until(repaired)
