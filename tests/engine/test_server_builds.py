"""The server builds the tables and rows of every kind of view, and they are those that steps would make."""

import struct
from datetime import UTC, datetime, timedelta
from uuid import UUID

import pytest
from bson import Binary, Decimal128, Int64, ObjectId

from storage.server.driver import RAW
from tests.engine.built import built_by_the_server, contents, difference_of
from tests.engine.kinds import tables
from tests.engine.trial import assert_no_hidden_fault
from tests.plan.case import (
    BY_CUSTOMER,
    COUNT,
    TOP,
    TOTAL,
    UNWOUND,
    group,
    lookup,
    lookup_where,
    project,
    sort,
)
from tests.support.harness import PATIENCE
from tests.support.oracle import Copy, for_partition

TENANTS = ["a", 7, UUID(int=1), ObjectId(b"0" * 12)]
RECENT = {"$match": {"$expr": {"$gte": ["$at", {"$subtract": ["$$NOW", 86_400_000]}]}}}
RANK = {"partitionBy": "$customer", "sortBy": {"amount": -1}, "output": {"rank": {"$rank": {}}}}
CASELESS = {"locale": "en", "strength": 2}
MIXED = {"mean": {"$avg": "$price"}, "most": {"$max": "$amount"}, "shops": {"$addToSet": "$shop"}}
OF_SHOP = lookup("shops", "shop")["$lookup"]
OF_CUSTOMER = lookup_where("shops", "$$own", {"$eq": ["$_id", "$$it"]})
KINDS = {
    "sums": {"pipeline": [BY_CUSTOMER]},
    "inexact_sums": {"pipeline": [group("$loose", price={"$sum": "$price"}, n=COUNT)]},
    "every_accumulator": {"pipeline": [group({"c": "$customer", "l": "$loose"}, **MIXED)]},
    "latest": {"pipeline": [sort(amount=-1), group("$customer", last={"$first": "$amount"})]},
    "last_few": {
        "pipeline": [
            sort(_id=1),
            group("$shop", all={"$push": "$amount"}),
            project(few={"$slice": ["$all", -2]}),
        ]
    },
    "join": {"pipeline": [lookup("shops", "shop"), UNWOUND, project(rate="$joined.rate")]},
    "copied_join": {"pipeline": [lookup("shops", "tags", "code")]},
    "nested_join": {"pipeline": [{"$lookup": {**OF_SHOP, "pipeline": [lookup("shops", "rate")]}}]},
    "join_by_an_outer_value": {
        "pipeline": [{"$lookup": {**OF_SHOP, "let": {"own": "$customer"}, "pipeline": [OF_CUSTOMER]}}]
    },
    "window": {"pipeline": [{"$setWindowFields": RANK}]},
    "clock": {"pipeline": [RECENT, group("$customer", total=TOTAL)]},
    "union": {"pipeline": [{"$unionWith": "shops"}, group("$customer", n=COUNT)]},
    "key_fields": {"pipeline": [project(_id=0, amount=1, at=1)], "key_fields": ["amount", "at"]},
    "stamp": {"pipeline": [project(amount=1)], "stamp": "changed"},
    "collation": {
        "pipeline": [group("$name", total=TOTAL, names={"$addToSet": "$name"})],
        "collation": CASELESS,
    },
    "tenants": {"pipeline": [BY_CUSTOMER], "partition_by": "org"},
    "tenants_rows": {"pipeline": [project(org=1, amount=1)], "partition_by": "org"},
}
TOP_N = {"pipeline": [BY_CUSTOMER, sort(total=-1, _id=1), TOP]}


async def stock(db):
    now = datetime.now(UTC)
    await db.shops.insert_many({"_id": n, "code": "xyz"[n % 3], "rate": n} for n in range(9))
    await db.orders.insert_many(
        {
            "_id": n,
            "org": Int64(7) if n == 1 else bson_of(TENANTS[n % 4]),
            "customer": [None, *range(9)][n % 10],
            "loose": [n % 6, float(n % 6)][n // 12 % 2],
            "name": [str.lower, str.upper][n // 15](f"name {n % 7}"),
            "shop": n % 9,
            "tags": ["x", "y"][: n % 3],
            "amount": n,
            "price": [n / 10, Decimal128(f"{n}.5"), Int64(2**40), None][n % 4],
            "at": now - timedelta(hours=n % 5 * 7),
        }
        for n in range(30)
    )


def bson_of(tenant):
    return Binary.from_uuid(tenant) if isinstance(tenant, UUID) else tenant


async def stored_rows(db, name):
    return {bytes(row.raw) async for row in db.get_collection(name, codec_options=RAW).find()}


async def check(harness, name, view):
    # Shards give the texts of a group, and the documents of a join, in any order.
    depends_on_order = "collation" in view or view is KINDS["copied_join"]
    is_open = "stamp" in view or (depends_on_order and await harness.db.client.is_mongos)
    if "partition_by" in view or is_open:
        await harness.views.wait(name, timeout=PATIENCE)
        assert await harness.views.verify(name), name
    if "partition_by" in view:
        for tenant in TENANTS[:2]:
            copy = Copy(harness.db, for_partition({"_id": name, "source": "orders", **view}, tenant))
            await copy.pull()
            assert copy.checks and copy.rows, name
    elif not is_open:
        await harness.check(Copy(harness.db, {"_id": name, "source": "orders", **view}, spellings=True))


async def assert_built_as_steps_would(harness, kinds):
    db = harness.db
    await harness.start()
    for name, view in kinds.items():
        await harness.declare(name=f"{name}_stepped", **view)
    for name in kinds:
        await harness.views.wait(f"{name}_stepped", timeout=PATIENCE)
    await harness.stop()
    async with built_by_the_server(db) as built:
        daemon = await harness.start(build_range=4)
        for name, view in kinds.items():
            await harness.declare(name=name, **view)
        for name in kinds:
            await harness.views.wait(name, timeout=4 * PATIENCE)
    for name, view in kinds.items():
        own = {table for table in await tables(db, name) if not table.endswith(".failures")}
        assert own | ({name} if view is not TOP_N else set()) <= built, name
        assert not difference_of(*[await contents(db, each, view) for each in (f"{name}_stepped", name)]), (
            name
        )
        await check(harness, name, view)
    assert_no_hidden_fault(daemon)
    return daemon


@pytest.mark.parametrize("first", range(3))
@pytest.mark.first_case
async def test_the_server_builds_what_steps_would(harness, db, first):
    kinds = dict(list({**KINDS, "top": TOP_N}.items())[first::3])
    await stock(db)
    daemon = await assert_built_as_steps_would(harness, kinds)
    await harness.stop()
    await harness.start()
    for name in kinds:
        before = await stored_rows(db, name)
        await harness.views.refresh(name)
        assert await stored_rows(db, name) == before, f"the daemon stores the rows of {name} otherwise"
    await db.orders.update_many({"_id": {"$lt": 9}}, {"$inc": {"amount": 100}})
    await db.orders.delete_many({"_id": {"$in": [9, 15]}})
    await db.shops.update_one({"_id": 1}, {"$inc": {"rate": 1}})
    for name, view in kinds.items():
        await check(harness, name, view)
    assert_no_hidden_fault(daemon)


async def test_a_rebuild_fills_the_tables_on_the_server_and_writes_only_rows_that_differ(harness, db):
    await stock(db)
    await harness.start(build_range=4)
    copy = await harness.declare(**KINDS["join"])
    await harness.check(copy)
    async with built_by_the_server(db) as built:
        copy.view = (
            await harness.declare([{"$match": {"_id": {"$ne": 3}}}, *KINDS["join"]["pipeline"]])
        ).view
        pages = await harness.check(copy)
    assert built == await tables(db, "view") != set()
    assert [(page.reset, page.changed, page.deleted) for page in pages] == [(False, [], ["3"])]
    await db.shops.update_one({"_id": 1}, {"$inc": {"rate": 1}})
    await harness.check(copy)


async def test_sets_that_are_too_large_for_the_server_to_hold_are_counted_by_it(harness, db):
    limit, admin = "internalQueryMaxAddToSetBytes", db.client.admin
    await db.orders.insert_many(
        {"_id": n, "shop": n % 2, **({"user": n // 3} if n else {})} for n in range(900)
    )
    sets = group("$shop", users={"$addToSet": "$user"}, shops={"$addToSet": "$shop"})
    copy = await harness.declare([sets, {"$set": {"users": {"$size": "$users"}}}])
    before = (await admin.command({"setParameter": 1, limit: 1000}))["was"]
    try:
        async with built_by_the_server(db) as built:
            await harness.start(build_range=300)
            await harness.views.wait("view", timeout=PATIENCE)
    finally:
        await admin.command({"setParameter": 1, limit: before})
    assert built >= await tables(db, "view")
    await harness.check(copy)
    await db.orders.delete_many({"_id": {"$lt": 9}})
    await harness.check(copy)


NANS = [struct.unpack("<d", struct.pack("<Q", 0x7FF8 << 48 | bits))[0] for bits in (0, 1)]


@pytest.mark.parametrize("build_range", [2, 100], ids=["on the server", "by steps"])
@pytest.mark.soak
async def test_keys_that_are_missing_or_have_several_encodings_come_and_go(harness, db, build_range):
    others = [{}, {}, {"v": 5}, {"v": 5.0}, *({"v": each} for each in NANS)]
    await db.orders.insert_many({"_id": n, **other} for n, other in enumerate(others))
    await db.prices.insert_many({"_id": n, "v": Decimal128("5.0" + "0" * (n % 2))} for n in range(6))
    day = {"$dateToString": {"date": "$at", "onNull": "$v"}}
    daemon = await harness.start(build_range=build_range)
    copies = [
        await harness.declare([group(key, n=COUNT)], f"by_{n}")
        for n, key in enumerate([day, {"d": day}, "$v"])
    ]
    numeric = {"locale": "en", "numericOrdering": True}
    copies.append(await harness.declare([group("$v", n=COUNT)], "numeric", "prices", collation=numeric))
    for gone in (None, 5, 3, 1, 0):
        for source in (db.orders, db.prices):
            await source.delete_one({"_id": gone})
        for copy in copies:
            await harness.views.wait(copy.view["_id"], timeout=PATIENCE)
            assert await harness.views.verify(copy.view["_id"]), copy.view
    assert_no_hidden_fault(daemon)


async def test_only_the_range_of_a_document_that_fails_is_left_to_steps(harness, db):
    await db.orders.insert_many(
        {"_id": n, "customer": n % 9, "amount": "x" if n == 13 else n} for n in range(30)
    )
    async with built_by_the_server(db) as built:
        await harness.start(build_range=4)
        await harness.declare([group("$customer", most={"$max": {"$toInt": "$amount"}})], on_error="skip")
        assert (await harness.views.wait("view", timeout=PATIENCE)).skipped == 1
    assert built == {"view", *(table for table in await tables(db, "view") if "members" in table)}
    assert await harness.views.verify("view")


@pytest.mark.parametrize("collation", [None, {"locale": "simple"}, {"locale": "en", "numericOrdering": True}])
async def test_text_ids_are_built_whatever_the_collations_of_the_source_and_the_view(harness, db, collation):
    await db.create_collection("orders", collation=CASELESS)
    await db.orders.insert_many({"_id": id_, "n": len(id_)} for id_ in "a B c D 10 9 e2 e10 F".split())
    await db.plain.insert_many({"_id": id_, "n": 1} for id_ in "a A b B".split())
    await harness.start(build_range=2)
    options = {"collation": collation} if collation else {}
    sums = group("$n", count=COUNT, most={"$max": "$n"})
    pipelines = {"own": [sums], "united": [{"$unionWith": "plain"}, sums]}
    copies = [await harness.declare(each, name, **options) for name, each in pipelines.items()]
    for gone, back in ((None, None), ("a", "A"), ("D", "d")):
        if gone:
            await db.orders.delete_one({"_id": gone})
            await db.orders.insert_one({"_id": back, "n": 5})
            await db.plain.delete_one({"_id": gone})
        for copy in copies:
            await harness.check(copy)
