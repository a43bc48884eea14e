"""No fault makes a view wrong, makes a reader start over, or needs a person."""

import os
from collections import Counter

import pytest

from materializer.local import ReplicaSet
from tests.fleet.soak import Soak
from tests.support.processes import daemon_processes

FAULTS = {
    "sigkill": 25,
    "sigstop": 30,
    "sigterm": 5,
    "step_down": 20,
    "killed_primary": 10,
    "dropped_connections": 55,
    "write_conflicts": 45,
    "lost_commit_replies": 20,
}


@pytest.fixture(scope="module")
def server():
    # A killed node replays the oplog since its last checkpoint, which by default is up to a minute old.
    with ReplicaSet(3, parameters={"enableTestCommands": True}, options=["--syncdelay=5"]) as replica_set:
        yield replica_set


@pytest.mark.parametrize(
    "faults",
    [
        pytest.param(dict.fromkeys(FAULTS, 1), id="one of each"),
        pytest.param(FAULTS, id="full", marks=[pytest.mark.soak, pytest.mark.timeout(3600)]),
    ],
)
async def test_readers_are_told_only_the_truth_under_faults(server, uri, db, harness, faults):
    with daemon_processes(uri, db) as daemons:
        soak = Soak(server, harness, daemons, seed=int(os.environ.get("MATERIALIZER_SOAK_SEED", "1")))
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
