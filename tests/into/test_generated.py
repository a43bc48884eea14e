"""Under random writes, kills and two daemons, the owned fields equal the pipeline's, and no others change."""

from random import Random

import pytest

from tests.fleet.conftest import daemons  # noqa: F401
from tests.into import application


@pytest.mark.first_case
@pytest.mark.parametrize(("seed", "rounds"), [(0, 1), (1, 4), (2, 4), (3, 4)])
async def test_on_a_replica_set(harness, db, daemons, seed, rounds):  # noqa: F811
    await application.run(harness, db, daemons, Random(seed), rounds=rounds, lease=2)


@pytest.mark.soak
@pytest.mark.parametrize("seed", [5])
async def test_in_a_source_database(harness, sources, daemons, seed):  # noqa: F811
    await application.run(harness, sources[0], daemons, Random(seed), rounds=3, lease=2)
