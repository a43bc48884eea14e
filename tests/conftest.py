"""The server and the handles that most tests use."""

import uuid

import pytest
from hypothesis import HealthCheck, settings
from pymongo import AsyncMongoClient

from materializer.local import ReplicaSet

settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("repeatable")


def pytest_addoption(parser):
    # pytest-asyncio warns when this has no value, and warnings are errors here.
    parser.addini("asyncio_default_fixture_loop_scope", "the loop of async fixtures", default="function")


@pytest.fixture(scope="session")
def server():
    """A one-node replica set with failpoints. Each xdist worker has its own."""
    # Dropping a database and building an index each wait for the journal's next flush, by default 100 ms.
    options = ["--journalCommitInterval=5"]
    with ReplicaSet(parameters={"enableTestCommands": True}, options=options) as replica_set:
        yield replica_set


@pytest.fixture
def uri(server):
    return server.uri


@pytest.fixture
async def client(uri):
    async with AsyncMongoClient(uri, datetime_conversion="DATETIME_AUTO") as client:
        yield client


@pytest.fixture
async def db(client):
    """An empty database of this test's own."""
    database = client[f"test_{uuid.uuid4().hex[:12]}"]
    yield database
    await client.drop_database(database)
