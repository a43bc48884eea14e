"""The server and the handles that most tests use."""

import asyncio
import gc
import shutil
import tempfile
import uuid
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from pymongo import AsyncMongoClient

from materializer.local import ReplicaSet
from tests.support.harness import Harness

settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("repeatable")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test that is marked `first_case`, the other cases are for `make soak`."""
    seen = set()
    for item in items:
        if item.get_closest_marker("first_case") and not item.get_closest_marker("soak"):
            if item.function in seen:
                item.add_marker(pytest.mark.soak)
            seen.add(item.function)


def pytest_collection_finish():
    """The garbage collector would otherwise go through all the modules and tests again and again."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _servers_in_memory():
    """Most of a small test's time goes to making and flushing files, so keep them off the disk."""
    memory = Path("/dev/shm")
    with pytest.MonkeyPatch.context() as patch:
        if memory.is_dir() and shutil.disk_usage(memory).free > 8 * 2**30:
            patch.setattr(tempfile, "tempdir", str(memory))
        yield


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


@pytest.fixture
async def sources(client, db):
    """Two empty databases, for views with a `source_database`."""
    databases = [client[f"{db.name}_{name}"] for name in ("shop", "other")]
    yield databases
    for each in databases:
        await client.drop_database(each)


@pytest.fixture
async def harness(uri, db):
    """Stops its daemons afterwards, and fails the test if they leave a task behind."""
    harness = Harness(uri, db)
    yield harness
    await harness.stop()
    assert not [task for task in asyncio.all_tasks() if task.get_name().startswith("materializer")]
