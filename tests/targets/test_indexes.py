"""A target's indexes: those that are lost come back, and none lets a reader be told of wrong rows."""

from datetime import UTC, datetime

import pytest

from materializer import ViewError
from storage import DocumentStorage
from tests.faults.observe import assert_undisturbed
from tests.support.harness import PATIENCE, eventually

ROWS = [{"$project": {"n": 1}}]
UNIQUE = [{"keys": {"n": 1}, "unique": True}]


async def set_in_one_transaction(db, values):
    async with db.client.start_session() as session, await session.start_transaction():
        for key, value in enumerate(values):
            await db.orders.update_one({"_id": key}, {"$set": {"n": value}}, session=session)


async def has_unique_index(db):
    indexes = (await db.view.index_information()).values()
    return any(index.get("unique") and index["key"] == [("n", 1)] for index in indexes)


async def error_code(harness):
    with pytest.raises(ViewError):
        await harness.views.wait("view", timeout=PATIENCE)
    return (await harness.views.status("view")).error_code


async def assert_no_duplicate_has_an_as_of(copy):
    await copy.pull()
    values = [str(row["n"]) for row in copy.rows.values()]
    assert copy.as_of is None or len(set(values)) == len(values)


@pytest.mark.parametrize(
    "values",
    [
        [*range(100, 109), 100],
        [9, 8, 7, 6, 5, 4, 3, 2, 100, 100],  # the first clash is only one of swapping
        [9, 8, 7, 6, 5, 4, 3, 2, [100, 101], [101, 102]],
        [9, 8, 7, 6, 5, 4, 3, 2, 1, 10],  # with a row that does not change
    ],
)
@pytest.mark.soak
async def test_a_real_duplicate_in_a_large_change_leaves_the_unique_index(harness, db, values):
    await db.orders.insert_many({"_id": n, "n": n} for n in range(11))
    copy = await harness.declare(ROWS, indexes=UNIQUE)
    await harness.start(max_transaction_rows=4)
    await harness.check(copy)
    await set_in_one_transaction(db, values)
    assert await error_code(harness) == "not_unique"
    assert await has_unique_index(db)
    await assert_no_duplicate_has_an_as_of(copy)
    await set_in_one_transaction(db, range(9, -1, -1))
    await harness.check(copy)
    assert await has_unique_index(db) and copy.resets == 1


async def test_a_duplicate_in_a_change_of_several_steps_gets_no_as_of(harness, db):
    await db.orders.insert_many({"_id": n, "n": n} for n in range(10))
    copy = await harness.declare(ROWS, indexes=UNIQUE)
    await harness.start(max_transaction_rows=2, build_range=3)
    await harness.check(copy)
    await set_in_one_transaction(db, [9, 8, 7, 6, 5, 4, 3, 2, 100, 100])
    assert await error_code(harness) in ("not_unique", "index_failed")
    await assert_no_duplicate_has_an_as_of(copy)
    await db.orders.delete_one({"_id": 9})
    await harness.check(copy)
    assert await has_unique_index(db)


async def test_rows_stay_as_they_are_while_a_new_unique_index_cannot_be_built(harness, db):
    await db.orders.insert_many({"_id": n, "n": 0} for n in range(2))
    await harness.start()
    await harness.check(await harness.declare(ROWS))
    copy = await harness.declare(ROWS, indexes=UNIQUE)
    assert await error_code(harness) == "index_failed"
    await db.orders.insert_one({"_id": 2, "n": 0})
    assert await error_code(harness) == "index_failed"
    assert await db.view.count_documents({}) == 2
    await set_in_one_transaction(db, range(3))
    await harness.check(copy)
    assert await has_unique_index(db)


@pytest.mark.parametrize(
    "fields", [{}, {"partition": "a"}, {"partition_by": "_part"}, {"form": "generations"}]
)
async def test_dropped_indexes_come_back_with_or_without_a_running_daemon(harness, db, fields):
    await db.orders.insert_many({"_id": n, "n": n, "_part": "a"} for n in range(3))
    await harness.declare(ROWS, indexes=UNIQUE, **fields)
    daemon = await harness.start()
    await harness.views.wait("view", timeout=PATIENCE)
    names = [name for name in await db.list_collection_names() if name.startswith("view")]

    async def indexes():
        return [await db[name].index_information() for name in names]

    async def are_back():
        return await indexes() == before

    before = await indexes()
    for name in names:
        await db[name].drop_indexes()
        await eventually(are_back, timeout=10)
    assert_undisturbed(daemon)
    await harness.stop()
    for name in names:
        await db[name].drop_indexes()
    daemon = await harness.start()
    await harness.views.wait("view", timeout=PATIENCE)
    await eventually(are_back, timeout=10)
    assert_undisturbed(daemon)


async def test_a_storage_makes_its_dropped_indexes_again(db):
    await DocumentStorage(db, "own").set("a", {})
    before = await db.own.index_information()
    await db.own.drop_indexes()
    await DocumentStorage(db, "own").set("b", {})
    assert await db.own.index_information() == before


async def test_a_ttl_index_on_a_target_stops_the_view_until_it_is_dropped(harness, db):
    await db.orders.insert_one({"n": datetime.now(UTC)})
    copy = await harness.declare(ROWS)
    await harness.start()
    await harness.check(copy)
    await db.view.create_index("n", name="expiry", expireAfterSeconds=3600)
    status = await eventually(lambda: harness.until_state("view", "errored"), timeout=10)
    assert status.error_code == "target_unsuitable" and "'expiry'" in status.error
    await db.view.drop_index("expiry")
    await harness.until_state("view", "ok")
    await harness.check(copy)
    assert copy.resets == 1
