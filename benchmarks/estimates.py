"""What a dry run estimates for each workload, beside what its build then writes."""

from collections.abc import Sequence

from benchmarks import rig
from benchmarks.freshness import forget_views
from benchmarks.workloads import PIPELINES
from materializer import Views
from materializer.client.disk import disk_bytes
from storage.server.driver import Database, Document, aggregate


async def measure(uri: str, db: Database, size: int, names: Sequence[str]) -> Document:
    found, views, oplog = {}, Views(db), db.client.local["oplog.rs"]
    for name in names:
        estimate = await views.estimate({"_id": name, "source": "orders", "pipeline": PIPELINES[name]})
        with rig.daemon(uri, db):
            await rig.started(db)
            before = await oplog.find_one(sort=[("$natural", -1)])
            await rig.build(db, name, PIPELINES[name])
            sizes = {"$group": {"_id": None, "bytes": {"$sum": {"$bsonSize": "$$ROOT"}}}}
            [written] = await aggregate(oplog, [{"$match": {"ts": {"$gt": before["ts"]}}}, sizes])
            assert await oplog.find_one({"ts": before["ts"]}), "the oplog has wrapped"
            await rig.flush(db)
            status = await views.status(name)
            on_disk = (await disk_bytes(db, [status]))[name]
        found[name] = {
            "rows": status.rows,
            "rows estimated / real": estimate.changes.rows / status.rows,
            "disk MB": on_disk / 1e6,
            "disk estimated / real": (estimate.target_bytes + estimate.table_bytes) / on_disk,
            "oplog MB": written["bytes"] / 1e6,
            "oplog estimated / real": estimate.oplog_bytes / written["bytes"],
        }
        await forget_views(db, name)
    return found
