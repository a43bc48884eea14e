"""Pipelines that are easy for a plan to misread. Each must equal `aggregate` as it was written."""

from datetime import datetime

import pytest
from bson import DBRef, Regex

from materializer import ViewError
from storage import DocumentStorage
from tests.daemon.samples import check_all, no_changes
from tests.plan.case import COUNT, group, lookup, lookup_where, project, sort
from tests.support.harness import PATIENCE, metric
from tests.support.oracle import Copy, for_partition

SHARE = {"$gt": [{"$divide": [10, "$v"]}, 1]}
USERS = group("$c", users={"$addToSet": "$u"})
PUSHED = [sort(v=-1), group("$c", items={"$push": "$v"})]
FIRST_THREE = {"$slice": ["$items", 3]}


async def assert_follows(harness, daemon, pipelines, *writes, **fields):
    """Each view is right after the build and after each write, by steps alone, and `verify` agrees."""
    copies = [await harness.declare(stages, name, **fields) for name, stages in pipelines.items()]
    if "partition_by" in fields:
        copies = [Copy(harness.db, for_partition(copy.view, "t")) for copy in copies]
    for write in (None, *writes):
        if write:
            await write()
        for copy in copies:
            await harness.views.wait(copy.view["_id"], timeout=PATIENCE)
            await copy.pull()
            assert copy.as_of and await harness.views.verify(copy.view["_id"]), copy.view
    for status in await harness.views.list():
        assert (status.strategy != "rerun", status.skipped, status.stopped) == (True, 0, ()), status
    assert not metric(daemon, "fallbacks_total")
    return copies


@pytest.mark.soak
async def test_an_array_that_is_cut_down_is_whole_for_the_other_fields_of_that_stage(harness, db, daemon):
    await db.orders.insert_many({"_id": n, "c": 1, "v": n, "u": n % 4} for n in range(5))
    pipelines = {
        "count": [*PUSHED, {"$set": {"items": FIRST_THREE, "n": {"$size": "$items"}}}],
        "last": [*PUSHED, {"$set": {"last": {"$last": "$items"}, "items": FIRST_THREE}}],
        "root": [*PUSHED, {"$set": {"items": FIRST_THREE, "all": "$$ROOT"}}],
        "projected": [*PUSHED, project(items=FIRST_THREE, total={"$sum": "$items"})],
        "set": [USERS, {"$set": {"users": {"$size": "$users"}, "most": {"$max": "$users"}}}],
    }
    await assert_follows(harness, daemon, pipelines, lambda: db.orders.insert_one({"c": 1, "v": -1, "u": 9}))


async def test_a_name_that_a_later_stage_gives_again_is_not_the_group_s_array(harness, db, daemon):
    await db.orders.insert_many({"_id": n, "c": n % 2, "u": n} for n in range(5))
    size = project(n={"$size": "$users"})
    pipelines = {
        "facet": [USERS, {"$facet": {"users": [project(_id=1)]}}, size],
        "window": [USERS, {"$setWindowFields": {"output": {"users": {"$push": "$_id"}}}}, size],
        "buckets": [
            USERS,
            {"$bucketAuto": {"groupBy": "$_id", "buckets": 1, "output": {"users": {"$push": 1}}}},
            size,
        ],
    }
    await assert_follows(harness, daemon, pipelines, lambda: db.orders.insert_one({"c": 2, "u": 9}))


async def test_a_window_that_changes_its_own_order_s_field_leaves_documents_in_the_old_order(
    harness, db, daemon
):
    await db.orders.insert_many({"_id": n, "c": 1, "v": n} for n in range(4))
    rest = {"$sum": "$v", "window": {"documents": ["current", "unbounded"]}}
    window = {"$setWindowFields": {"partitionBy": "$c", "sortBy": {"v": 1}, "output": {"v": rest}}}
    pipelines = {"listed": [window, group("$c", ids={"$push": "$_id"})]}
    await assert_follows(harness, daemon, pipelines, lambda: db.orders.insert_one({"_id": 9, "c": 1, "v": 9}))


GUARDED = {
    "stages": [{"$match": {"v": {"$gt": 0}}}, {"$match": {"$expr": SHARE}}],
    "one_stage": [{"$match": {"v": {"$ne": 0}, "$expr": SHARE}}],
    "either": [{"$match": {"$or": [{"v": 0}, {"$expr": SHARE}]}}],
    "neither": [{"$match": {"$nor": [{"v": 0}, {"$expr": SHARE}]}}],
    "grouped": [{"$match": {"v": {"$gt": 0}}}, {"$match": {"$expr": SHARE}}, group(None, n=COUNT)],
    "of_groups": [group("$v", v={"$sum": "$v"}), {"$match": {"v": {"$gt": 0}}}, {"$match": {"$expr": SHARE}}],
    "joined": [lookup_where("orders", "$v", {"$and": [{"$eq": ["$v", "$$it"]}, {"$ne": ["$v", 0]}, SHARE]})],
}


@pytest.mark.parametrize("fields", [{}, {"on_error": "skip"}, {"partition_by": "org"}], ids=str)
async def test_a_guard_comes_before_the_expression_that_it_guards(harness, db, daemon, fields):
    await db.orders.insert_many({"_id": n, "org": "t", "v": n} for n in (5, 20))
    pipelines = GUARDED
    if "partition_by" in fields:  # the oracle's own filter on the tenant makes the server divide first
        pipelines = {name: GUARDED[name] for name in ("stages", "one_stage", "grouped", "of_groups")}
    await assert_follows(
        harness,
        daemon,
        pipelines,
        lambda: db.orders.insert_one({"_id": 0, "org": "t", "v": 0}),
        lambda: db.orders.update_many({}, {"$inc": {"v": -5}}),
        **fields,
    )


async def test_a_time_bound_is_evaluated_only_where_the_pipeline_evaluates_it(harness, db, daemon):
    await db.orders.insert_many({"expires": date} for date in ("2001-01-01", "2999-01-01"))
    is_never, is_later = {"$eq": ["$expires", "never"]}, {"$gte": [{"$toDate": "$expires"}, "$$NOW"]}
    branches = [{"case": is_never, "then": True}]
    pipelines = {
        "either": [{"$match": {"$expr": {"$or": [is_never, is_later]}}}],
        "both": [{"$match": {"$expr": {"$and": [{"$not": [is_never]}, is_later]}}}],
        "query": [{"$match": {"expires": {"$ne": "never"}, "$expr": is_later}}],
        "choice": [{"$set": {"is_valid": {"$cond": [is_never, True, is_later]}}}],
        "switch": [{"$set": {"is_valid": {"$switch": {"branches": branches, "default": is_later}}}}],
    }
    await assert_follows(
        harness, daemon, pipelines, lambda: db.orders.insert_one({"expires": "never"}), on_error="skip"
    )


async def test_a_sort_by_part_of_a_large_field_skips_nothing(harness, db, daemon):
    await db.orders.insert_one({"c": 1, "msg": {"at": 2, "subject": "small"}})
    large = {"c": 1, "msg": {"at": 1, "subject": "large", "body": "x" * 9_000_000}}
    first = [sort(**{"msg.at": 1}), group("$c", subject={"$first": "$msg.subject"})]
    await assert_follows(
        harness, daemon, {"first": first}, lambda: db.orders.insert_one(large), on_error="skip"
    )


@pytest.mark.parametrize("fields", [{"on_error": "skip"}, {"partition_by": "org"}], ids=str)
async def test_nothing_is_skipped_or_stopped_where_only_the_plan_fails(harness, db, daemon, fields):
    """The largest value is in a member of its group twice: as it is, and as the key of an index."""
    await db.orders.insert_one({"_id": 1, "org": "t", "text": "z"})
    copy = await harness.declare([group(None, n=COUNT, last={"$max": "$text"})], min_interval=0, **fields)
    copy = Copy(db, for_partition(copy.view, "t")) if "partition_by" in fields else copy
    await harness.views.wait("view", timeout=PATIENCE)
    await db.orders.insert_one({"_id": 2, "org": "t", "text": "a" * 9_000_000})
    status = await harness.views.wait("view", timeout=PATIENCE)
    await copy.pull()
    assert (status.skipped, status.stopped, [row["n"] for row in copy.rows.values()]) == (0, (), [2])


async def test_a_failure_after_a_tenant_s_limit_stops_the_tenant_and_keeps_its_rows(harness, db, daemon):
    await db.orders.insert_many({"_id": n, "org": "t", "v": n} for n in (1, 2))
    pipeline = [sort(v=1), {"$limit": 5}, {"$match": {"$expr": SHARE}}]
    await harness.declare(pipeline, partition_by="org", on_error="skip")
    await harness.views.wait("view", timeout=PATIENCE)
    await db.orders.insert_one({"_id": 0, "org": "t", "v": 0})
    assert (await harness.views.wait("view", timeout=PATIENCE)).stopped == ("t",)
    assert len(await DocumentStorage(db, "view", partition="t").find()) == 2


@pytest.mark.parametrize("indexed", [False, True], ids=["copied", "indexed"])
async def test_joins_by_odd_values_are_traced(harness, db, daemon, indexed):
    if indexed:
        await db.shops.create_index("k")
    await db.orders.insert_many([{"a": [[{"x": 1}]], "s": Regex("^a")}, {"a": [[1], 2], "s": "start"}])
    await db.shops.insert_one({"_id": 0, "k": "start", "next": Regex("^b")})
    search = {
        "from": "shops",
        "startWith": "$s",
        "connectFromField": "next",
        "connectToField": "k",
        "as": "j",
    }
    pipelines = {
        "nested": [lookup("shops", "a.x", "k")],
        "pattern": [{"$graphLookup": search}, project(n={"$size": "$j"})],
    }
    writes = [lambda k=k: db.shops.insert_one({"k": k}) for k in (None, "abc", "bcd")]
    await assert_follows(harness, daemon, pipelines, *writes)


@pytest.mark.soak
async def test_a_joined_array_has_one_order_whatever_plan_the_server_takes(harness, db, daemon):
    await db.tags.insert_many({"_id": n * 7 % 50, "kind": n % 3} for n in range(50))
    await db.tags.create_index("kind")
    await db.orders.insert_many(
        {"_id": n, "tags": [n * 3 % 50, 49 - n, n], "kinds": [2, n % 2]} for n in range(30)
    )
    pipelines = {
        "by_id": [lookup("tags", "tags")],
        "by_kind": [lookup("tags", "kinds", "kind")],
        "unwound": [lookup("tags", "kinds", "kind"), {"$unwind": "$joined"}],
        "expression": [lookup_where("tags", "$kinds", {"$in": ["$kind", "$$it"]})],
    }
    copies = [await harness.declare(stages, name) for name, stages in pipelines.items()]
    for copy in copies:
        copy.checked, name = False, copy.view["_id"]  # the oracle has an order of its own
        await harness.views.wait(name, timeout=PATIENCE)
        await copy.pull()
        assert await harness.views.verify(name)
        for joined in (row["joined"] for row in copy.rows.values() if name != "unwound"):
            assert joined == sorted(joined, key=lambda tag: tag["_id"])
    await db.tags.drop_index("kind_1")
    for copy in copies:
        await harness.views.refresh(copy.view["_id"], timeout=PATIENCE)
        assert no_changes(await copy.pull()) and await harness.views.verify(copy.view["_id"])


async def test_rows_that_get_the_same_id_are_numbered(harness, db, daemon):
    await db.shops.insert_many([{"_id": "a", "name": "A"}, {"_id": "b"}])
    await db.orders.insert_many({"_id": {"n": n, "shop": "a"}, "shop": "a"} for n in range(2))
    pipelines = {
        "replaced": [lookup("shops", "shop", into="d"), {"$replaceWith": {"$first": "$d"}}],
        "set": [{"$set": {"_id": "$shop"}}],
        "trimmed": [{"$unset": "_id.n"}],
        "regrouped": [group("$_id.n", shop={"$max": "$shop"}), project(_id="$shop")],
    }
    copies = await assert_follows(
        harness,
        daemon,
        pipelines,
        lambda: db.orders.insert_one({"_id": {"n": 2, "shop": "a"}, "shop": "a"}),
        lambda: db.orders.delete_one({"_id.n": 0}),
    )
    assert [len(copy.rows) for copy in copies] == [2] * 4


@pytest.mark.parametrize("fields", [{}, {"partition_by": "org"}], ids=str)
async def test_fields_and_variables_with_the_daemon_s_names_are_the_user_s(harness, db, daemon, fields):
    odd = {
        "org": "t",
        "__materializer": [1, 2],
        "__partition": "own",
        "item": {"v": 7},
        "all": [{"v": 3}],
        "v": 1,
    }
    await db.orders.insert_one({"_id": 1, **odd})
    rebound = {"$let": {"vars": {"CURRENT": "$item"}, "in": ["$$CURRENT", "$v", {"$getField": "v"}]}}
    mapped = {"$map": {"input": "$all", "as": "CURRENT", "in": "$$CURRENT"}}
    pipelines = {
        "named": [group("$__partition", it={"$max": "$__materializer"})],
        "whole": [sort(v=1), {"$limit": 3}],
        "rebound": [group(None, it={"$addToSet": rebound}, other={"$max": mapped})],
    }
    await assert_follows(
        harness, daemon, pipelines, lambda: db.orders.insert_one({"_id": 2, **odd}), **fields
    )
    with pytest.raises(ViewError, match="CURRENT"):
        await harness.declare(
            [{"$lookup": {"from": "a", "let": {"CURRENT": "$item"}, "pipeline": [], "as": "j"}}]
        )


async def test_a_simple_collation_overrides_that_of_the_collection(harness, db, daemon):
    await db.create_collection("orders", collation={"locale": "en", "strength": 2})
    await db.orders.insert_many({"s": text} for text in "aZ")
    buckets = {"$bucket": {"groupBy": "$s", "boundaries": ["Z", "a", "b"]}}
    await check_all(harness, [await harness.declare([buckets], collation={"locale": "simple"})])


async def test_only_a_storage_s_own_bookkeeping_is_left_out_of_rows(harness, db, daemon):
    await DocumentStorage(db, "totals").set(1, {"_id": 1, "total": 5})
    await db.orders.insert_one({"_id": 2, "shop": 1, "_key": "mine", "_seq": 9})
    order, total = {"_id": 2, "shop": 1, "_key": "mine", "_seq": 9}, {"_id": 1, "total": 5}
    join, first = lookup("totals", "shop"), {"$first": "$joined"}
    merging = {"$replaceWith": {"$mergeObjects": ["$$ROOT", first]}}
    cases = {
        "joining": ("orders", [join, {"$set": {"joined": "$joined.total"}}], [{**order, "joined": [5]}]),
        "uniting": ("orders", [{"$unionWith": "totals"}], [total, order]),
        "united": ("totals", [{"$unionWith": "orders"}], [total, order]),
        "promoting": ("orders", [join, {"$replaceWith": first}], [total]),
        "merging": ("orders", [join, merging, {"$unset": "joined"}], [order | total]),
        "setting": ("totals", [{"$set": {"_key": "$total"}}], [{**total, "_key": 5}]),
        "grouping": ("totals", [group(None, _seq={"$sum": "$total"})], [{"_id": None, "_seq": 5}]),
    }
    for name, (source, pipeline, _) in cases.items():
        await harness.declare(pipeline, name, source)
    for name, (_, _, rows) in cases.items():
        assert await harness.views.verify(name)
        found = await DocumentStorage(db, name).find()
        assert sorted(found, key=lambda row: row["_id"]) == rows, name


async def test_a_standard_view_that_hides_the_clock_from_the_view_is_refused(harness, db):
    recent = [{"$match": {"$expr": {"$gt": ["$at", "$$NOW"]}}}]
    await db.command("create", "coming", viewOn="events", pipeline=recent)
    await db.orders.insert_one({"at": datetime(2001, 1, 1)})
    search = {"from": "coming", "startWith": "$a", "connectFromField": "a", "connectToField": "b", "as": "j"}
    with pytest.raises(ViewError, match="'coming' uses the clock"):
        await harness.views.explain(
            {"_id": "view", "source": "orders", "pipeline": [{"$graphLookup": search}]}
        )


async def test_a_guard_in_a_join_reads_the_join_s_variables_whatever_their_names(harness, db, daemon):
    await db.orders.insert_many({"_id": n, "c": n % 2, "v": n} for n in range(4))
    either = {"$or": [{"v": 0, "$expr": {"$eq": ["$c", "$$it"]}}, {"v": {"$ne": 0}, "$expr": SHARE}]}
    join = {"from": "orders", "let": {"it": "$c"}, "pipeline": [{"$match": either}], "as": "j"}
    await check_all(harness, [await harness.declare([{"$lookup": join}])])


async def test_a_sort_by_the_id_of_a_reference_needs_no_rerun(harness, db, daemon):
    await db.orders.insert_many({"c": 1, "shop": DBRef("shops", n)} for n in range(5))
    by_shop = sort(**{"shop.$id": -1})
    pipelines = {"top": [by_shop, {"$limit": 3}], "first": [by_shop, group("$c", it={"$first": "$shop"})]}
    await assert_follows(
        harness, daemon, pipelines, lambda: db.orders.insert_one({"c": 1, "shop": DBRef("shops", 9)})
    )


async def test_a_search_s_restriction_does_not_read_the_group_s_array(harness, db, daemon):
    await db.orders.insert_many({"c": 1, "u": n} for n in range(3))
    await db.shops.insert_one({"c": 1, "users": ["a", "b"]})
    search = {"from": "shops", "startWith": "$_id", "connectFromField": "x", "connectToField": "c", "as": "j"}
    restriction = {"restrictSearchWithMatch": {"$expr": {"$eq": [{"$size": "$users"}, 2]}}}
    pipeline = [USERS, {"$graphLookup": search | restriction}, project(n={"$size": "$j"})]
    await check_all(harness, [await harness.declare(pipeline)])


async def test_a_storage_s_bookkeeping_can_be_read_after_its_document_is_merged(harness, db, daemon):
    await DocumentStorage(db, "totals").set(1, {"_id": 1, "more": {"a": 1}})
    merging = {"$replaceWith": {"$mergeObjects": ["$$ROOT", "$more"]}}
    await check_all(harness, [await harness.declare([merging, {"$set": {"at": "$_seq"}}], source="totals")])


async def test_verify_leaves_out_what_is_skipped_of_a_joined_collection(harness, db, daemon):
    await db.orders.insert_one({"v": 10})
    await db.shops.insert_many({"_id": n, "v": n} for n in range(3))
    share = {"$divide": [10, "$v"]}
    shares = [{"$set": {"share": share}}]
    pipelines = {
        "all": [{"$lookup": {"from": "shops", "pipeline": shares, "as": "j"}}],
        "equal": [lookup_where("shops", "$v", {"$eq": [share, "$$it"]})],
        "total": [{"$lookup": {"from": "shops", "pipeline": [group(None, sum={"$sum": share})], "as": "j"}}],
    }
    for name, pipeline in pipelines.items():
        await harness.declare(pipeline, name, on_error="skip")
    for name in pipelines:
        verification = await harness.views.verify(name)
        assert verification and verification.skipped == 1, name


@pytest.mark.soak
async def test_verify_breaks_ties_as_the_view_does(harness, db, daemon):
    await db.orders.insert_many({"_id": n * 7 % 12, "org": "t", "c": n % 2, "v": n} for n in range(12))
    totals, three = group("$v", n=COUNT, v={"$max": "$v"}), {"$limit": 3}
    fill = {"$fill": {"partitionBy": "$c", "output": {"z": {"value": 1}}}}
    tied = {"$top": {"sortBy": {"z": 1}, "output": "$v"}}
    pipelines = {
        "without_id": [totals, project(_id=0, n=1, v=1), sort(n=-1), three],
        "filled": [fill, three],
        "filled_without_id": [project(_id=0, c=1, v=1), fill, sort(z=1), three],
        "filled_top": [fill, group(None, v=tied)],
        "filled_facet": [{"$facet": {"all": [fill, three]}}],
        "filled_set": [{"$fill": {"output": {"z": {"value": {"$setUnion": [["$v", 20, "$c"]]}}}}}],
        "counted": [{"$sortByCount": "$v"}, {"$unset": "_id"}, three],
        "buckets": [{"$bucket": {"groupBy": "$c", "boundaries": [0, 1, 2], "output": {"v": tied}}}],
    }
    for name, pipeline in pipelines.items():
        await harness.declare(pipeline, name)
        await harness.declare(pipeline, f"{name}_each", partition_by="org")
    assert not [each.name for each in await harness.views.list() if not await harness.views.verify(each.name)]


@pytest.mark.parametrize("fields", [{"partition_by": "org"}, {}], ids=["tenant", "whole"])
@pytest.mark.parametrize("mode", ["auto", "rerun"])
async def test_a_guard_inside_a_facet_stops_nothing(harness, db, daemon, mode, fields):
    await db.orders.insert_many({"_id": n, "org": "t", "v": n} for n in (1, 5, 20))
    either = {"$match": {"$or": [{"v": 20}, {"$expr": SHARE}]}}
    join = {"$lookup": {"from": "orders", "pipeline": [either], "as": "j"}}
    facets = {
        "own": either,
        "joined": join,
        "united": {"$unionWith": {"coll": "orders", "pipeline": [either]}},
    }
    pipelines = {name: [{"$facet": {"all": [stage, {"$count": "n"}]}}] for name, stage in facets.items()}
    pipelines["nested"] = [{"$lookup": {"from": "orders", "pipeline": pipelines["joined"], "as": "j"}}]
    for name, pipeline in pipelines.items():
        await harness.declare(pipeline, name, mode=mode, **fields)
    for name, pipeline in pipelines.items():
        status = await harness.views.wait(name, timeout=PATIENCE)
        rows = len(await (await db.orders.aggregate(pipeline)).to_list())
        assert (status.rows, status.stopped, "not in parts" in status.reason) == (rows, (), False), name
        assert await harness.views.verify(name), name


async def test_nothing_is_skipped_where_only_the_ordering_of_guards_fails(harness, db, daemon):
    """Each of these filters becomes three stages, which is more than the server takes."""
    limit = "internalPipelineLengthLimit"
    most = (await db.client.admin.command({"getParameter": 1, limit: 1}))[limit]
    filters = [{"$match": {"$expr": SHARE}}] * (most // 3 + 1)
    await db.orders.insert_one({"v": 1})
    await check_all(harness, [await harness.declare(filters, on_error="skip")])
