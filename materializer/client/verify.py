"""Comparing a view's rows with a fresh run of its pipeline, both at one cluster time."""

import math
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any

from bson import Decimal128, Timestamp
from pymongo.errors import OperationFailure

from materializer.client.present import present
from materializer.client.view_storage import rows_filter, value_of
from materializer.errors import ViewError
from materializer.faults import is_snapshot_gone
from materializer.pipeline.rewrite import bind_clock
from materializer.planner import Plan
from materializer.strategies.state import digest
from storage.driver import CODEC, Database, Document, bookkeeping, resolved
from storage.form import PASSED_THROUGH

_BATCH = 2000
_TOLERANCE = 1e-9
_EXAMPLES = 10


@dataclass(frozen=True)
class Verification:
    name: str
    as_of: Timestamp
    rows: int
    """How many rows the pipeline gives."""
    missing: int
    extra: int
    changed: int
    """Rows that are stored with another value under the same identity."""
    examples: tuple[Document, ...] = ()
    """A few differences, each with what was `expected` and what is `stored`; either may be None."""

    @property
    def ok(self) -> bool:
        return not (self.missing or self.extra or self.changed)

    def __bool__(self) -> bool:
        return self.ok


async def compare(
    db: Database, name: str, plan: Plan, record: Document | None, as_of: Timestamp, stored_at: Timestamp
) -> Verification:
    """Memory holds a digest of each stored row, and the rows that differ."""
    stored_digests = Counter([digest(row) async for row in _stored(db, record, stored_at)])
    unmatched: list[tuple[bytes, Document]] = []
    total, occurrences = 0, Counter[bytes]()
    options = {"collation": plan.collation} if plan.collation else {}
    async for result in _read(db, plan.source, list(bind_clock(plan.pipeline, as_of)), as_of, **options):
        total += 1
        row = {field: value for field, value in result.items() if field not in PASSED_THROUGH}
        if plan.identity.kind == "former":
            row.pop("_id", None)
        if stored_digests[found := digest(row)]:
            stored_digests[found] -= 1
        else:
            unmatched.append((_pairing(plan, row, occurrences), row))
    left: defaultdict[bytes, list[Document]] = defaultdict(list)
    if stored_digests.total():
        async for row in _stored(db, record, stored_at):
            if stored_digests[found := digest(row)]:
                stored_digests[found] -= 1
                left[_pairing(plan, row, occurrences)].append(row)
    differences = _differences(unmatched, left)
    kinds = Counter((entry["expected"] is None, entry["stored"] is None) for entry in differences)
    counts = kinds[False, True], kinds[True, False], kinds[False, False]
    return Verification(name, as_of, total, *counts, tuple(differences[:_EXAMPLES]))


async def snapshot_of(db: Database, collection: str, query: Document) -> tuple[list[Document], Timestamp]:
    """Some documents as they are now, and the cluster time at which they were read."""
    now, _ = await present(db)
    return [document async for document in _read(db, collection, [{"$match": query}], now)], now


def _differences(
    unmatched: list[tuple[bytes, Document]], left: dict[bytes, list[Document]]
) -> list[Document]:
    unequal = []
    for pairing, row in unmatched:
        candidates = left.get(pairing, [])
        close = next((index for index, stored in enumerate(candidates) if _is_close(row, stored)), None)
        if close is None:
            unequal.append((pairing, row))
        else:
            del candidates[close]
    pairs = [{"expected": row, "stored": left[key].pop() if left.get(key) else None} for key, row in unequal]
    return pairs + [{"expected": None, "stored": row} for rows in left.values() for row in rows]


def _pairing(plan: Plan, row: Document, occurrences: Counter[bytes]) -> bytes:
    """Rows with no identity of their own are paired by everything but their numbers."""
    if plan.identity.fields or "_id" in row:
        return digest(plan.identity.of(row, occurrences))
    return digest(_without_numbers(row))


def _without_numbers(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _without_numbers(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_numbers(item) for item in value]
    return 0 if isinstance(value, int | float | Decimal128) else value


def _is_close(one: Any, other: Any) -> bool:
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(_is_close(item, other[name]) for name, item in one.items())
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_is_close, one, other))
    rounded = (
        isinstance(one, float) and isinstance(other, float) and math.isclose(one, other, rel_tol=_TOLERANCE)
    )
    return rounded or digest(one) == digest(other)


async def _stored(db: Database, record: Document | None, time: Timestamp) -> AsyncIterator[Document]:
    if record is not None:
        async for stored in _read(db, record["target"], [{"$match": rows_filter(record)}], time):
            yield value_of(record, stored, CODEC)


async def _read(
    db: Database, collection: str, pipeline: list[Document], time: Timestamp, **options: Any
) -> AsyncIterator[Document]:
    options |= {"readConcern": {"level": "snapshot", "atClusterTime": time}, "batchSize": _BATCH}
    try:
        cursor = await resolved(bookkeeping(db, collection).aggregate(pipeline, allowDiskUse=True, **options))
        while batch := await resolved(cursor.to_list(_BATCH)):
            for document in batch:
                yield document
    except OperationFailure as error:
        if not is_snapshot_gone(error):
            raise
        raise ViewError(
            f"The server no longer keeps {collection!r} as it was at the view's time.",
            "Let a daemon bring the view up to date, or raise minSnapshotHistoryWindowInSeconds.",
            code="snapshot_too_old",
        ) from None
