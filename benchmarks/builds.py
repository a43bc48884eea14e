"""First builds beside `$out`, rebuilds beside `$merge`, and reading the change log beside `find`."""

import statistics
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from benchmarks import rig
from benchmarks.freshness import forget_views
from benchmarks.workloads import PIPELINES
from materializer import Views
from materializer.records import LEASES
from storage import DocumentStorage
from storage.server.driver import Database, Document


async def measure(uri: str, db: Database, size: int, names: Sequence[str]) -> Document:
    found = {}
    for name in names:
        # Timed beside each workload, because a machine's speed drifts.
        plain = await _on_the_server(db, [{"$out": "rerun"}])
        await db.rerun.drop()
        found[name] = {
            "out_s": await _on_the_server(db, [*PIPELINES[name], {"$out": "rerun"}]),
            "plain_out_s": plain,
            "merge_again_s": await _on_the_server(db, [*PIPELINES[name], {"$merge": "rerun"}]),
        }
        with rig.daemon(uri, db):
            await rig.started(db)
            found[name] |= await _of_daemon(db, name)
            if name == "projection":
                found[name] |= await _reading(db, DocumentStorage(db, name), name, size)
        await db.rerun.drop()
        await forget_views(db, name)
    return found


async def _on_the_server(db: Database, pipeline: Sequence[Document]) -> float:
    await rig.flush(db)
    return await rig.timed(db.orders.aggregate(pipeline))


async def _of_daemon(db: Database, name: str) -> Document:
    """Build and rebuild a view, whose right rows are in the collection `rerun`.

    They stay right for `last_24_hours` too, as no order leaves it within twelve hours of being loaded.
    """
    storage = DocumentStorage(db, name)
    await rig.flush(db)
    found = {"first_s": await rig.build(db, name, PIPELINES[name])}
    await rig.check(db, name, [], source="rerun")
    await rig.flush(db)
    status = await Views(db).status(name)
    found |= {"rows": status.rows, "table_mb": status.table_bytes / 1e6}
    found["disk_mb"] = await _table_bytes_on_disk(db, name) / 1e6
    version = await rig.end_of_log(storage)
    found["again_s"] = await rig.timed(Views(db).refresh(name))
    page = await storage.changes(version)
    written = len(page.changed) + len(page.deleted)
    assert not (written or page.reset), f"a rebuild of {name} that should change nothing wrote rows"
    return found | {"written_again": written}


async def _table_bytes_on_disk(db: Database, name: str) -> int:
    """Give the size of the files of a view's tables and of their indexes."""
    lease, total = await db[LEASES].find_one({"_id": name}), 0
    for table in await db.list_collection_names():
        if table.startswith(f"{lease['checkpoint']['tables']}."):
            [stats] = await (await db[table].aggregate([{"$collStats": {"storageStats": {}}}])).to_list()
            total += stats["storageStats"]["totalSize"]
    return total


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
