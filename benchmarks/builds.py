"""First builds and reruns beside `$merge`, and reading the change log beside `find`."""

import statistics
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from benchmarks import rig
from benchmarks.freshness import forget_views
from benchmarks.workloads import PIPELINES
from materializer import Views
from storage import DocumentStorage
from storage.server.driver import Database, Document

_WORKLOADS = ("projection", "join", "by_customer")


async def measure(uri: str, db: Database, size: int, names: Sequence[str]) -> Document:
    found = {}
    for name in (name for name in _WORKLOADS if name in names):
        pipeline, storage = PIPELINES[name], DocumentStorage(db, name)
        merge = [*pipeline, {"$merge": "merged"}]
        result = found[name] = {"merge_first_s": await rig.timed(db.orders.aggregate(merge))}
        result["merge_again_s"] = await rig.timed(db.orders.aggregate(merge))
        await db.merged.drop()
        with rig.daemon(uri, db):
            await rig.started(db)
            result["first_s"] = await rig.build(db, name, pipeline)
            await rig.check(db, name, pipeline)
            result["table_mb"] = (await Views(db).status(name)).table_bytes / 1e6
            version = await rig.end_of_log(storage)
            result["again_s"] = await rig.timed(Views(db).refresh(name))
            page = await storage.changes(version)
            result |= {"rows": await storage.count(), "written_again": len(page.changed) + len(page.deleted)}
            if name == "projection":
                result |= await _reading(db, storage, name, size)
        await forget_views(db, name)
    return found


async def _reading(db: Database, storage: DocumentStorage, name: str, size: int) -> Document:
    async def median_of(times: int, call: Callable[[], Awaitable[Any]]) -> float:
        return statistics.median([await rig.timed(call()) for _ in range(times)])

    async def page_through() -> None:
        page = await storage.changes()
        while page.has_more:
            page = await storage.changes(page.version)

    async def find_all() -> None:
        cursor = db[name].find()
        while await cursor.to_list(1000):
            pass

    before, ten_paid = await rig.end_of_log(storage), [4 * (n * size // 40) for n in range(10)]
    await db.orders.update_many({"_id": {"$in": ten_paid}}, {"$inc": {"amount": 1}})
    await Views(db).wait(name)
    short = await storage.changes(before)
    assert len(short.changed) == len(ten_paid)
    return {
        "empty_page_ms": 1000 * await median_of(300, lambda: storage.changes(short.version)),
        "short_page_ms": 1000 * await median_of(300, lambda: storage.changes(before)),
        "paging_s": await median_of(3, page_through),
        "find_s": await median_of(3, find_all),
    }
