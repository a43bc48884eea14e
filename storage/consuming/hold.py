"""One process's lease on a consumer. All times are the server's.

The position moves only on condition of the holder and the round, so a process that has been replaced, or a
consumer that has been rewound, can repeat a page but never skip one.
"""

import os
import secrets
import socket
from datetime import UTC, datetime
from typing import Any

import pymongo
from pymongo import ReturnDocument

from storage.consuming.records import id_of, new_round
from storage.errors import StorageError
from storage.log import CONSUMERS, FORMAT, Log, readable
from storage.server.driver import Document, bookkeeping, pause, resolved
from storage.server.logger import logger, logging_failure
from storage.server.retries import may_retry, outlast

LEASE = 10.0
KEPT_TOMBSTONES = 1_000_000
LONGEST_LEASE = 86_400
_RELEASE_TIMEOUT = 2.0


class Hold:
    def __init__(self, log: Log, name: str, lease: float, max_tombstones: int) -> None:
        if not 0 < lease <= LONGEST_LEASE:
            raise ValueError(f"`lease` must be above 0 and at most {LONGEST_LEASE} seconds, not {lease!r}.")
        if not isinstance(max_tombstones, int) or not 0 <= max_tombstones < 2**53:
            raise ValueError(f"`max_tombstones` must be a whole number from 0, not {max_tombstones!r}.")
        self.log = log
        self.lease = lease
        self.round = ""
        self.is_idle = False
        """Whether the consumer has everything, and waits for a write."""
        self.name = name
        self.id = id_of(log, name)
        self._what = f"the consumer {name!r} of {log.collection!r}"
        self.max_tombstones = max_tombstones
        self._holder = secrets.token_hex(8)
        self._records = bookkeeping(log.db, CONSUMERS)

    async def register(self, *, of_all_partitions: bool = False) -> None:
        log = self.log
        fields = {"format": FORMAT, "name": self.name, "head": log.head_id, "partition": log.form.partition}
        fields |= {"collection": log.collection, "version": None, "round": new_round(), "holder": None}
        fields |= {"all_partitions": True} if of_all_partitions else {}
        new = {"$mergeObjects": [{"$literal": fields}, {"current_at": "$$NOW"}, "$$ROOT"]}
        readable(await self._change({}, {"$replaceWith": new}, upsert=True))

    async def claim(self) -> str | None:
        """Wait until no other process holds the consumer, and give its version."""
        free = {"$or": [{"holder": {"$in": [None, self._holder]}}, {"$expr": {"$lt": ["$expires", "$$NOW"]}}]}
        mine = {
            "holder": self._holder,
            "process": {"$literal": f"{socket.gethostname()}-{os.getpid()}"},
            "max_tombstones": self.max_tombstones,
        }
        told = False
        while not (record := await self._change(free, {"$set": mine | self._renewal()})):
            other = await self.patiently(lambda: resolved(self._records.find_one({"_id": self.id})))
            if other is None:
                raise StorageError(f"Someone removed {self._what}. Consume again to start it over.")
            if not told:
                logger.warning("%s holds %s. This process waits to take over.", other["process"], self._what)
            told = True
            await pause(self.log.db, min(1.0, self.lease / 4))
        self.round = record["round"]
        version: str | None = record["version"]
        return version

    async def take_page(self, version: str | None) -> datetime | None:
        """Gives a time that rises with every call by any process, or None if the hold is lost."""
        fields = self._renewal() | {"taken_at": {"$max": ["$$NOW", {"$add": ["$taken_at", 1]}]}}
        self.is_idle = False
        record = await self._change(self._unchanged, {"$set": {**fields, "taken": version}})
        return record["taken_at"].replace(tzinfo=UTC) if record else None

    async def finish_page(self, version: str | None, *, is_last: bool) -> bool:
        fields = {
            "version": version,
            **({"current_at": {"$ifNull": ["$taken_at", "$current_at"]}} if is_last else {}),
        }
        return bool(await self._change(self._unchanged, {"$set": fields}))

    async def still_stands(self) -> bool:
        return bool(await self._change(self._unchanged, {"$set": self._renewal()}))

    async def renew(self) -> None:
        with logging_failure(f"Renewing the lease on {self._what}"), pymongo.timeout(self.lease):
            mine = {"_id": self.id, "holder": self._holder}
            await resolved(self._records.update_one(mine, [{"$set": self._renewal()}]))

    async def release(self) -> None:
        with logging_failure(f"Releasing {self._what}"), pymongo.timeout(_RELEASE_TIMEOUT):  # else it expires
            mine = {"_id": self.id, "holder": self._holder}
            await resolved(self._records.update_one(mine, {"$set": {"holder": None}}))

    @property
    def _unchanged(self) -> Document:
        return {"holder": self._holder, "round": self.round}

    def _renewal(self) -> Document:
        expires: Document = {"expires": {"$add": ["$$NOW", round(self.lease * 1000)]}}
        return expires | ({"current_at": "$$NOW"} if self.is_idle else {})

    async def _change(self, condition: Document, stage: Document, *, upsert: bool = False) -> Any:
        query, options = (
            {"_id": self.id, **condition},
            {"upsert": upsert, "return_document": ReturnDocument.AFTER},
        )
        return await self.patiently(
            lambda: resolved(self._records.find_one_and_update(query, [stage], **options))
        )

    async def patiently(self, attempt: Any) -> Any:
        return await outlast(self.log.db, f"Keeping the position of {self._what}", attempt, may_retry)
