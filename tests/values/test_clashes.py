"""Identities that differ in MongoDB are different rows, even when they are spelled alike."""

from itertools import permutations

import pytest

from materializer import ViewStorage
from storage import DocumentStorage, default_row_key
from tests.support.marks import soak_but
from tests.support.values import NOT_UTF8, OID, UNDEFINED, document
from tests.values.watching import Watched, insert

GROUPS = [{"$group": {"_id": "$v", "n": {"$sum": "$n"}}}]
VIEWS = {
    "groups": {"pipeline": GROUPS},
    "own id": {"pipeline": []},
    "dropped id": {"pipeline": [{"$project": {"_id": 0, "n": 1}}]},
    "key field": {"pipeline": [{"$unset": "_id"}], "key_fields": ["v"]},
    "partition": {"pipeline": GROUPS, "partition": "t1"},
    "generations": {"pipeline": GROUPS, "form": "generations"},
    "rerun": {"pipeline": GROUPS, "mode": "rerun"},
    "first rows": {"pipeline": [*GROUPS, {"$sort": {"n": 1}}, {"$limit": 20}]},
}
OTHERS = [None, True, 5, OID, {"a": 1}]
TEXTS = list(map(default_row_key, OTHERS))


async def add(db, values, n):
    await insert(db.orders, [document(_id=value, v=value, n=n, _part="t1") for value in values])


async def assert_found(view, identities, n, **options):
    db, definition = view.harness.db, view.copy.view
    readers = [ViewStorage(db, "view", **options)]
    if definition.get("form") != "generations":
        readers.append(DocumentStorage(db, "view", partition=definition.get("partition"), **options))
        assert (await readers[-1].get_row(identities[0])).value["n"] == n
    for reader in readers:
        assert [(await reader.get(identity))["n"] for identity in identities] == [n] * len(identities)
        assert [row["n"] for row in (await reader.get_many(identities)).values()] == [n] * len(identities)


@pytest.mark.parametrize("kind", soak_but(VIEWS, *list(VIEWS)[::3]))
@pytest.mark.soak
async def test_a_clash_arises_and_ends_in_either_order(harness, db, kind):
    sides = {1: TEXTS, 2: OTHERS}
    await db.create_collection("orders")
    view = await Watched.declare(harness, **VIEWS[kind])
    await harness.start()
    await view.check()
    for first, second, leaving in [(1, 2, 1), (2, 1, 1), (1, 2, 2), (2, 1, 2)]:
        await add(db, sides[first], first)
        await view.check()
        assert await view.keys() == set(TEXTS)
        await add(db, sides[second], second)
        await view.check()
        assert len(await view.keys()) == 2 * len(TEXTS)
        for n, identities in sides.items():
            await assert_found(view, identities, n)
        await db.orders.delete_many({"n": leaving})
        await view.check()
        assert await view.keys() == set(TEXTS)
        await assert_found(view, sides[3 - leaving], 3 - leaving)
        await db.orders.delete_many({})


@pytest.mark.parametrize("kind", soak_but(VIEWS, *list(VIEWS)[::3]))
@pytest.mark.first_case
async def test_a_build_in_many_steps_finds_clashes_and_a_rerun_sends_nothing(harness, db, kind):
    await add(db, OTHERS, 2)
    await add(db, TEXTS, 1)
    view = await Watched.declare(harness, **VIEWS[kind])
    await harness.start(build_range=3, max_transaction_rows=2)
    await view.check()
    await db.orders.update_many({"n": 2}, {"$set": {"n": 3}})
    await view.check()
    await assert_found(view, TEXTS, 1)
    await assert_found(view, OTHERS, 3)
    keys, version = await view.keys(), view.copy.version
    await harness.views.refresh("view")
    await view.check()
    assert (await view.keys(), view.copy.version) == (keys, version)


@pytest.mark.soak
async def test_of_three_that_clash_the_lowest_in_rank_has_the_key(harness, db):
    # As a group's whole key, the server itself may take undefined for null.
    ranked = ["null", None, UNDEFINED]
    await db.create_collection("orders")
    view = await Watched.declare(harness, [], key_fields=["v"])
    await harness.start()
    for order in permutations(range(3)):
        present = set()
        for rank in order * 2:
            if rank in present:
                await db.orders.delete_one({"_id": rank})
            else:
                await insert(db.orders, [document(_id=rank, v=ranked[rank])])
            present ^= {rank}
            await view.check()
            assert view.copy.rows.get("null", {}).get("_id") == min(present, default=None)


async def test_undefined_and_null_and_escaped_bytes_group_as_in_the_server(harness, db):
    values = [None, "null", UNDEFINED, NOT_UTF8, "a\\xff"]
    await db.create_collection("orders")
    view = await Watched.declare(harness, GROUPS)
    await harness.start()
    for number, value in enumerate(values):
        await insert(db.orders, [document(_id=number, v=value, n=2**number)])
        await view.check()
    assert view.copy.rows["a\\xff"]["n"] == 16


async def test_a_row_key_of_your_own_can_clash_too(harness, db):
    await add(db, [OID, 5], 2)
    view = await Watched.declare(harness, [])
    await harness.start(row_key=str)
    await view.check()
    await add(db, [str(OID), "5"], 1)
    await view.check()
    await assert_found(view, [str(OID), "5"], 1, row_key=str)
    await assert_found(view, [OID, 5], 2, row_key=str)
    await db.orders.delete_many({"n": 1})
    await view.check()
    assert await view.keys() == {str(OID), "5"}


async def test_equal_identities_are_still_a_duplicate(harness, db):
    await db.orders.insert_many([{"v": 5}, {"v": 5.0}])
    await harness.declare([], key_fields=["v"])
    await harness.start()
    assert (await harness.until_state("view", "errored")).error_code == "duplicate_key"
