"""Remembering which rows were erased, so that no build computes them again from documents that are left.

`materializer.erased` has a digest of each one's key and date:

    {_id: BinData(…), target: "<the _id of the target's record>"}
"""

from collections.abc import Collection, Set
from dataclasses import dataclass
from hashlib import blake2b
from typing import Self

import bson

from materializer.records import ERASED, TARGETS
from materializer.targets.freeze_record import other_records
from materializer.targets.history.record import History
from materializer.targets.history.stored import value_at
from materializer.targets.naming import prefix_of
from materializer.views.definition import Definition
from storage.server.driver import Database, bookkeeping, find
from storage.values import raw
from storage.values.keys import plain_key
from storage.values.raw import Encoded


@dataclass(frozen=True)
class Erased:
    """The erased rows of one view. A digest is the same under `partition` and under `partition_by`."""

    view: Definition
    date_fields: Collection[str]
    digests: Set[bytes] = frozenset()

    @classmethod
    async def read(cls, db: Database, view: Definition, record_id: str) -> Self | None:
        """None if no row was erased."""
        records = [*await find(bookkeeping(db, TARGETS), {"_id": record_id}), *await other_records(db, view)]
        if not (fields := {path for each in records for path in History.of(each).erased_by}):
            return None
        of_these = {"target": {"$in": [each["_id"] for each in records]}}
        marks = await find(bookkeeping(db, ERASED), of_these, projection=["_id"])
        return cls(view, fields, {each["_id"] for each in marks})

    def digests_of(self, prefix: str, key: str, row: Encoded) -> list[bytes]:
        """One for each date field. With the date in it, the same key can have a new row for a later time."""
        target, own = self.view.target, self.view.partition
        prefix = prefix if own is None else prefix_of(raw.tagged(own))
        named = ([target, prefix, plain_key(key), path, value_at(row, path)] for path in self.date_fields)
        return [blake2b(bson.encode({"row": each}), digest_size=16).digest() for each in named]

    def has(self, prefix: str, key: str, row: Encoded) -> bool:
        return not self.digests.isdisjoint(self.digests_of(prefix, key, row))
