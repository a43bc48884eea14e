"""`storage.consumers`, which has a document for each consumer of each log.

A consumer of all partitions also has bookmarks there, which all_partitions.py describes.
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from storage.errors import StorageError
from storage.log import CONSUMERS, LOGS, Log
from storage.reading.version import Version, parse_version
from storage.server.driver import Database, Document, aggregate, bookkeeping, find, resolved

_LONGEST_NAME = 200


@dataclass(frozen=True)
class Consumer:
    """A consumer's stored position, and how far behind it is."""

    name: str
    partition: Any
    version: str | None
    """The version of the last page that it has finished, or None if it takes all partitions."""
    behind: int
    """How many row writes it has yet to receive. A row that was written twice counts twice."""
    lag_seconds: float
    """The time since it last had everything, or 0 if it is not behind."""
    holder: str | None
    """The host and id of the process that is consuming, if one is."""


def id_of(log: Log, name: str) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= _LONGEST_NAME or not name.isprintable():
        raise StorageError(
            f"{name!r:.60} cannot name a consumer. Use 1 to {_LONGEST_NAME} printable characters."
        )
    return f"{log.id}/{name}"


def new_round() -> str:
    """Changes when a consumer is rewound, so that a page in flight cannot move it forward again."""
    return secrets.token_hex(8)


async def list_consumers(log: Log) -> list[Consumer]:
    return [consumer for _, consumer in await _read(log.db, log.documents, {})]


async def consumers_by_owner(db: Database, owners: Sequence[str] | None = None) -> dict[str, list[Consumer]]:
    """Give the consumers of the logs that these views own, or that any view owns."""
    found: dict[str, list[Consumer]] = {}
    owned: Document = {"$type": "string"} if owners is None else {"$in": list(owners)}
    for head, consumer in await _read(db, {}, {"head.owner": owned}):
        found.setdefault(head["owner"], []).append(consumer)
    return found


async def rewind(log: Log, name: str, to: str | None) -> None:
    version = parse_version(to)
    records, own = bookkeeping(log.db, CONSUMERS), {"_id": id_of(log, name)}
    if version and await resolved(records.find_one({**own, "all_partitions": True})):
        raise StorageError(
            f"The consumer {name!r} takes all partitions, and a version is of only one. "
            "Rewind it with no version, and it gets everything again."
        )
    change = {"$set": {"version": version and str(version), "round": new_round()}}
    result = await resolved(records.update_one(own, change))
    if not result.matched_count:
        raise await _unknown(log, name)


async def remove(log: Log, name: str) -> None:
    records = bookkeeping(log.db, CONSUMERS)
    result = await resolved(records.delete_one({"_id": id_of(log, name)}))
    await resolved(records.delete_many({"of": id_of(log, name)}))
    if not result.deleted_count:
        raise await _unknown(log, name)


async def tombstones_wanted(log: Log, head: Document) -> list[tuple[int, int]]:
    """For each place from which a consumer may go on: the number there, and how many it may keep."""
    records = await find(bookkeeping(log.db, CONSUMERS), {**log.documents, "max_tombstones": {"$gt": 0}})
    # A consumer that is starting over goes on from the page that it has taken.
    versions = (
        (parse_version(record.get(field)), record["max_tombstones"])
        for record in records
        for field in ("version", "taken")
    )
    return sorted(
        (version.settled, most) for version, most in versions if version and _goes_on(version, head)
    )


def _goes_on(version: Version, head: Document) -> bool:
    return bool(version.epoch == head["epoch"] and head["floor"] <= version.settled <= head["counter"])


async def _read(db: Database, which: Document, of_heads: Document) -> list[tuple[Document, Consumer]]:
    pipeline: list[Document] = [
        {"$match": {**which, "of": {"$exists": False}}},
        {"$sort": {"_id": 1}},
        {"$lookup": {"from": LOGS, "localField": "head", "foreignField": "_id", "as": "head"}},
        {"$match": of_heads},
        {"$set": {"head": {"$ifNull": [{"$first": "$head"}, {}]}, "now": "$$NOW"}},
    ]
    return [
        (record["head"], _described(record, await _behind(db, record)))
        for record in await aggregate(bookkeeping(db, CONSUMERS), pipeline)
    ]


async def _behind(db: Database, record: Document) -> int:
    if not record.get("all_partitions"):
        head, version = record["head"], parse_version(record["version"])
        passed = version.position if head and version and _goes_on(version, head) else 0
        return int(head.get("counter", 0) - passed)
    bookmarks = [
        {"$match": {"of": record["_id"], "round": record["round"]}},
        {"$project": {"log": {"head": "$head", "epoch": "$epoch"}, "passed": "$position"}},
    ]
    pipeline: list[Document] = [
        {"$match": {"collection": record["collection"], "partition": {"$ne": None}}},
        {"$project": {"log": {"head": "$_id", "epoch": "$epoch"}, "counter": 1}},
        {"$unionWith": {"coll": CONSUMERS, "pipeline": bookmarks}},
        {"$group": {"_id": "$log", "counter": {"$sum": "$counter"}, "passed": {"$sum": "$passed"}}},
        {"$group": {"_id": None, "behind": {"$sum": {"$max": [0, {"$subtract": ["$counter", "$passed"]}]}}}},
    ]
    return sum(int(each["behind"]) for each in await aggregate(bookkeeping(db, LOGS), pipeline))


def _described(record: Document, behind: int) -> Consumer:
    now = record["now"]
    lag = max(0.0, (now - record["current_at"]).total_seconds()) if behind else 0.0
    holder = record["process"] if record["holder"] and record["expires"] > now else None
    return Consumer(record["name"], record["partition"], record["version"], behind, lag, holder)


async def _unknown(log: Log, name: str) -> StorageError:
    names = ", ".join(repr(consumer.name) for consumer in await list_consumers(log))
    return StorageError(f"{log.collection!r} has no consumer {name!r}. It has {names or 'none':.500}.")
