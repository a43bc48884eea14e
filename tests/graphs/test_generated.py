"""Generated graphs of views equal the composed `aggregate` at every `as_of`, while transactions go on.

A seed decides the graph, its edits and the writes, but not how they interleave with the daemon's steps.
"""

import os
import signal

import pytest

from tests.fleet.shards import move, sharded_cluster
from tests.graphs.random_graphs import COLLECTIONS, IDS
from tests.graphs.trial import GraphTrial
from tests.support.marks import soak_but
from tests.support.processes import daemon_processes

FIRST = int(os.environ.get("MATERIALIZER_SOAK_SEED", "0"))
TINY = {"max_transaction_rows": 3}
ON_MANY_SERVERS = 180
"""Seconds of patience. Each small part of a build waits for shards or a secondary, for up to a second."""


def seeds(start, count, quick=None):
    """MATERIALIZER_SOAK_SEED moves them all."""
    quick = [] if quick is None else [FIRST + quick]
    return pytest.mark.parametrize("seed", soak_but(range(FIRST + start, FIRST + start + count), *quick))


@pytest.fixture
def trial(harness, seed):
    return GraphTrial(harness, seed)


async def run(trial, disturbances, *, has_large_changes=False):
    with trial.described():
        await trial.run(disturbances, has_large_changes=has_large_changes)
        assert trial.counts["snapshots"] or has_large_changes


@seeds(0, 20, quick=0)
async def test_under_transactions_and_edits(harness, trial):
    await trial.declare()
    await harness.start()
    await run(trial, [trial.edit])


@seeds(100, 20, quick=100)
@pytest.mark.soak
async def test_with_changes_that_need_several_transactions(harness, trial, seed):
    await trial.declare()
    await harness.start(**TINY)
    await run(trial, [trial.edit] * (seed % 2), has_large_changes=True)


@seeds(200, 10)
async def test_while_a_second_daemon_joins_and_the_first_leaves(harness, trial):
    await trial.declare()
    first = await harness.start()
    await run(trial, [harness.start, first.close])


@seeds(300, 8)
@pytest.mark.timeout(600)
async def test_while_two_daemons_are_killed_in_turn(uri, db, trial, seed):
    settings = {"lease": 2, "rewatch": 0.2, **(TINY if seed % 2 else {})}

    async def kill():
        await fleet.pop(0).end(signal.SIGKILL)
        fleet.append(await daemons.start(**settings))

    async def edit_and_kill():
        await trial.edit()
        await kill()

    await trial.declare()
    with daemon_processes(uri, db) as daemons:
        fleet = [await daemons.start(**settings) for _ in range(2)]
        await run(trial, [kill, edit_and_kill, kill], has_large_changes=seed % 2)


@seeds(500, 16)
async def test_over_two_source_databases(harness, sources, seed):
    trial = GraphTrial(harness, seed, sources)
    await trial.declare()
    first = await harness.start(**(TINY if seed % 2 else {}))
    await run(trial, [trial.edit, harness.start, first.close], has_large_changes=seed % 2)


class TestOnTwoShards:
    @pytest.fixture(scope="class")
    @staticmethod
    def uri():
        with sharded_cluster() as cluster:
            yield cluster.uri

    @seeds(400, 6)
    @pytest.mark.timeout(600)
    async def test_under_transactions_across_shards_a_migration_and_edits(self, harness, db, trial, seed):
        admin, trial.patience = db.client.admin, ON_MANY_SERVERS
        await admin.command("balancerStop")
        await admin.command("enableSharding", db.name, primaryShard="shard0")
        await trial.declare()
        for name in COLLECTIONS:
            await admin.command("shardCollection", db[name].full_name, key={"_id": 1})
            await admin.command("split", db[name].full_name, middle={"_id": IDS // 2})
            await move(db, name, IDS // 2, "shard1")
        await harness.start(**(TINY if seed % 2 else {}))
        disturbances = [trial.edit, lambda: move(db, COLLECTIONS[0], 0, "shard1"), harness.start]
        await run(trial, disturbances, has_large_changes=seed % 2)

    @seeds(600, 4)
    @pytest.mark.timeout(600)
    async def test_over_two_source_databases(self, harness, db, sources, seed):
        admin, trial = db.client.admin, GraphTrial(harness, seed, sources)
        trial.patience = ON_MANY_SERVERS
        await admin.command("balancerStop")
        for each, shard in zip([db, *sources], ["shard0", "shard0", "shard1"], strict=True):
            await admin.command("enableSharding", each.name, primaryShard=shard)
        await trial.declare()
        for name in COLLECTIONS:
            await admin.command("shardCollection", sources[0][name].full_name, key={"_id": 1})
            await admin.command("split", sources[0][name].full_name, middle={"_id": IDS // 2})
            await move(sources[0], name, IDS // 2, "shard1")
        first = await harness.start()
        await run(trial, [trial.edit, harness.start, first.close])
