"""On generated pipelines and documents, each rewritten pipeline gives what the written one gives."""

import doctest
import importlib
import pkgutil
from datetime import timedelta
from itertools import product
from random import Random

import pytest
from bson import json_util
from pymongo.errors import OperationFailure

from materializer.operators.base.queries import HORIZON
from materializer.pipeline.confine import confine
from materializer.pipeline.partitions import PARTITION, Partitioning
from materializer.pipeline.stages import ROW_LOCAL, collections_in, name_of, united
from materializer.pipeline.tags import TAG, carrying
from materializer.plan import rewrites
from materializer.views.definition import Freeze
from storage.values.form import PASSED_THROUGH
from tests.rewrites.conftest import same_rows
from tests.rewrites.everyday import NOW, TENANTS, Everyday

REWRITES = {
    "spell_out_groups": lambda stages, facts: rewrites.spell_out_groups(stages),
    "spell_out_fills": lambda stages, facts: rewrites.spell_out_fills(stages),
    "name_current": lambda stages, facts: rewrites.name_current(stages),
    "stabilise_arrays": lambda stages, facts: rewrites.stabilise_arrays(stages),
    "stabilise_order": lambda stages, facts: rewrites.stabilise_order(stages, ["c"]),
    "order_joins": rewrites.order_joins,
    "order_sources": lambda stages, facts: rewrites.order_sources("orders", stages, facts, {"shops"}),
    "hoist_partial_reads": lambda stages, facts: rewrites.hoist_partial_reads(rewrites.name_current(stages)),
    "guards_first": lambda stages, facts: rewrites.guards_first(stages),
    "group_joined_totals": lambda stages, facts: rewrites.group_joined_totals(rewrites.name_current(stages)),
    "inline": lambda stages, facts: rewrites.inline("orders", stages, facts)[1],
}
TESTED_APART = {"Lifting", "leave_out_frozen", "name_clock", "name_literals", "without_bookkeeping"}


def inlined(case, bench):
    """The pipeline with no standard view, or None if one cannot be inlined."""
    pipeline = rewrites.inline("orders", case.pipeline, bench.facts)[1]
    return None if "open_shops" in collections_in(pipeline) else pipeline


def test_every_rewrite_is_tested_and_has_an_example_that_runs():
    assert set(rewrites.__all__) == REWRITES.keys() | TESTED_APART
    for module in pkgutil.iter_modules(rewrites.__path__, f"{rewrites.__name__}."):
        failed, tried = doctest.testmod(importlib.import_module(module.name))
        assert tried and not failed, module.name


@pytest.mark.parametrize("name", REWRITES)
def test_a_rewrite_keeps_the_result(bench, cases, name):
    changed = [
        (case, each)
        for case in cases
        if (each := REWRITES[name](case.pipeline, bench.facts)) != case.pipeline
    ]
    assert len(changed) >= 5
    for case, pipeline in changed:
        assert same_rows(bench.run(rewrites.guards_first(pipeline)), case.rows, case.has_bags), case.pipeline


_SEARCH = {
    "from": "shops",
    "startWith": "$_id",
    "connectFromField": "c",
    "connectToField": "_id",
    "as": "path",
}
OTHER_DOCUMENTS = {
    "$densify": {"field": "_id", "range": {"step": 1, "bounds": "full"}},
    "$unionWith": {"coll": "shops", "pipeline": [{"$project": {"all": 1}}]},
    "$graphLookup": {**_SEARCH, "restrictSearchWithMatch": {"$expr": {"$gt": [{"$size": "$all"}, 2]}}},
    "$lookup": {"from": "shops", "pipeline": [{"$project": {"n": {"$size": "$all"}}}], "as": "path"},
}


@pytest.mark.parametrize("name", OTHER_DOCUMENTS)
def test_a_rewrite_of_an_array_s_reads_leaves_those_of_other_documents_alone(new_bench, name):
    bench = new_bench(
        orders=[{"_id": 0, "c": 0}, {"_id": 2, "c": 2}, {"_id": 4, "c": 2}],
        shops=[{"_id": n, "c": 2 * (n % 2), "all": [7, 8, 9, 10][: n + 1]} for n in range(4)],
    )

    def outcome(pipeline):
        try:
            return sorted(map(json_util.dumps, bench.run(pipeline)))
        except OperationFailure as error:
            return error.code

    starts = [{"$group": {"_id": "$c", "all": {each: "$_id"}}} for each in ("$push", "$addToSet")]
    starts += [{"$lookup": {"from": "shops", "localField": "c", "foreignField": "c", "as": "all"}}]
    ends = [{"$slice": ["$all", 3]}], [{"$size": "$all"}], [{"$size": "$all"}, {"$max": "$all.c"}]
    for start, reads in product(starts, ends):
        if "$slice" in reads[0] and "$addToSet" in str(start):
            continue  # the order of a set is open
        pipeline = [
            start,
            {name: OTHER_DOCUMENTS[name]},
            {"$project": {"path": 1, "read": {"of": reads[0]}, "more": reads[-1]}},
        ]
        for rewrite in (rewrites.hoist_partial_reads, rewrites.group_joined_totals):
            assert outcome(rewrite(pipeline)) == outcome(pipeline), pipeline


def test_all_rewrites_together_keep_the_result_whatever_filter_comes_first(bench, cases):
    by_id = {"$match": {"_id": {"$in": [each["_id"] for each in bench.documents["orders"]]}}}
    for case in cases:
        pipeline = case.pipeline
        for rewrite in REWRITES.values():
            pipeline = rewrite(pipeline, bench.facts)
        assert same_rows(bench.run([by_id, *pipeline]), case.rows, case.has_bags), case.pipeline


def test_the_rewrites_that_settle_an_order_leave_one_result(bench, new_bench):
    other = new_bench(**{name: each[::-1] for name, each in bench.documents.items()})
    join = {"$lookup": {"from": "shops", "localField": "tags", "foreignField": "c", "as": "j"}}
    starts = [[], [{"$sort": {"c": 1}}], [join], [join, {"$unwind": "$j"}], [{"$unionWith": "shops"}]]
    starts += [
        [{"$group": {"_id": "$v", "c": {"$max": "$c"}, "v": {"$addToSet": "$c"}}}],
        [{"$sortByCount": "$v"}],
    ]
    ends = [
        [{"$limit": 3}],
        [{"$group": {"_id": "$c", "all": {"$push": "$$ROOT"}}}],
        [{"$facet": {"all": [{"$skip": 2}]}}],
        [{"$setWindowFields": {"sortBy": {"c": 1}, "output": {"place": {"$documentNumber": {}}}}}],
    ]
    for pipeline in ([*start, *end] for start in starts for end in ends):
        settled = rewrites.order_joins(
            rewrites.stabilise_order(rewrites.stabilise_arrays(pipeline)), bench.facts
        )
        settled = rewrites.order_sources("orders", settled, bench.facts)
        assert same_rows(bench.run(settled), other.run(settled)), pipeline


def test_a_confined_or_lifted_pipeline_gives_what_each_tenant_s_own_database_does(bench, new_bench, cases):
    def of(tenant, name):
        return [
            each
            for each in bench.documents[name]
            if each["org"] == tenant or (each["org"] == ["a", 7] and tenant != "b")
        ]

    own = {tenant: new_bench(orders=of(tenant, "orders"), shops=of(tenant, "shops")) for tenant in TENANTS}
    compared = 0
    for case, pipeline in ((case, each) for case in cases if (each := inlined(case, bench))):
        try:
            expected = {tenant: own[tenant].run(case.pipeline) for tenant in TENANTS}
        except OperationFailure:
            continue
        lifting = rewrites.Lifting(Partitioning("org", False), (), False, united("orders", pipeline))
        lifted = lifting.lift("orders", rewrites.spell_out_groups(rewrites.name_current(pipeline)))
        together = [(row.pop(PARTITION)["v"], row) for row in bench.run(rewrites.guards_first(lifted))]
        for tenant, rows in expected.items():
            confined = rewrites.guards_first(confine("orders", pipeline, {"org": tenant}, ()))
            assert same_rows(bench.run(confined), rows, case.has_bags), case.pipeline
            assert same_rows([row for org, row in together if org == tenant], rows, case.has_bags), (
                case.pipeline
            )
        compared += 1
    assert compared > len(cases) / 2


def test_row_local_stages_neither_see_nor_lose_a_tag(bench, cases):
    local = [case for case in cases if all(name_of(stage) in ROW_LOCAL for stage in case.pipeline)]
    assert len(local) >= 10
    for case in local:
        stages = [each for stage in rewrites.name_current(case.pipeline) for each in carrying(stage)]
        rows = bench.run(rewrites.guards_first([{"$set": {TAG: "$_id"}}, *stages]))
        assert all(isinstance(row.pop(TAG), int) for row in rows)
        assert same_rows(rows, case.rows, case.has_bags), case.pipeline


def test_leaving_out_what_frozen_rows_need_changes_no_other_row(bench):
    day, compared = {"$dateTrunc": {"date": "$at", "unit": "day"}}, 0
    horizon = NOW - timedelta(days=1)
    for seed in range(100):
        random = Random(seed)
        draft = Everyday(random, 0)
        for _ in range(random.randint(0, 3)):
            random.choice([draft.match, draft.guard, draft.set, draft.unwind, draft.join])()
        draft.stages.append(
            {"$group": {"_id": {"day": day, "c": draft.number()}, "v": {"$sum": draft.number()}}}
        )
        pipeline = [*draft.stages, {"$set": {"day": "$_id.day"}}]
        rewritten = rewrites.leave_out_frozen(
            pipeline, Freeze(field=random.choice(["day", "_id.day"]), after=60)
        )
        try:
            expected = [row for row in bench.run(pipeline) if row["day"] >= horizon]
        except OperationFailure:
            continue
        compared += 1
        assert rewritten != pipeline
        assert same_rows(bench.run(rewrites.guards_first(rewritten), let={HORIZON: horizon}), expected), (
            pipeline
        )
    assert compared > 70


@pytest.mark.parametrize("storage", ["orders", "shops"])
def test_a_storage_s_bookkeeping_is_the_only_thing_left_out(bench, new_bench, cases, storage):
    """Each collection has a top-level `_seq`, and only that of the one which is no storage is in any row."""
    marked = {name: [{**each, "_seq": name} for each in given] for name, given in bench.documents.items()}
    both, kept = new_bench(**marked), 0
    for case, pipeline in ((case, each) for case in cases if (each := inlined(case, bench))):
        rewritten, hidden = rewrites.without_bookkeeping("orders", rewrites.guards_first(pipeline), {storage})
        assert hidden <= PASSED_THROUGH
        rows = [{k: v for k, v in row.items() if k not in hidden} for row in both.run(rewritten)]
        expected = both.run(rewrites.guards_first(pipeline))
        own = [row.get("_seq") for row in expected if row.get("_seq") not in (None, storage)]
        assert [row["_seq"] for row in rows if "_seq" in row] == own, case.pipeline
        assert len(rows) == len(expected)
        kept += bool(own)
    assert kept >= 5


def test_the_current_date_is_the_view_s_clock_wherever_it_stands(cases):
    def with_current_date(value):
        if isinstance(value, dict):
            return {name: with_current_date(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(with_current_date, value))
        return {"$currentDate": {}} if value == "$$NOW" else value

    clocked = [case.pipeline for case in cases if with_current_date(case.pipeline) != case.pipeline]
    assert len(clocked) >= 10
    assert [rewrites.name_clock(with_current_date(each)) for each in clocked] == clocked


@pytest.mark.parametrize(
    "query",
    [
        {},
        {"v": 20},
        {"v": None},
        {"v": {"$not": {"$gt": 30}}, "$comment": "small"},
        {"tags": {"$ne": 1}, "$expr": {"$eq": [{"$size": {"$objectToArray": "$$ROOT"}}, 3]}},
        {"$nor": [{"tags": {"$elemMatch": {"$gt": 1}}}, {"$sampleRate": 0}]},
        {"$sampleRate": 1},
        {"$jsonSchema": {"maxProperties": 2}},
        {"$jsonSchema": {"required": ["text"]}, "v": 50},
    ],
    ids=str,
)
def test_a_guard_of_any_kind_keeps_the_result_inside_a_facet(new_bench, query):
    given = [{"v": 1}, {"v": 20}, {}, {"v": 30, "tags": [1, 2]}, {"v": 40, "tags": []}]
    bench = new_bench(orders=[*given, {"v": 50, "text": "x" * 15_000_000}])
    either = {"$or": [query, {"$expr": {"$gt": [{"$divide": [10, "$v"]}, 1]}}]}
    pipeline = [{"$facet": {"all": [{"$match": either}, {"$unset": "text"}]}}]
    assert bench.run(rewrites.guards_first(pipeline)) == bench.run(pipeline)
