"""No fault makes a view wrong, makes a reader start over, or needs a person.

Three daemon processes with a 2 s lease run on a replica set of three members, and then on a cluster of two
shards. The views cover every operator, a chain, a diamond and a group that is `together`. One has
`partition_by`, one skips documents that keep failing and being mended, and one freezes the totals of events
that a TTL index deletes. That one is compared at the end with a collection that keeps every event.

Four writers never stop: two use transactions, and one uses w=1 so that its writes can be rolled back. Each
view has a reader that calls only `changes`, compares its copy with `aggregate` at each `as_of`, and checks
that no `seq` goes back. For a view over views, `aggregate` runs over what its inputs' pipelines give at that
time. One more reader checks that the members of the group have one `as_of`.

The faults come in an order that MATERIALIZER_SOAK_SEED decides, and after every 25th all views must catch
up. The soak fails on a wrong row, on a reader that has to start over, and on an error in a daemon's log.
"""

import os
from collections import Counter

import pytest

from materializer.local import ReplicaSet
from tests.fleet.shards import sharded_cluster
from tests.fleet.soak import Soak
from tests.support.processes import daemon_processes

FAULTS = {
    "sigkill": 20,
    "sigstop": 25,
    "sigterm": 5,
    "long_outage": 5,
    "step_down": 10,
    "killed_primary": 5,
    "dropped_connections": 330,
    "write_conflicts": 330,
    "lost_commit_replies": 220,
}
ON_SHARDS = {"sigkill": 3, "sigstop": 4, "migration": 5, "stalled_commit": 13, "dropped_connections": 25}


@pytest.fixture
def deployment(faults):
    # A killed node replays the oplog since its last checkpoint, which by default is up to a minute old.
    replica_set = ReplicaSet(3, parameters={"enableTestCommands": True}, options=["--syncdelay=5"])
    with sharded_cluster() if faults is ON_SHARDS else replica_set as started:
        yield started


@pytest.fixture
def uri(deployment):
    return deployment.uri


@pytest.mark.soak
@pytest.mark.timeout(7200)
@pytest.mark.parametrize(
    "faults", [dict.fromkeys(FAULTS, 1), FAULTS, ON_SHARDS], ids=["one of each", "replica set", "shards"]
)
async def test_readers_are_told_only_the_truth_under_faults(deployment, uri, db, harness, faults):
    with daemon_processes(uri, db) as daemons:
        soak = Soak(deployment, harness, daemons, seed=int(os.environ.get("MATERIALIZER_SOAK_SEED", "1")))
        try:
            await soak.run(faults)
        finally:
            events = soak.logged()
            errors = [event for event in events if event["level"] == "error"]
            rebuilds = Counter(event["reason"] for event in events if event["event"] == "rebuilding")
            checks = {name: copy.checks for name, copy in soak.copies.items()}
            print(f"\nfaults: {soak.faults.total()} {dict(soak.faults)}\nwrites: {soak.writes}")
            print(f"as_of checked: {sum(checks.values())} {checks}\nrebuilds: {dict(rebuilds)}")
            print(f"logged: {dict(Counter(event['event'] for event in events))}\nerrors: {errors[:10]}")
    assert not errors
    assert min(checks.values()) > 1
    assert {copy.resets for copy in soak.copies.values()} == {1}
