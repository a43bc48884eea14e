"""Writes that take effect at one cluster time."""

import asyncio
from contextlib import asynccontextmanager

from pymongo import ReplaceOne

from materializer.records import VIEWS

_BETWEEN_WRITES = 0.01


async def in_one_transaction(db, writes):
    """Apply pairs of a collection or its name, and a write model. Gives a time that has the commit."""

    async def write(session):
        for collection, model in writes:
            await (db[collection] if isinstance(collection, str) else collection).bulk_write(
                [model], session=session
            )

    async with db.client.start_session() as session:
        await session.with_transaction(write)
        return session.operation_time


async def redefine(db, views):
    """Edit several views at one time, as `apply` does. Gives a time that has the commit."""
    return await in_one_transaction(db, [(VIEWS, ReplaceOne({"_id": view["_id"]}, view)) for view in views])


@asynccontextmanager
async def constantly(write):
    """Call an async function again and again in the block.

    The last call is not cancelled, since a transaction that is left open keeps its locks for a minute.
    """
    is_over = False

    async def go_on():
        while not is_over:
            await write()
            await asyncio.sleep(_BETWEEN_WRITES)

    writer = asyncio.create_task(go_on())
    try:
        yield
    finally:
        is_over = True
        await asyncio.shield(writer)
