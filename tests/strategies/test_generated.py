"""Generated views over generated documents never differ from `aggregate`."""

import asyncio
import os
import secrets
import time
import uuid
from collections import Counter
from contextlib import nullcontext
from random import Random

import pytest
import structlog
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from pymongo import AsyncMongoClient

from tests.strategies.random_views import random_view
from tests.strategies.random_writes import COLLECTIONS, Shapes
from tests.strategies.trial import Trial, sampling
from tests.support.harness import Harness

LIMITS = [{"build_range": 2}, {}, {"build_range": 3, "max_transaction_rows": 5}]

examples = given(
    views=st.lists(st.randoms(use_true_random=True).map(random_view), min_size=8, max_size=8),
    limits=st.sampled_from(LIMITS),
    writes=st.integers(0, 2**32),
)


def at_most(number):
    """Shrinking is off: it would start a daemon for each of hundreds of attempts."""
    return settings(max_examples=number, phases=[Phase.generate], suppress_health_check=list(HealthCheck))


async def try_out(uri, views, limits, writes, rounds):
    random = Random(writes)
    views = [{"_id": f"view{number}", "source": "orders", **view} for number, view in enumerate(views)]
    async with AsyncMongoClient(uri) as client:
        db = client[f"test_{uuid.uuid4().hex[:12]}"]
        if random.random() < 0.5:
            for name in COLLECTIONS:
                await db[name].create_index(random.choice(["a", "b", "t", "n.x"]))
        harness = Harness(uri, db)
        trial = Trial(harness, {name: Shapes(random) for name in COLLECTIONS}, random)
        try:
            with sampling(2) if writes % 2 else nullcontext():
                await trial.run(views, rounds, **limits)
        finally:
            await harness.stop()
            await client.drop_database(db)
    return trial


@at_most(3)
@examples
def test_generated_views_equal_aggregate_at_every_as_of(server, views, limits, writes):
    trial = asyncio.run(try_out(server.uri, views, limits, writes, rounds=3))
    assert not trial.failures
    assert trial.counts["comparisons"] >= 9 * len(views)


def test_a_build_in_ranges_ends_under_writes_to_a_join_that_cannot_be_traced(server):
    earlier = [{"$match": {"$expr": {"$lt": ["$n.x", "$$it"]}}}]
    sums = {"count": {"$sum": 1}, "p": {"$min": {"$size": "$joined1"}}, "q": {"$sum": "$v"}}
    pipeline = [
        {"$match": {"b": {"$exists": True}}},
        {"$lookup": {"from": "items", "as": "joined1", "let": {"it": "$_id"}, "pipeline": earlier}},
        {"$group": {"_id": {"one": "$b"}, **sums}},
        {"$match": {"count": {"$gt": 1}}},
    ]
    view = {"pipeline": pipeline, "key_fields": ["_id"]}
    trial = asyncio.run(try_out(server.uri, [view], LIMITS[2], 1558, rounds=6))
    assert not trial.failures
    assert trial.counts["comparisons"] >= 12


@pytest.mark.soak
@pytest.mark.timeout(0)
def test_generated_views_equal_aggregate_for_long(server, request):
    """For MATERIALIZER_SOAK_MINUTES, 15 unless set. MATERIALIZER_SOAK_SEED repeats a printed seed."""
    began, minutes = time.monotonic(), float(os.environ.get("MATERIALIZER_SOAK_MINUTES", 15))
    chosen = int(os.environ.get("MATERIALIZER_SOAK_SEED", secrets.randbits(32)))
    counts = Counter()
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("warning"))
    request.addfinalizer(structlog.reset_defaults)

    def example(views, limits, writes):
        trial = asyncio.run(try_out(server.uri, views, limits, writes, rounds=6))
        counts.update(trial.counts, examples=1, views=len(views), failures=len(trial.failures))
        for failure in trial.failures.values():
            print(f"FAILED with writes={writes}, limits={limits}: {failure}", flush=True)

    while time.monotonic() - began < 60 * minutes:
        print(f"seed {chosen}", flush=True)
        seed(chosen)(at_most(5)(examples(example)))()
        print(f"{(time.monotonic() - began) / 60:.1f} minutes: {dict(counts)}", flush=True)
        chosen += 1
    assert counts["comparisons"]
    assert not counts["failures"]
