"""Generated views over generated documents never differ from `aggregate`, nor their tables from a build's."""

import os
import secrets
import time
import uuid
from collections import Counter
from pathlib import Path
from random import Random

import pytest
import structlog

from materializer.pipeline.stages import all_stages, parts
from tests.engine.nested_views import nested_view
from tests.engine.random_views import random_view
from tests.engine.random_writes import COLLECTIONS, Shapes
from tests.engine.trial import TENANTS, Trial
from tests.support.harness import Harness
from tests.support.marks import soak_but

KEPT = Path(__file__).with_name("failing_seeds.txt")
FAILED_BEFORE = [int(line) for line in KEPT.read_text().splitlines() if not line.startswith("#")]
TINY = {"build_range": 3, "max_transaction_rows": 4}
CONDITIONS = [{}, TINY, {"kills": 0.2}, {"kills": 0.2, **TINY}, {"max_pending_ids": 3, "build_range": 5}]


def set_again(pipeline):
    """The fields that one stage may remove, or set to a missing value, and another sets."""
    touched = Counter()
    for name, spec in map(parts, all_stages(pipeline)):
        if name in ("$set", "$addFields", "$project", "$replaceWith") and isinstance(spec, dict):
            touched.update(list(spec))
        elif name in ("$fill", "$setWindowFields"):
            touched.update(list(spec["output"]))
        elif name == "$unset":
            touched.update([spec] if isinstance(spec, str) else spec)
        elif name == "$unwind" and isinstance(spec, dict):
            touched[spec["path"][1:]] += 1
    return {field for field, stages in touched.items() if stages > 1}


async def try_out(uri, client, views, random, rounds, *, builds=False, arrays=True, adapt=None, **conditions):
    """`adapt` is given the database and the shapes of its documents, before there are any."""
    views = [{"_id": f"view{number}", "source": "orders", **view} for number, view in enumerate(views)]
    db = client[f"test_{uuid.uuid4().hex[:12]}"]
    for name in COLLECTIONS:
        for field in random.sample(["a", "b", "t", "n.x", "e"], random.choice([0, 2, 5])):
            await db[name].create_index(field)
    harness = Harness(uri, db)
    resetting = {view["_id"]: set_again(view["pipeline"]) for view in views}
    shapes = {name: Shapes(random) for name in COLLECTIONS}
    for each in () if arrays else shapes.values():
        each.fields |= {"a": each.single, "b": each.single, "n": lambda each=each: {"x": each.single()}}
    if any("partition_by" in view for view in views):
        # A tenant with no document has no rows, where `aggregate` can make one of nothing.
        await db.orders.insert_many({"_id": 100 + n, "org": tenant} for n, tenant in enumerate(TENANTS))
        for each in shapes.values():
            each.fields["org"] = lambda: random.choice([*TENANTS, "t", "t", 5.0, ["t", 5], None])
    if adapt:
        await adapt(db, shapes)
    trial = Trial(harness, shapes, random, resetting=resetting)
    try:
        await trial.run(views, rounds, **conditions)
        if builds:
            await trial.compare_with_builds(views)
    finally:
        await harness.stop()
        await client.drop_database(db)
    return trial


async def try_seed(uri, client, seed, *, builds=True):
    """A negative seed gives views with `partition_by`."""
    random = Random(seed)
    views = [draw(random) for draw in (nested_view, nested_view, random_view) * 2]
    if seed < 0:
        whole = [random.choice([[], [], ["shops"]]) for _ in views]
        views = [{**view, "partition_by": "org", "unpartitioned": whole.pop()} for view in views]
    return await try_out(uri, client, views, random, 3, builds=builds, **CONDITIONS[seed % len(CONDITIONS)])


@pytest.mark.parametrize("seed", [*soak_but(range(-len(CONDITIONS), len(CONDITIONS)), -5), *FAILED_BEFORE])
async def test_generated_views_equal_aggregate_at_every_as_of(uri, client, seed):
    builds = seed not in (-5, *FAILED_BEFORE)  # those would make `make test` a minute longer
    trial = await try_seed(uri, client, seed, builds=builds)
    assert not trial.failures, "\n".join(trial.failures.values())
    assert trial.counts["comparisons with rows"] >= 20
    assert trial.counts["tables that the server built"] >= 3 * builds


@pytest.mark.soak
@pytest.mark.parametrize("seed", [-3558959676, 3558959685, -3558959685, -830422899, 830422906])
async def test_tables_equal_a_build_s_where_earlier_documents_have_left_a_trace(uri, client, seed):
    trial = await try_seed(uri, client, seed)
    assert not trial.failures, "\n".join(trial.failures.values())


async def test_a_build_in_ranges_ends_under_writes_to_a_join_that_cannot_be_traced(uri, client):
    earlier = [{"$match": {"$expr": {"$lt": ["$n.x", "$$it"]}}}]
    sums = {"count": {"$sum": 1}, "p": {"$min": {"$size": "$joined1"}}, "q": {"$sum": "$v"}}
    pipeline = [
        {"$match": {"b": {"$exists": True}}},
        {"$lookup": {"from": "items", "as": "joined1", "let": {"it": "$_id"}, "pipeline": earlier}},
        {"$group": {"_id": {"one": "$b"}, **sums}},
        {"$match": {"count": {"$gt": 1}}},
    ]
    view = {"pipeline": pipeline, "key_fields": ["_id"]}
    trial = await try_out(uri, client, [view], Random(1558), 3, **TINY)
    assert not trial.failures, "\n".join(trial.failures.values())
    assert trial.counts["comparisons"] >= 10


@pytest.mark.soak
@pytest.mark.timeout(0)
async def test_generated_views_equal_aggregate_for_long(uri, client, request):
    """For MATERIALIZER_SOAK_MINUTES, 15 unless set, from a fresh seed or from MATERIALIZER_SOAK_SEED."""
    began, minutes = time.monotonic(), float(os.environ.get("MATERIALIZER_SOAK_MINUTES", 15))
    seed, counts = int(os.environ.get("MATERIALIZER_SOAK_SEED", secrets.randbits(32))), Counter()
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("warning"))
    request.addfinalizer(structlog.reset_defaults)
    while time.monotonic() - began < 60 * minutes:
        trial = await try_seed(uri, client, seed)
        counts.update(trial.counts, seeds=1, failures=len(trial.failures))
        for failure in trial.failures.values():
            print(f"FAILED with the seed {seed}: {failure}", flush=True)
        if trial.failures and seed not in FAILED_BEFORE:
            KEPT.write_text(f"{KEPT.read_text()}{seed}\n")
        print(f"{(time.monotonic() - began) / 60:.1f} minutes, seed {seed}: {dict(counts)}", flush=True)
        seed = -seed if seed > 0 else 1 - seed
    assert counts["comparisons"]
    assert not counts["failures"]
