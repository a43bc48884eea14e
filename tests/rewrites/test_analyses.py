"""On generated pipelines and documents, the server bears out what each analysis says."""

import doctest
from collections import Counter
from datetime import datetime, timedelta
from itertools import pairwise, product, takewhile
from random import Random

import bson
import pytest
from bson import Regex, json_util

from materializer.operators.lookup.probes import ANY_VALUE, probes_of, with_any_text
from materializer.operators.lookup.stages import findable
from materializer.pipeline import conditions, effects
from materializer.pipeline.analysis import openness
from materializer.pipeline.analysis.bounds import at_time, bounds_in, only_rises
from materializer.pipeline.analysis.equality import equality_of, foreign_filters
from materializer.pipeline.analysis.fields import fields_read
from materializer.pipeline.analysis.identity import identify
from materializer.pipeline.analysis.order import order_shows
from materializer.pipeline.analysis.origin import origin
from materializer.pipeline.analysis.stamps import stamps, without_field
from materializer.pipeline.analysis.time_slices import time_slice
from materializer.pipeline.expressions import map_texts
from materializer.pipeline.stages import ROW_LOCAL, kind_of, name_of
from materializer.plan import rewrites
from materializer.plan.dating import dating_of
from materializer.plan.order import last_order
from storage.values import raw
from tests.rewrites.conftest import same_rows
from tests.rewrites.everyday import NAMES, NOW

PLACE = "place"


def planned(case, bench):
    """The pipeline as the analyses get it, and as it can run on any documents in any order."""
    pipeline = rewrites.name_current(rewrites.inline("orders", case.pipeline, bench.facts)[1])
    return pipeline, rewrites.guards_first(pipeline)


@pytest.fixture(scope="module")
def steps(bench, cases):
    """Each stage with the documents that enter it."""
    found = []
    for case in cases:
        given = bench.documents["orders"]
        for stage in planned(case, bench)[0]:
            try:
                output = bench.on(given, rewrites.guards_first([stage]))
            except Exception as error:  # in the whole pipeline, a later filter may have come first
                assert "executor" in str(error).lower(), stage
                break
            found.append((stage, given, output))
            given = output
    return [step for step in found if step[1]]


@pytest.mark.parametrize("module", [conditions, openness])
def test_the_examples_run(module):
    assert doctest.testmod(module).failed == 0


@pytest.mark.soak
def test_each_stage_does_what_the_table_says(bench, steps):
    for stage, given, output in steps:
        kind, stages = kind_of(stage), rewrites.guards_first([stage])
        assert kind.multiplies or kind.merges or len(output) <= len(given), stage
        assert kind.drops or (kind.merges and kind.replaces) or len(output) >= len(given), stage
        if kind.is_row_local:
            halves = [*bench.on(given[:3], stages), *bench.on(given[3:], stages)]
            assert same_rows(halves, output, True), stage
        numbered = [{**each, PLACE: place} for place, each in enumerate(given)]
        if not effects.passing(stage, [PLACE]) or name_of(stage) == "$unionWith":
            assert effects.discarded(stage, [PLACE]) or name_of(stage) == "$unionWith", stage
            continue
        rows = bench.on(numbered, stages)
        places = [row[PLACE] for row in rows]
        assert not kind.keeps_order or places == sorted(places), stage
        for field in effects.passing(stage, ["_id", *NAMES]):
            assert all(row.get(field) == given[row[PLACE]].get(field) for row in rows), (field, stage)


def test_a_field_that_a_stage_discards_unread_makes_no_difference(bench, steps):
    tried = 0
    for stage, given, output in steps:
        read = {path[:1] for path in effects.paths_read(stage)}
        unread = [name for name in effects.discarded(stage, NAMES) if not read & {(), (name,)}]
        if unread:
            changed = [each | dict.fromkeys(unread, "other") for each in given]
            assert same_rows(bench.on(changed, rewrites.guards_first([stage])), output, True), stage
            tried += 1
    assert tried > 100


def test_fields_that_a_pipeline_does_not_read_make_no_difference(bench, cases):
    narrowed = 0
    for case in cases:
        pipeline, runnable = planned(case, bench)
        read = fields_read("orders", pipeline)
        if "open_shops" in read:
            continue
        kept = {
            name: [
                {k: v for k, v in each.items() if read.get(name) is None or k in {"_id", *read[name]}}
                for each in given
            ]
            for name, given in bench.documents.items()
        }
        bench.db.narrow_shops.delete_many({})
        bench.db.narrow_shops.insert_many(kept["shops"])
        on_narrow = json_util.loads(json_util.dumps(runnable).replace('"shops"', '"narrow_shops"'))
        assert same_rows(bench.on(kept["orders"], on_narrow), case.rows, case.has_bags), case.pipeline
        narrowed += kept != bench.documents
    assert narrowed > len(cases) / 2


def test_where_the_order_does_not_show_it_makes_no_difference(bench, steps):
    tried = Counter()
    for stage, given, output in steps:
        has_sets = "$addToSet" in repr(stage) or name_of(stage) in ("$lookup", "$facet")
        is_same = same_rows(bench.on(given[::-1], rewrites.guards_first([stage])), output, has_sets)
        assert is_same or order_shows([stage], at_end=False), stage
        tried[is_same] += 1
    assert min(tried[True], tried[False]) > 20


def test_a_field_has_the_value_of_its_origin(bench, cases):
    found = 0
    for case in cases:
        pipeline = list(takewhile(lambda stage: name_of(stage) in ROW_LOCAL, planned(case, bench)[0]))
        if not origin(pipeline, ("_id",)):
            continue
        stored = {each["_id"]: each for each in bench.documents["orders"]}
        rows = bench.run(rewrites.guards_first(pipeline))
        for name in NAMES:
            if (was := origin(pipeline, (name,))) and not was.computed:
                for row in rows:
                    value = stored[row["_id"]].get(was.path[0])
                    assert row.get(name) == value if was.is_direct else row[name] in value, (name, pipeline)
                found += was.path != (name,) or not was.is_direct
    assert found >= 10


def test_rows_have_the_identity_that_the_analysis_gives_them(bench, cases):
    kinds = Counter()
    for case in cases:
        identity, pipeline = identify(rewrites.spell_out_groups(planned(case, bench)[0]), None, False)
        rows = bench.run(rewrites.guards_first(pipeline))
        kinds[identity.kind, identity.repeats] += 1
        if identity.kind == "single":
            assert len(rows) <= 1, case.pipeline
        elif identity.kind == "own" and not identity.repeats:
            ids = [bson.encode({"": row["_id"]}) for row in rows if "_id" in row]
            assert len(set(ids)) == len(ids), case.pipeline
        shown = [{k: v for k, v in row.items() if k != "_id" or identity.kind != "former"} for row in rows]
        assert same_rows(shown, case.rows, case.has_bags), case.pipeline
    assert {("own", False), ("own", True), ("former", False), ("single", False)} <= kinds.keys()


def test_rows_come_in_the_last_order(bench, cases):
    ordered = [(case, order) for case in cases if (order := last_order(planned(case, bench)[0]))]
    assert len(ordered) >= 5
    for case, order in ordered:
        keys = [
            [row.get(name, -1) * way for name, way in order[:1]] for row in case.rows if order[0][0] != "_id"
        ]
        assert all(a <= b for a, b in pairwise(keys)), case.pipeline


def test_time_changes_a_document_s_output_only_when_a_limit_passes_its_value(bench, steps):
    crossings = 0
    for stage, given, _ in (step for step in steps if bounds_in(step[0])):
        numbered = [{**each, PLACE: place} for place, each in enumerate(given)]
        times, crossed = (NOW, NOW + timedelta(hours=20)), set()
        for value, limit, guards in bounds_in(stage):
            low, high = sorted(bench.on([{}], [{"$set": {"it": limit}}], now)[0]["it"] for now in times)
            is_between = {"$expr": {"$and": [{"$gte": [value, low]}, {"$lte": [value, high]}]}}
            filters = rewrites.guards_first([{"$match": query} for query in (*guards, is_between)])
            crossed |= {each[PLACE] for each in bench.on(numbered, filters)}
        others = [each for each in numbered if each[PLACE] not in crossed]
        assert same_rows(*(bench.on(others, rewrites.guards_first([stage]), now) for now in times)), stage
        crossings += bool(crossed)
    assert crossings >= 10


@pytest.mark.parametrize("unit", ["day", "week", "month"])
def test_a_bound_in_a_document_s_own_zone_turns_at_the_very_second_of_its_midnight(bench, unit):
    random, named = Random(1), ["UTC", "Asia/Kathmandu", "America/Havana", "Australia/Lord_Howe"]
    zones = [
        *named,
        *(f"{random.choice('+-')}{random.randrange(15):02}:{minutes:02}" for minutes in range(60)),
    ]
    documents = [
        {"zone": zone, "at": datetime(2024, 1, 1, second=1) + timedelta(hours=random.randrange(10**5))}
        for zone in zones
    ]
    is_recent = {"$gte": ["$at", {"$dateTrunc": {"date": "$$NOW", "unit": unit, "timezone": "$zone"}}]}
    bounds = bounds_in({"$match": {"$expr": is_recent}})
    assert bounds
    for bound in bounds:
        around = [at_time(is_recent, {"$add": ["$turn", ahead]}) for ahead in (-1000, 0)]
        rows = bench.on(documents, [{"$set": {"turn": bound.value}}, {"$set": {"around": around}}])
        assert [row["around"] for row in rows] == [[True, False]] * len(zones)


@pytest.mark.parametrize(
    ("zone", "change"),
    [
        ("America/Nuuk", datetime(2025, 3, 30)),  # skips the hour before midnight
        ("America/Nuuk", datetime(2025, 10, 26)),
        ("America/Santiago", datetime(2025, 9, 7)),  # skips the hour after midnight
        ("America/Santiago", datetime(2025, 4, 6)),  # repeats the hour before midnight
        ("America/Havana", datetime(2025, 11, 2)),  # has two midnights
        ("Atlantic/Azores", datetime(2025, 10, 26)),
        ("Africa/Cairo", datetime(2025, 10, 31)),
        ("Australia/Lord_Howe", datetime(2025, 10, 5)),  # moves by half an hour
        ("Europe/Berlin", datetime(2025, 3, 30)),
    ],
)
@pytest.mark.parametrize("unit", ["day", "week", "month"])
def test_a_count_of_local_days_changes_only_when_a_limit_passes_whatever_the_summer_time(
    bench, zone, change, unit
):
    times = [change + timedelta(minutes=30 * n) for n in range(-9 * 48, 9 * 48)]
    values = [change + timedelta(hours=12 * n, minutes=10) for n in (*range(-36, 36), -70, 70)]
    values += [change + timedelta(hours=n, minutes=30) for n in range(-4, 7)]
    crossings = 0
    for ends, count in product([("$at", "$$NOW"), ("$$NOW", "$at")], [-1, 0, 1]):
        units = {"startDate": ends[0], "endDate": ends[1], "unit": unit, "timezone": zone}
        order = {"$cmp": [{"$dateDiff": units}, count]}
        limits = [bound.limit for bound in bounds_in({"$match": {"$expr": order}})]
        of_each = {
            "$map": {
                "input": values,
                "in": map_texts(order, lambda text: "$$this" if text == "$at" else text),
            }
        }
        found = {"$project": at_time({"limits": limits, "orders": of_each}, "$now")}
        for then, now in pairwise(bench.on([{"now": time} for time in times], [found])):
            passed = [
                sorted(pair) for pair in zip(then["limits"], now["limits"], strict=True) if len(set(pair)) > 1
            ]
            for value, *orders in zip(values, then["orders"], now["orders"], strict=True):
                if orders[0] != orders[1]:
                    assert any(low <= value <= high for low, high in passed), (order, value, then["limits"])
                    crossings += 1
    assert crossings or unit == "month"


@pytest.mark.parametrize(
    "zone", ["America/Havana", "Atlantic/Azores", "America/Santiago", "Europe/Paris", "-05"]
)
def test_a_day_s_documents_are_no_earlier_than_its_dating_says(bench, zone):
    """Where midnight comes twice, the server takes the second for the start of the day."""
    day = {"$dateTrunc": {"date": "$at", "unit": "day", "timezone": zone}}
    times = [{"at": datetime(2025, 1, 1) + timedelta(hours=n)} for n in range(365 * 24)]
    [found] = bench.on(times, [{"$group": {"_id": None, "ms": {"$max": {"$subtract": [day, "$at"]}}}}])
    assert dating_of([{"$group": {"_id": day}}], "_id").lead == found["ms"] / 1000


def test_a_limit_that_is_said_only_to_rise_never_falls(bench):
    """The times pass the end of March, with a change of summer time, and the ends of months."""
    random, falling, rising = Random(1), 0, 0
    times = [{"at": datetime(2025, 3, 27) + timedelta(minutes=50 * n)} for n in range(200)]

    def limit(depth):
        if not depth:
            return "$$NOW"
        inner, amount = limit(depth - 1), random.choice([-2, 1, 30])
        unit = random.choice(["hour", "day", "week", "month", "quarter", "year"])
        zone = random.choice([{}, {}, {"timezone": "Europe/Berlin"}])
        moved = {"startDate": inner, "unit": unit, "amount": amount, **zone}
        mirrored = {"$subtract": [datetime(2025, 1, 1), {"$subtract": [inner, datetime(2025, 1, 1)]}]}
        return random.choice(
            [
                {random.choice(["$add", "$subtract"]): [inner, amount * 3_600_000]},
                {random.choice(["$dateAdd", "$dateSubtract"]): moved},
                {"$dateTrunc": {"date": inner, "unit": unit, **zone}},
                mirrored,
            ]
        )

    for each in (limit(random.randint(1, 3)) for _ in range(200)):
        values = [row["it"] for row in bench.on(times, [{"$set": {"it": at_time(each, "$at")}}])]
        assert values == sorted(values) or not only_rises(each), each
        falling, rising = falling + (values != sorted(values)), rising + only_rises(each)
    assert min(falling, rising) >= 20


@pytest.mark.soak
def test_a_joined_document_has_a_leaf_in_common_with_the_one_that_joins_it(bench):
    random = Random(1)

    def value(depth=0):
        nested = (
            []
            if depth > 2
            else [
                lambda: [value(depth + 1) for _ in range(random.randint(0, 2))],
                lambda: {"x": value(depth + 1)},
            ]
        )
        return random.choice(
            [lambda: random.choice([1, 1.0, 2, None, "ab", Regex("^a"), {}]), *nested, *nested]
        )()

    def probes(expression, document):
        [found] = bench.on([document], [{"$replaceWith": {"probes": expression}}])
        return {raw.key_of(raw.tagged(probe)) for probe in found["probes"]}

    any_value, by_value = raw.key_of(raw.tagged(ANY_VALUE)), 0
    bench.db.odd.insert_many([{"_id": -1}, *({"_id": n, "a": value()} for n in range(60))])
    odd, pairs = list(bench.db.odd.find()), 0
    joins = [
        {"$lookup": {"from": "odd", "localField": here, "foreignField": there, "as": "j"}}
        for here, there in [("a", "a"), ("a.x", "a"), ("a.x.x", "a.x"), ("a.0", "a.0.x")]
    ]
    joins += [
        {
            "$lookup": {
                "from": "odd",
                "let": {"it": "$a.x"},
                "pipeline": [{"$match": {"a": {"$ne": 2}, "$expr": {"$eq": ["$a", "$$it"]}}}],
                "as": "j",
            }
        },
        {
            "$graphLookup": {
                "from": "odd",
                "startWith": "$a",
                "connectFromField": "z",
                "connectToField": "a.x",
                "as": "j",
            }
        },
    ]
    for join in joins:
        equality, is_search = equality_of(join), "$graphLookup" in join
        of_foreign = {
            each["_id"]: probes(findable(join, equality), each)
            for each in bench.on(odd, foreign_filters(join))
        }
        local = probes_of(equality.local.expression, equality.local.below)
        for row in bench.on(odd, [join]):
            sought = probes(with_any_text(local, "regex") if is_search else local, row)
            for joined in row["j"]:
                theirs = of_foreign[joined["_id"]]
                assert sought & theirs or any_value in sought | theirs, (join, row["a"], joined)
                by_value += any_value not in sought | theirs
                pairs += 1
    assert pairs > 500 and by_value > pairs / 2


def test_a_stamp_can_be_taken_out_with_no_other_change(bench, cases):
    found = 0
    for number, case in enumerate(cases):
        place, name = number % (len(case.pipeline) + 1), ["n", "when"][number % 2]
        pipeline = [*case.pipeline[:place], {"$set": {name: {"$literal": 77}}}, *case.pipeline[place:]]
        for index, field in stamps(pipeline, lambda value: value == {"$literal": 77}):
            rows, without = (
                bench.run(rewrites.guards_first(each))
                for each in (pipeline, without_field(pipeline, index, field))
            )
            assert all(row.pop(field) == 77 for row in rows), pipeline
            assert same_rows(rows, [{k: v for k, v in row.items() if k != field} for row in without], True), (
                pipeline
            )
            found += 1
    assert found > 30


def test_a_group_by_time_never_mixes_two_slices(bench):
    hours = [{"at": NOW.replace(month=11, day=2) + timedelta(minutes=50 * n)} for n in range(-60, 2000, 7)]
    sliced = 0
    for zone in ({}, {"timezone": "America/Los_Angeles"}, {"timezone": "+05:30"}):
        date = {"date": "$at", **zone}
        keys = [{"$dateTrunc": {**date, "unit": unit}} for unit in ("hour", "day", "week")]
        keys += [
            {"$dateToString": {**date, "format": form}} for form in ("%Y-%m", "%Y-%m-%d %H", "%m-%d", "%Y %H")
        ]
        keys += [{"y": {"$year": date}, "m": {"$month": date}, "h": {"$hour": date}}, {"$hour": date}]
        for key, slices in ((key, each) for key in keys if (each := time_slice(key, "$at"))):
            starts = {"$addToSet": {"$dateTrunc": {"date": "$at", **slices}}}
            assert {
                len(row["starts"]) for row in bench.on(hours, [{"$group": {"_id": key, "starts": starts}}])
            } == {1}, key
            sliced += 1
    assert sliced > 15


def test_the_server_moves_only_the_fields_whose_place_is_open(bench, cases):
    """A `$redact` makes the server read whole documents, and keeps it from looking across stages."""
    moved = 0
    for case in (case for case in cases if all(kind_of(stage).keeps_order for stage in case.pipeline)):
        apart = [
            each for stage in rewrites.guards_first(case.pipeline) for each in ({"$redact": "$$KEEP"}, stage)
        ]
        movable = openness.movable_fields(case.pipeline)[0] | {"_id"}
        for row, other in zip(case.rows, bench.run(apart), strict=True):
            assert [name for name in row if name not in movable] == [
                name for name in other if name not in movable
            ], case.pipeline
            moved += list(row) != list(other)
    assert moved
