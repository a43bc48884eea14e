"""The queries of TPC-H as views: their builds beside `$out`, and what a new order costs at two scales."""

import csv
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from pymongo import AsyncMongoClient

from benchmarks import rig
from benchmarks.tpch_queries import QUERIES
from materializer import Views
from storage.server.driver import Database, Document
from storage.values.form import BOOKKEEPING

SCALES = (0.01, 0.04)
_NEW_ORDERS = 20
"""Copies of the first orders. Their mean counts, since most queries filter out any one of them."""
_KEYS = {"orders": "orderkey", "customer": "custkey", "supplier": "suppkey"}
_KEYS |= {name: f"{name}key" for name in ("part", "nation", "region")}
_INDEXES = {"lineitem": ["orderkey", "partkey", "suppkey"], "partsupp": ["partkey", "suppkey"]}
_INDEXES |= {"orders": ["custkey"], "customer": ["nationkey"], "supplier": ["nationkey"]}
_HUNDREDTHS = ("price", "acctbal", "supplycost", "discount", "tax")
_WHOLE = ("key", "linenumber", "quantity", "size", "availqty", "shippriority")
_OF_NO_VIEW = r"\.materializer\.(ticks|daemons|status|leases|views|requests)$"


async def measure(uri: str, client: AsyncMongoClient[Any]) -> list[Document]:
    rows: dict[int, Document] = {number: {"query": number} for number in QUERIES}
    for scale in SCALES:
        await _load(client.tpch, scale)
        with rig.daemon(uri, client.tpch):
            await rig.started(client.tpch)
            for number, row in rows.items():
                found = await _of_query(client.tpch, f"query{number}", *QUERIES[number])
                row[f"read for an order at {scale}"] = found.pop("read")
                row |= found if scale == SCALES[-1] else {}
        await client.drop_database("tpch")
    return list(rows.values())


async def _of_query(db: Database, name: str, source: str, pipeline: Sequence[Document]) -> Document:
    out = await rig.timed(db[source].aggregate([*pipeline, {"$out": "rerun"}]))
    built = await rig.build(db, name, pipeline, source=source)
    await _check(db, name, source, pipeline)
    read = await _read_for_new_orders(db, name)
    await _check(db, name, source, pipeline)
    status = await Views(db).wait(name)
    await db.orders.delete_many({"_id": {"$lt": 0}})
    await db.lineitem.delete_many({"orderkey": {"$lt": 0}})
    await Views(db).wait(name)
    await _check(db, name, source, pipeline)
    await Views(db).remove(name)
    figures = {"rows": status.rows, "`$out` s": out, "build s": built, "build / `$out`": built / out}
    return {"read": read / _NEW_ORDERS, "strategy": status.strategy, **figures}


async def _read_for_new_orders(db: Database, name: str) -> int:
    """Documents and index keys, by the server's profiler."""
    await db.create_collection("system.profile", capped=True, size=2**27)
    await db.command("profile", 2)
    for order in await db.orders.find().sort("_id").limit(_NEW_ORDERS).to_list():
        lines = await db.lineitem.find({"orderkey": order["_id"]}, {"_id": 0}).to_list()
        async with db.client.start_session() as session, await session.start_transaction():
            await db.orders.insert_one({**order, "_id": -order["_id"]}, session=session)
            await db.lineitem.insert_many(
                [{**line, "orderkey": -order["_id"]} for line in lines], session=session
            )
        await Views(db).wait(name)
    await db.command("profile", 0)
    ours = {
        "appName": "materializer",
        "ns": {"$not": {"$regex": _OF_NO_VIEW}},
        "originatingCommand.pipeline.0.$changeStream": {"$exists": False},
    }
    reads = await db.system.profile.find(ours, {"docsExamined": 1, "keysExamined": 1}).to_list()
    await db.system.profile.drop()
    return sum(sum(each.values()) for each in reads)


async def _check(db: Database, name: str, source: str, pipeline: Sequence[Document]) -> None:
    expected = await (await db[source].aggregate([*pipeline, {"$sort": {"_id": 1}}])).to_list()
    if await db[name].find({}, dict.fromkeys(BOOKKEEPING, 0)).sort("_id").to_list() != expected:
        raise AssertionError(f"{name} differs from its pipeline")


async def _load(db: Database, scale: float) -> None:
    with tempfile.TemporaryDirectory() as folder:
        generator = Path(sys.executable).with_name("tpchgen-cli")
        subprocess.run([generator, "csv", "-s", str(scale), "--output-dir", folder], check=True)
        for path in Path(folder).glob("*.csv"):
            with path.open(newline="") as file:
                await db[path.stem].insert_many(_document(path.stem, row) for row in csv.DictReader(file))
            for field in _INDEXES.get(path.stem, ()):
                await db[path.stem].create_index(field)


def _document(table: str, row: dict[str, str]) -> Document:
    named = ((column.partition("_")[2], text) for column, text in row.items())
    return {"_id" if name == _KEYS.get(table) else name: _value(name, text) for name, text in named}


def _value(name: str, text: str) -> object:
    if name.endswith(_HUNDREDTHS):
        return round(100 * float(text))
    if name.endswith("date"):
        return datetime.fromisoformat(text)
    return int(text) if name.endswith(_WHOLE) else text
