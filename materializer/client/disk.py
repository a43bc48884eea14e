"""What views take on disk: their targets, tombstones and tables, with the indexes of all."""

import asyncio
from collections.abc import Sequence

from more_itertools import chunked, map_reduce
from pymongo.errors import OperationFailure

from materializer.records.table_names import origin_of, owner_of_view
from materializer.views.status import Status
from storage.log import tombstones_of
from storage.server.driver import Database, Document, aggregate, bookkeeping
from storage.server.faults import code_of, is_forbidden

_AT_ONCE = 8
_NO_SUCH_COLLECTION = 26
_STAGES: list[Document] = [
    {"$collStats": {"storageStats": {}}},
    {"$replaceWith": {"bytes": "$storageStats.totalSize"}},
]


async def disk_bytes(db: Database, statuses: Sequence[Status]) -> dict[str, int]:
    """By view. A target that several views share counts for each. It is empty if the user may not ask."""
    try:
        existing = set(await db.list_collection_names())
        hidden = map_reduce(existing, lambda name: (origin := origin_of(name)) and origin.owner)
        owned = {
            each.name: [
                *(existing & {each.target, tombstones_of(each.target)} if each.target else ()),
                *hidden.get(owner_of_view(each.name), ()),
            ]
            for each in statuses
        }
        sizes: dict[str, int] = {}
        for some in chunked({name for names in owned.values() for name in names}, _AT_ONCE):
            sizes |= zip(some, await asyncio.gather(*(_size(db, name) for name in some)), strict=True)
    except OperationFailure as error:
        if not is_forbidden(error):
            raise
        return {}
    return {view: sum(sizes[name] for name in names) for view, names in owned.items()}


async def _size(db: Database, collection: str) -> int:
    try:
        return sum(int(shard["bytes"]) for shard in await aggregate(bookkeeping(db, collection), _STAGES))
    except OperationFailure as error:
        if code_of(error) != _NO_SUCH_COLLECTION:  # a build has just dropped or renamed it
            raise
        return 0
