"""A reader that keeps a copy and a view that commits, as the tests of the storage need them."""

import asyncio
from functools import partial

import bson
import pytest

from storage.log import Log
from storage.server.driver import RAW
from storage.server.transaction import transact
from storage.values.decoded import pack_id
from storage.writing.attempts import new_session
from storage.writing.change import put, removal
from storage.writing.commit import Mark, commit_as_owner
from storage.writing.ownership import own

on_async_clients = pytest.mark.parametrize("open_storage", ["pymongo", "motor"], indirect=True)
on_every_client = pytest.mark.parametrize("open_storage", ["pymongo", "motor", "blocking"], indirect=True)


class Copy:
    """A reader that only ever calls `changes`."""

    def __init__(self, storage, limit=1000):
        self.storage, self.limit = storage, limit
        self.rows, self.version, self.resets = {}, None, 0

    def apply(self, page):
        assert not {row.key for row in page.changed} & set(page.deleted)
        if page.reset:
            self.rows.clear()
            self.resets += 1
        self.rows.update({row.key: row.value for row in page.changed})
        for key in page.deleted:
            self.rows.pop(key, None)
        self.version = page.version
        return page

    async def step(self):
        return self.apply(await self.storage.changes(self.version, limit=self.limit))

    async def pull(self):
        for _ in range(10_000):
            if not (await self.step()).has_more:
                return self.rows
        raise AssertionError("The pages do not end.")


class View:
    """Owns a log and commits to it, as the daemon does."""

    def __init__(self, db, name="view", collection="things", partition=None):
        self.name, self.log = name, Log(db, collection, partition)

    async def claim(self, order=None):
        self.head = (await own(self.log, await self.log.state(), self.name, order)).head
        return self

    async def run(self, rows, as_of, *, unfinished=False):
        """A row that is None is removed."""
        documents = self.log.db.get_collection(self.log.collection, codec_options=RAW)
        stored = {each["_key"]: each.raw async for each in documents.find(self.log.form.rows())}
        changes = [
            removal(stored[key])
            if row is None
            else put(key, stored_form(self.log.form, key, row), stored.get(key))
            for key, row in rows.items()
        ]
        async with new_session(self.log) as session:
            mark = Mark(self.name, as_of, unfinished, len(changes))
            self.head = await commit_as_owner(
                self.log, self.head, changes, mark, partial(transact, self.log.db, session, backoff=no_wait)
            )


def stored_form(form, key, row):
    return form.store_raw(key, form.stored_id_raw(key, pack_id(key)), bson.encode(row))


async def no_wait(retry):
    pass


async def soon(iterator):
    return await asyncio.wait_for(anext(iterator), 30)


async def until(condition):
    """For what no event announces, such as the server's clock passing a lease."""
    async with asyncio.timeout(30):
        while not await condition():
            await asyncio.sleep(0.01)


async def lease_passed(log):
    """Wait until each reservation that exists now is gone or expired."""
    ids = await log.logs.distinct("_id", log.documents)

    async def all_expired():
        live = {"_id": {"$in": ids}, "$expr": {"$gte": ["$expires", "$$NOW"]}}
        return not await log.logs.find_one(live)

    await until(all_expired)


async def until_streams(db, count):
    """Until the server has this many change streams open on the database. One listing can miss a busy one."""
    pipeline = [
        {"$currentOp": {"idleCursors": True}},
        {"$match": {"cursor.originatingCommand.$db": db.name, "cursor.tailable": True}},
    ]

    async def that_many():
        return (
            len({op["cursor"]["cursorId"] async for op in await db.client.admin.aggregate(pipeline)}) == count
        )

    await until(that_many)
