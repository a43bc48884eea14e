"""Readers of the partitions of a view that is `together`, whose `as_of` is that of the shared mark."""

import asyncio
from contextlib import aclosing
from functools import partial

import pytest
from bson import Timestamp
from pymongo import AsyncMongoClient

from storage import DocumentStorage
from storage.log import LOGS, Log
from storage.reading.log_stream import Listener
from storage.server.driver import bookkeeping
from storage.server.transaction import transact
from storage.writing.partition_logs import PartitionLogs, disown_all
from tests.storage.actors import on_every_client, soon
from tests.support.commands import Aggregates
from tests.support.harness import eventually


def at(number):
    return Timestamp(1, number)


@pytest.fixture
async def commit(db):
    """Commits for some partitions as a view's daemon does, at a time or as part of a larger change."""
    logs = PartitionLogs(db, "things", "org", "view", None, 100)
    await logs.open()

    async def write(partitions, time, together=True):
        shared = {"as_of": time, "unfinished": time is None, "together": together, "built": at(1)}
        changes = [(logs.log(partition), []) for partition in partitions]
        async with db.client.start_session() as session:
            send = partial(transact, db, session, backoff=asyncio.sleep)
            await logs.commit(changes, shared, [], send, replace=False, withheld=(), unlogged=[])

    return write


@pytest.fixture
def until_waiting(monkeypatch):
    """Waits until followers have waited this often, and gives the `as_of` that each had then."""
    wait, times = Listener.wait_after_page, []

    async def noting(listener, noted, as_of):
        times.append(as_of)
        await wait(listener, noted, as_of)

    async def have_waited(count):
        return len(times) >= count and times

    monkeypatch.setattr(Listener, "wait_after_page", noting)
    return lambda count: eventually(lambda: have_waited(count))


async def times(db):
    pages = [await DocumentStorage(db, "things", partition=each).changes() for each in ("a", "b", "no log")]
    return [page.as_of for page in pages]


async def test_all_partitions_have_the_shared_time_only_if_the_view_is_together(db, commit):
    await commit("ab", at(1))
    await commit("b", at(2))
    assert await times(db) == [at(2)] * 3
    await commit("b", None)
    assert await times(db) == [None] * 3
    await commit("b", at(3), together=False)
    assert await times(db) == [at(1), at(3), at(1)]


async def test_a_partition_that_is_unfinished_or_another_view_s_does_not_get_the_shared_time(db, commit):
    await commit("ab", at(1))
    await commit("a", None)
    await commit("b", at(2))
    assert await times(db) == [None, at(2), at(2)]
    await disown_all(db, "things", "view")
    log, logs = Log(db, "things", "b"), bookkeeping(db, LOGS)
    for owner in ("successor", None):
        await logs.update_one({"_id": log.head_id}, {"$set": {"owner": owner}})
        await logs.update_one({"_id": log.mark_id}, {"$set": {"owner": owner, "as_of": at(5)}})
        assert (await times(db))[1] == at(5)


@on_every_client
@pytest.mark.parametrize("partition", ["a", "no log"])
@pytest.mark.parametrize("consumes", [False, True])
@pytest.mark.first_case
async def test_a_follower_with_no_time_gets_one_when_the_change_is_whole(
    open_storage, commit, until_waiting, partition, consumes
):
    await commit("ab", at(1))
    await commit("b", None)
    storage = open_storage(partition=partition)
    async with aclosing(storage.consume("mirror") if consumes else storage.follow()) as pages:
        assert (await soon(pages)).as_of is None
        later = asyncio.ensure_future(soon(pages))
        await until_waiting(1)
        await commit("b", at(2))
        assert (await later).as_of == at(2)


async def test_commits_for_other_partitions_cost_a_follower_no_read(uri, db, commit, until_waiting):
    await commit("ab", at(1))
    async with AsyncMongoClient(uri, event_listeners=[seen := Aggregates()]) as client:
        storage = DocumentStorage(client[db.name], "things", partition="a")
        async with aclosing(storage.follow()) as pages:
            assert (await soon(pages)).as_of == at(1)
            later = asyncio.ensure_future(soon(pages))
            await until_waiting(1)
            for time in (at(2), None, at(3)):
                await commit("b", time)
            await commit("a", at(4))
            assert ((await later).as_of, seen.pages) == (at(4), 2)
