"""One daemon for fifty source databases with three views each, beside one for a single source database."""

import asyncio
import statistics
from typing import Any

from benchmarks import rig
from benchmarks.fleet import idle_cost
from materializer import Views
from storage.server.driver import Database, Document

_DATABASES = 50
_PIPELINES = {
    "totals": [{"$group": {"_id": "$customer", "total": {"$sum": "$amount"}}}],
    "large": [{"$match": {"amount": {"$gt": 900}}}],
    "highest": [{"$group": {"_id": "$status", "most": {"$max": "$amount"}}}],
}
_TURNS = 2


async def measure(uri: str, client: Any) -> Document:
    db, sources = client.bench_views, [client[f"bench_source{number}"] for number in range(_DATABASES)]
    for each in (db, *sources):
        await each.orders.insert_many(
            {"_id": n, "customer": n % 70, "status": n % 4, "amount": n} for n in range(1000)
        )
    others = (await client.admin.command("serverStatus"))["connections"]["current"]
    found: Document = {"databases": _DATABASES, "views": _DATABASES * len(_PIPELINES)}
    with rig.daemon(uri, db) as daemon:
        await _declare(db, [db, sources[0]])
        found |= {f"with_one_{name}": value for name, value in (await _idle(db, others)).items()}
        await _declare(db, sources[1:])
        found |= await _idle(db, others)
        times: dict[str, list[float]] = {db.name: [], sources[0].name: []}
        for each in [db, sources[0]] * _TURNS:
            times[each.name] += await rig.reader_latencies(db, f"{each.name}_totals", _write(each))
        own, other = (1000 * statistics.median(each) for each in times.values())
        found |= {"own_database_ms": own, "source_database_ms": other, "source_over_own": other / own}
        found["connections_at_the_end"] = (await client.admin.command("serverStatus"))["connections"][
            "current"
        ] - others
        found["daemon_mb"] = daemon.peak_megabytes
        for status in await Views(db).list():
            assert await Views(db).verify(status.name), status.name
    for each in (db, *sources):
        await client.drop_database(each)
    return found


def _write(db: Database) -> Any:
    return lambda: db.orders.update_one({"_id": 0}, {"$inc": {"amount": 1}})


async def _declare(db: Database, sources: list[Database]) -> None:
    views = [
        {"_id": f"{each.name}_{name}", "source": "orders", "source_database": each.name, "pipeline": pipeline}
        for each in sources
        for name, pipeline in _PIPELINES.items()
    ]
    await db["materializer.views"].insert_many(views)
    for view in views:
        await Views(db).wait(view["_id"])


async def _idle(db: Database, other_connections: int) -> Document:
    await asyncio.sleep(8)  # until the reports for the last waiter are over, and every stream has answered
    oplog = db.client.local["oplog.rs"]
    since = {"ts": {"$gt": (await oplog.find_one(sort=[("$natural", -1)]))["ts"]}}
    found = await idle_cost(db, other_connections)
    sizes = await (
        await oplog.aggregate([{"$match": since}, {"$project": {"n": {"$bsonSize": "$$ROOT"}}}])
    ).to_list()
    return found | {"idle_bytes_a_write": statistics.mean(each["n"] for each in sizes)}
