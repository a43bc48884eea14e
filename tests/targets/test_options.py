"""`storage_targets`, `row_key` and `indexes`."""

import pytest

from storage import DocumentStorage
from tests.support.harness import PATIENCE
from tests.support.oracle import Copy

ROWS = [{"$project": {"n": 1}}]
UNIQUE = [{"keys": {"n": 1}, "unique": True}]


@pytest.fixture
async def orders(db):
    await db.orders.insert_many({"_id": k, "_part": "t", "n": k} for k in range(6))
    return db.orders


async def test_a_mapping_gives_a_target_its_storage_options(harness, db, orders):
    options = {"partition_field": "shard", "storage_partition_of": str.upper, "row_key": "#{}".format}
    await harness.start(storage_targets={"view": options})
    view = (await harness.declare(ROWS, partition="t")).view
    other = await harness.declare(ROWS, name="other")
    copy = Copy(db, {**view, "partition": "T"})
    await harness.check(copy)
    await orders.delete_one({"_id": 0})
    await harness.check(copy)
    await harness.check(other)
    assert (min(copy.rows), min(other.rows), await db.view.distinct("shard")) == ("#1", "1", ["T"])
    await db.view.update_many({}, {"$set": {"n": -1}})
    await harness.check(copy)
    assert await harness.views.verify("view")
    assert await harness.views.filter("view") == {"shard": "T"}


async def test_a_function_is_asked_at_each_run(harness, db, orders):
    options = {}
    await harness.start(storage_targets=lambda target: options)
    copy = await harness.declare(ROWS)
    await harness.check(copy)
    options["max_tombstones"] = 0
    await orders.delete_one({"_id": 0})
    await harness.check(copy)
    assert (copy.resets, await db.view.tombstones.count_documents({})) == (2, 0)
    options["row_key"] = "#{}".format
    await orders.delete_one({"_id": 1})
    await harness.check(copy)
    assert sorted(copy.rows) == ["#2", "#3", "#4", "#5"]


async def test_raw_writes_are_repaired_in_the_partition_that_a_function_moved_a_view_to(harness, db, orders):
    options = {}
    await harness.start(storage_targets=lambda target: options)
    copy = await harness.declare(ROWS, partition="t")
    await harness.check(copy)
    options["storage_partition_of"] = str.upper
    await orders.delete_one({"_id": 0})
    moved = Copy(db, {**copy.view, "partition": "T"})
    await harness.check(moved)
    await db.view.update_many({"_part": "T"}, {"$set": {"n": -1}})
    await harness.check(moved)


@pytest.mark.parametrize(
    ("bad", "named"),
    [
        ({"max_tombstone": 1}, "max_tombstones"),
        ({"write_lease": "5s"}, "write_lease"),
        ({"row_key": abs}, "not a string"),
    ],
)
@pytest.mark.first_case
async def test_a_view_recovers_when_its_storage_options_are_corrected(harness, orders, bad, named):
    options = dict(bad)
    await harness.start(storage_targets=lambda target: options)
    copy = await harness.declare(ROWS)
    status = await harness.until_state("view", "errored")
    assert status.error_code == "hook_failed" and named in status.error
    options.clear()
    await harness.until_state("view", "ok")
    await harness.check(copy)


@pytest.mark.parametrize("settings", [{}, {"max_transaction_rows": 2, "build_range": 2}])
@pytest.mark.first_case
async def test_a_row_key_that_changes_between_starts_gives_every_row_its_new_key(
    harness, db, orders, settings
):
    copy = await harness.declare(ROWS)
    for row_key in (lambda k: str(k), lambda k: str(k + 1), lambda k: str(5 - k)):
        await harness.start(row_key=row_key, **settings)
        await harness.check(copy)
        assert copy.rows == {row_key(k): {"_id": k, "n": k} for k in range(6)}
        assert await DocumentStorage(db, "view", row_key=row_key).get(2) == {"_id": 2, "n": 2}
        await harness.stop()
    assert copy.resets == 1


@pytest.mark.parametrize("most", [100, 2])
@pytest.mark.parametrize("form", ["versioned", "generations"])
@pytest.mark.first_case
async def test_rows_can_swap_values_in_a_unique_index(harness, db, orders, most, form):
    await harness.start(max_transaction_rows=most)
    await harness.declare(ROWS, indexes=UNIQUE, form=form)
    await harness.views.wait("view", timeout=PATIENCE)
    async with db.client.start_session() as session, await session.start_transaction():
        await orders.update_many({}, [{"$set": {"n": {"$mod": [{"$add": ["$n", 1]}, 6]}}}], session=session)
    assert await harness.views.verify("view")
    await orders.update_one({"_id": 0}, {"$set": {"n": 3}})
    assert (await harness.until_state("view", "errored")).error_code == "not_unique"
    await orders.delete_one({"_id": 0})
    await harness.until_state("view", "ok")
    assert await harness.views.verify("view")


async def test_an_index_is_within_the_partition_and_lasts_while_any_view_wants_it(harness, db):
    async def declare(partition, indexes):
        await harness.declare(ROWS, name=partition, target="shared", partition=partition, indexes=indexes)
        await harness.views.wait(partition, timeout=PATIENCE)
        found = await db.shared.index_information()
        return [index["key"] for name, index in found.items() if name.startswith("view_")]

    await db.orders.insert_many({"_part": partition, "n": 1} for partition in "ab")
    await harness.start()
    assert await declare("a", UNIQUE) == await declare("b", UNIQUE) == [[("_part", 1), ("n", 1)]]
    assert await declare("a", []) == [[("_part", 1), ("n", 1)]]
    assert await declare("b", []) == []
