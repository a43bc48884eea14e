"""Remembering which rows were erased, so that no build computes them again from documents that are left.

`materializer.erased` has a digest of each one's key and date:

    {_id: BinData(…), target: "<the _id of the target's record>"}
"""

from collections.abc import Collection, Set
from dataclasses import dataclass
from hashlib import blake2b
from typing import Self

import bson

from materializer.records import ERASED
from materializer.targets.history.stored import value_at
from storage.server.driver import Database, bookkeeping, find
from storage.values.keys import plain_key
from storage.values.raw import Encoded


@dataclass(frozen=True)
class Erased:
    target: str
    date_fields: Collection[str]
    digests: Set[bytes] = frozenset()

    @classmethod
    async def read(cls, db: Database, target: str, date_fields: Collection[str]) -> Self:
        marks = await find(bookkeeping(db, ERASED), {"target": target}, projection=["_id"])
        return cls(target, date_fields, {each["_id"] for each in marks})

    def digests_of(self, prefix: str, key: str, row: Encoded) -> list[bytes]:
        """One for each date field. With the date in it, the same key can have a new row for a later time."""
        named = (
            [self.target, prefix, plain_key(key), path, value_at(row, path)] for path in self.date_fields
        )
        return [blake2b(bson.encode({"row": each}), digest_size=16).digest() for each in named]

    def has(self, prefix: str, key: str, row: Encoded) -> bool:
        return not self.digests.isdisjoint(self.digests_of(prefix, key, row))
