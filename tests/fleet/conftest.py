import pytest

from materializer.daemon.runner import Runner
from tests.fleet.gates import Gates
from tests.support.processes import daemon_processes


@pytest.fixture
def daemons(uri, db):
    with daemon_processes(uri, db) as daemons:
        yield daemons


@pytest.fixture
def gates(monkeypatch, harness):
    """Holds runs that have their cut and their place, before they read anything."""
    gates, run = Gates(), Runner.run

    async def gated(runner, order):
        await gates.pass_through(runner.target.view.name)
        await run(runner, order)

    monkeypatch.setattr(Runner, "run", gated)
    yield gates
    gates.open()


@pytest.fixture
async def orders(db):
    await db.orders.insert_many({"_id": n, "customer": n % 3, "amount": n} for n in range(9))
    return db.orders
