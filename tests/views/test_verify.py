"""`verify` passes on what the guarantees allow, and on nothing else, by the pipeline as it was written."""

from decimal import Decimal

import pytest
from bson import Decimal128, Int64

from materializer import ViewError
from materializer.plan import rewrites
from tests.plan.case import group, lookup, project
from tests.support.harness import PATIENCE

JOIN = lookup("shops", "v", "k", into="j")
SUMS = {"sum": {"$sum": "$v"}, "most": {"$max": "$v"}, "first": {"$first": "$v"}, "text": {"$first": "$s"}}


async def differs_after(harness, name, change):
    """Whether a view that is at rest differs from its pipeline once its one row has had this change."""
    before = await harness.db[name].find_one()
    await harness.db[name].replace_one({}, change(dict(before)))
    result = await harness.views.verify(name)
    await harness.db[name].replace_one({}, before)
    return not result.ok


def moved_last(field):
    return lambda row: dict(sorted(row.items(), key=lambda item: item[0] == field))


def setting(field, value):
    return lambda row: row | {field: value}


async def at_rest(harness, pipelines, **fields):
    await harness.start()
    for name, pipeline in pipelines.items():
        await harness.declare(pipeline, name, **fields)
        await harness.views.wait(name, timeout=PATIENCE)
    await harness.stop()


async def test_the_place_of_a_field_is_open_only_where_the_server_may_choose_it(harness, db):
    await db.orders.insert_one({"_id": 1, "n": 0, "v": 1, "w": 2})
    counting = {"$set": {"n": {"$size": "$j"}}}
    pipelines = {
        "narrowed": [JOIN, counting, project(n=1, v=1, w=1)],
        "whole": [JOIN, counting],
        "grouped": [group("$v", n={"$sum": 1}), {"$set": {"v": 1, "w": 2}}, project(n=1, v=1, w=1)],
    }
    await at_rest(harness, pipelines)
    assert all([await harness.views.verify(name) for name in pipelines])
    found = {
        (name, field): await differs_after(harness, name, moved_last(field))
        for name in pipelines
        for field in ("n", "v")
    }
    assert [case for case, differs in found.items() if not differs] == [("narrowed", "n")]


async def test_rounding_and_spelling_are_open_only_in_the_fields_where_values_meet(harness, db):
    await db.orders.insert_one({"_id": 1, "v": 5.0, "s": "a"})
    await at_rest(harness, {"view": [group("$s", **SUMS)]}, collation={"locale": "en", "strength": 2})
    changes = [
        *((field, value) for field in ("sum", "most", "first") for value in (5.000000000001, Int64(5), 5.1)),
        ("text", "A"),
    ]
    allowed = [
        (field, value)
        for field, value in changes
        if not await differs_after(harness, "view", setting(field, value))
    ]
    assert allowed == [("sum", 5.000000000001), ("most", 5)]


async def test_a_long_decimal_is_exact_unless_it_was_rounded_or_may_have_been_a_double(harness, db):
    amounts = [Decimal128("1234567890123456.78"), Decimal128("0.01")]
    await db.orders.insert_many(
        {"v": v, "n": 1, "d": 0.1, "mixed": v if n else 0.1} for n, v in enumerate(amounts)
    )
    sums = {"exact": "$v", "lines": "$line", "mixed": "$mixed", "doubles": "$d"}
    computed = {
        "cents": {"$round": ["$exact", 2]},
        "converted": {"$toDecimal": "$doubles"},
        "by_constant": {"$multiply": ["$doubles", Decimal128("3")]},
        "by_field": {"$multiply": ["$doubles", "$exact"]},
    }
    pipeline = [
        {"$set": {"line": {"$multiply": ["$v", "$n"]}}},
        group(None, **{name: {"$sum": term} for name, term in sums.items()}),
        {"$set": computed},
    ]
    await at_rest(harness, {"view": pipeline})
    row = await db.view.find_one()

    def off_by_its_last_digit(field):
        sign, digits, exponent = row[field].to_decimal().as_tuple()
        return setting(field, Decimal128(Decimal((sign, (*digits[:-1], digits[-1] ^ 1), exponent))))

    decimals = [field for field, value in row.items() if isinstance(value, Decimal128)]
    exact = [
        field for field in decimals if await differs_after(harness, "view", off_by_its_last_digit(field))
    ]
    assert (len(decimals), exact) == (7, ["exact", "lines", "cents"])


@pytest.mark.parametrize("fields", [{}, {"partition_by": "org"}], ids=str)
async def test_it_finds_the_rows_of_a_faulty_rewrite(harness, db, monkeypatch, fields):
    await db.orders.insert_one({"_id": 1, "org": "t", "v": 1})
    monkeypatch.setattr(rewrites, "hoist_partial_reads", lambda stages: [*stages, {"$set": {"v": 2}}])
    await harness.start()
    await harness.declare([project(v=1)], **fields)
    result = await harness.views.verify("view")
    assert (result.rows, result.changed) == (1, 1)


async def test_it_leaves_out_the_skipped_groups_of_each_partition(harness, db):
    await db.orders.insert_many({"org": org, "c": c, "v": int(org == c)} for org in "ab" for c in "ab")
    await harness.start()
    totals = [{"$fill": {"output": {"v": {"value": 0}}}}, group("$c", v={"$sum": "$v"})]
    await harness.declare(
        [*totals, project(share={"$divide": [1, "$v"]})], partition_by="org", on_error="skip"
    )
    result = await harness.views.verify("view")
    assert (result.ok, result.rows, result.skipped) == (True, 2, 2)


async def test_it_leaves_out_a_count_that_the_target_refuses(harness, db):
    await db.create_collection("view", validator={"n": {"$ne": 2}})
    await db.orders.insert_many({"org": org} for org in "aab")
    await harness.start()
    await harness.declare([{"$count": "n"}], partition_by="org", on_error="skip")
    result = await harness.views.verify("view")
    assert (result.ok, result.rows, result.skipped) == (True, 1, 1)


async def test_a_random_pipeline_is_refused(harness, db):
    await db.orders.insert_many({"_id": n} for n in range(9))
    await harness.start()
    await harness.declare([{"$sample": {"size": 2}}])
    with pytest.raises(ViewError, match="another result each time"):
        await harness.views.verify("view")


async def test_fields_that_one_index_has_may_come_in_its_order(harness, db):
    await db.orders.insert_one({"_id": 1, "v": 1, "w": 2})
    await at_rest(harness, {"view": [project(v=1, w=1)]})
    assert await differs_after(harness, "view", moved_last("v"))
    await db.orders.create_index(["w", "v", "_id"])
    assert not await differs_after(harness, "view", moved_last("v"))
