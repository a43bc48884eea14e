"""One view with `partition_by`, for ten tenants and for 100,000."""

import asyncio
from typing import Any

from benchmarks import rig
from benchmarks.fleet import idle_cost
from materializer import Views
from storage.server.driver import Document

_TOTALS = [{"$group": {"_id": "$customer", "total": {"$sum": "$amount"}}}]
_OF_ALL_TENANTS = [{"$group": {"_id": "$org", "total": {"$sum": "$amount"}}}]
"""Each tenant has one customer."""
_AS_STORED = [{"$replaceWith": {"_id": "$org", "total": "$total"}}]


async def measure(uri: str, client: Any, most: int = 100_000) -> Document:
    found = {}
    for label, tenants in (("few", 10), ("many", most)):
        figures = await _with(uri, client, tenants)
        found |= {f"{label}_{name}": figure for name, figure in figures.items()}
    return found | {"many_over_few": found["many_median_ms"] / found["few_median_ms"]}


async def _with(uri: str, client: Any, tenants: int) -> Document:
    db = client.bench_tenants
    await db.orders.insert_many(
        {"_id": n, "org": f"t{n // 2}", "customer": 1, "amount": n} for n in range(2 * tenants)
    )
    others = (await client.admin.command("serverStatus"))["connections"]["current"]
    with rig.daemon(uri, db) as daemon:
        await rig.started(db)
        found = {"tenants": tenants, "build_s": await rig.build(db, "totals", _TOTALS, partition_by="org")}
        await client.admin.command("fsync")
        await asyncio.sleep(2)
        found |= await idle_cost(db, others)
        seconds = await rig.reader_latencies(
            db, "totals", lambda: db.orders.update_one({"_id": 0}, {"$inc": {"amount": 1}}), "t0"
        )
        found |= {"median_ms": rig.milliseconds(seconds), "daemon_mb": daemon.peak_megabytes}
        await Views(db).wait("totals")
        expected = await rig.fingerprint(db.orders, _OF_ALL_TENANTS)
        assert expected and await rig.fingerprint(db.totals, _AS_STORED) == expected
    await client.drop_database(db)
    return found
