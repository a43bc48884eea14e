"""One partition's change log: where its bookkeeping lives, and opening it.

`storage.logs` holds, for each log, documents whose `_id`s share a prefix: the *head* (epoch, counter,
floor, owner), the *mark* (what the owner's last commit left) and one *reservation* for each writer
with pending numbers. `storage.collections` records how each collection is partitioned.
"""

import math
import secrets
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any
from uuid import UUID

import bson
from bson import Binary, Decimal128, Int64, ObjectId
from pymongo import IndexModel, ReadPreference, ReturnDocument
from pymongo.errors import DuplicateKeyError, OperationFailure
from pymongo.read_concern import ReadConcern

from storage.errors import StorageError, WrongPartitioning
from storage.server.driver import Database, Document, aggregate, bookkeeping, list_collections, resolved
from storage.server.indexes import INDEX_CONFLICTS, build_indexes, drop_index
from storage.values.form import BOOKKEEPING, DEFAULT_PARTITION_FIELD, NUMBERED, Form
from storage.values.keys import canonical

FORMAT = 1
LOGS = "storage.logs"
COLLECTIONS = "storage.collections"
CONSUMERS = "storage.consumers"
NOTICE = "notice"
"""The field of the mark in which a small commit shows its changes to change streams."""
IDENTITY = "identity"
"""The field of a tombstone that has its row's identity, as the BSON of `{k: identity}`."""
MAX_TOMBSTONES = 100_000
WRITE_LEASE = 60.0
_HIGHEST_NUMBER = 2**53
_NOT_IN_STABLE_API = 323


def tombstones_of(collection: str) -> str:
    return f"{collection}.tombstones"


def checked_partition(partition: Any) -> Any:
    if partition is None:
        return None
    is_uuid = isinstance(partition, UUID) or (isinstance(partition, Binary) and partition.subtype == 4)
    is_plain = isinstance(partition, str | int | float | Decimal128 | ObjectId)
    if isinstance(partition, bool) or not (is_plain or is_uuid):
        raise StorageError(f"A partition is a text, number, ObjectId or UUID, not {partition!r:.60}.")
    return canonical(partition)


def checked_partition_field(name: str) -> str:
    if not name or name[0] == "$" or "." in name or "\0" in name or name == "_id" or name in BOOKKEEPING:
        raise StorageError(f"{name!r} cannot be the partition field. Name a top-level field of your own.")
    return name


def collection_uuid(info: Document | None) -> str | None:
    """Give the UUID in an entry of `listCollections` as a string, which every codec decodes alike."""
    return info["info"]["uuid"].hex() if info and "uuid" in info["info"] else None


async def list_indexes(db: Database, collection: str) -> list[Document]:
    """List a collection's indexes. A collection that does not exist has none."""
    cursor = await resolved(bookkeeping(db, collection).list_indexes())
    indexes: list[Document] = await resolved(cursor.to_list(None))
    return indexes


def log_id(collection: str, partition: Any) -> str:
    return blake2b(bson.encode({"c": collection, "p": canonical(partition)}), digest_size=12).hexdigest()


@dataclass
class LogState:
    """A log's bookkeeping at one moment."""

    head: Document | None = None
    mark: Document | None = None
    reservations: list[Document] = field(default_factory=list)

    @classmethod
    def of(cls, documents: Iterable[Document]) -> "LogState":
        state = cls()
        for document in documents:
            kind = document["_id"].split("/")[1]
            if kind == "head":
                state.head = readable(document)
            elif kind == "mark":
                state.mark = document
            else:
                state.reservations.append(document)
        return state

    @property
    def horizon(self) -> int:
        """Every number up to this one is committed, or never will be."""
        if self.head is None:
            return 0
        below_pending = min([self.head["counter"], *(held["low"] - 1 for held in self.reservations)])
        return int(max(below_pending, self.head["floor"]))

    @property
    def finished(self) -> bool:
        """Whether the rows are a whole result of a view, rather than part of one or an application's."""
        head, mark = self.head, self.mark
        if head is None or mark is None:
            return False
        return bool(head["derived"] and mark["epoch"] == head["epoch"] and not mark["unfinished"])

    @property
    def orphaned(self) -> bool:
        """Whether a view once wrote the log and none does now. The mark shows that one did."""
        head, mark = self.head, self.mark
        return bool(head and mark and head["owner"] is None and (head["derived"] or mark["owner"] is None))


class Log:
    def __init__(
        self,
        db: Database,
        collection: str,
        partition: Any = None,
        *,
        partition_field: str | None = None,
        max_tombstones: int = MAX_TOMBSTONES,
        write_lease: float = WRITE_LEASE,
    ) -> None:
        self.db = db
        self.collection = collection
        self.tombstones = tombstones_of(collection)
        self.max_tombstones = max_tombstones
        self.write_lease = write_lease
        self._named_field = None if partition_field is None else checked_partition_field(partition_field)
        self.form = Form(checked_partition(partition), partition_field or DEFAULT_PARTITION_FIELD)
        self.id = log_id(collection, partition)
        self.head_id, self.mark_id = f"{self.id}/head", f"{self.id}/mark"
        self.documents = {"_id": {"$gt": f"{self.id}/", "$lt": f"{self.id}0"}}
        self.located = False
        self.indexes_checked = -math.inf
        """When a writer last looked for the indexes, by `time.monotonic`."""

    @property
    def logs(self) -> Any:
        return bookkeeping(self.db, LOGS)

    async def locate(self) -> Form:
        """The form, once it is checked against how the collection is partitioned."""
        if not self.located:
            records = self.db.get_collection(
                COLLECTIONS, read_preference=ReadPreference.PRIMARY_PREFERRED, read_concern=ReadConcern()
            )
            record = await resolved(records.find_one({"_id": self.collection}))
            if record is not None:
                self._follow(readable(record)["partition_field"])
        return self.form

    async def locate_again(self) -> Form:
        """The form, checked anew, since the collection may have been dropped and partitioned otherwise."""
        self.located = False
        return await self.locate()

    async def state(self) -> LogState:
        """Reservations also tell whether they are `expired`, by the server's clock."""
        expiry = {"expired": {"$lt": ["$expires", "$$NOW"]}}
        pipeline: list[Document] = [{"$match": self.documents}, {"$set": expiry}]
        return LogState.of(await aggregate(self.logs, pipeline, readConcern={"level": "snapshot"}))

    async def uuids(self) -> list[str | None]:
        return list(map(collection_uuid, await self._collections()))

    async def open(self, head: Document | None) -> Document:
        """Make ready to write. Starts a new epoch if the collections are not those that `head` knows."""
        collections = await self._collections()
        if collections[0] and "collation" in collections[0]["options"]:
            raise StorageError(
                f"{self.collection!r} has a default collation, under which different keys can be one row. "
                "Use a collection that has none."
            )
        if head is not None and head["uuids"] == list(map(collection_uuid, collections)):
            await self.locate()
            return head
        await self.prepare()
        return await self.begin_epoch(head)

    async def prepare(self) -> None:
        """Do what all partitions of the collection have in common."""
        await self._record_partitioning()
        await self.create_indexes()

    async def begin_epoch(self, head: Document | None) -> Document:
        """Make every reader start over. If several writers try with the same `head`, only one succeeds."""
        rows, tombstones = await self._last_number(self.collection), await self._last_number(self.tombstones)
        change = {
            "$set": {
                "epoch": secrets.token_hex(8),
                "uuids": await self.uuids(),
                "partition_field": self.field_in_use,
            },
            "$currentDate": {"began": {"$type": "timestamp"}},
            "$max": {"counter": Int64(max(rows, tombstones)), "ever_buried": tombstones > 0},
            "$setOnInsert": {
                "format": FORMAT,
                "collection": self.collection,
                "partition": self.form.partition,
                "floor": Int64(0),
                "buried": 0,
                "owner": None,
                "derived": False,
            },
        }
        unchanged = {"_id": self.head_id, "epoch": head["epoch"] if head else ""}
        try:
            begun = await resolved(
                self.logs.find_one_and_update(
                    unchanged, change, upsert=True, return_document=ReturnDocument.AFTER
                )
            )
        except DuplicateKeyError:
            begun = await resolved(self.logs.find_one({"_id": self.head_id}))
        return readable(begun)

    async def create_indexes(self) -> None:
        by_number, by_key = _indexes(self.form)
        await build_indexes(self.db, self.collection, [by_number, by_key])
        await build_indexes(self.db, self.tombstones, [by_number])
        await self._index_expiry(sparse=True)

    async def restore_indexes(self) -> None:
        """Build those indexes of the rows and tombstones that someone has dropped."""
        by_number, by_key = _indexes(self.form)
        for name, models in ((self.collection, [by_number, by_key]), (self.tombstones, [by_number])):
            keys = [list(index["key"].items()) for index in await list_indexes(self.db, name)]
            missing = [model for model in models if list(model.document["key"].items()) not in keys]
            if keys and missing:
                await build_indexes(self.db, name, missing)

    async def _collections(self) -> list[Document | None]:
        """Give the entries of `listCollections` for the rows and the tombstones."""
        names = [self.collection, self.tombstones]
        found = await list_collections(self.db, names)
        return [found.get(name) for name in names]

    async def _index_expiry(self, **options: bool) -> None:
        """Index the reservations' expiry. The strict Stable API has no sparse indexes, so any will do."""
        try:
            await build_indexes(self.db, LOGS, [IndexModel("expires", expireAfterSeconds=0, **options)])
        except OperationFailure as error:
            if error.code == _NOT_IN_STABLE_API and options:
                await self._index_expiry()
            elif error.code not in INDEX_CONFLICTS:
                raise

    @property
    def field_in_use(self) -> str | None:
        return None if self.form.partition is None else self.form.partition_field

    def _follow(self, recorded: str | None) -> None:
        name = self.collection
        if recorded is None and self.form.partition is not None:
            raise WrongPartitioning(
                f"{name!r} has no partitions. Leave out `partition`, or use another collection."
            )
        if recorded is not None and self.form.partition is None:
            raise WrongPartitioning(f"{name!r} is partitioned by {recorded!r}. Name a `partition`.")
        if recorded is not None and self._named_field not in (None, recorded):
            raise WrongPartitioning(
                f"{name!r} is partitioned by {recorded!r}, not {self._named_field!r}. "
                "Use that `partition_field`, or another collection."
            )
        self.form = Form(self.form.partition, recorded or self.form.partition_field)
        self.located = True

    async def _record_partitioning(self) -> None:
        records = bookkeeping(self.db, COLLECTIONS)
        record = {"_id": self.collection, "format": FORMAT, "partition_field": self.field_in_use}
        with suppress(DuplicateKeyError):
            await resolved(records.insert_one(record))
        try:
            await self.locate_again()
        except WrongPartitioning:
            if await resolved(bookkeeping(self.db, self.collection).find_one({}, {"_id": 1})):
                raise
            await self._forget(await resolved(records.find_one({"_id": self.collection})))
            await resolved(records.replace_one({"_id": self.collection}, record))
            await self.locate()

    async def _forget(self, record: Document) -> None:
        """Remove what is left of rows that are gone: readers would keep copies, and keys would collide."""
        await resolved(self.logs.delete_many({"collection": self.collection}))
        await resolved(bookkeeping(self.db, self.tombstones).drop())
        field = record["partition_field"]
        for index in _indexes(Form() if field is None else Form("any", field)):
            await drop_index(self.db, self.collection, index.document["name"])

    async def _last_number(self, collection: str) -> int:
        plausible = {"$gt": 0, "$lt": _HIGHEST_NUMBER, "$type": ["long", "int"], "$not": {"$type": "array"}}
        numbered = {**self.form.scope, "_seq": plausible}
        last = await resolved(bookkeeping(self.db, collection).find_one(numbered, sort=[("_seq", -1)]))
        return int(last["_seq"]) if last else 0


def _indexes(form: Form) -> tuple[IndexModel, IndexModel]:
    by_key = IndexModel(form.index(("_key", 1)), unique=True, partialFilterExpression=NUMBERED)
    return IndexModel(form.index(("_seq", 1))), by_key


def readable(document: Document) -> Document:
    if document["format"] > FORMAT:
        raise StorageError(
            f"This storage has format {document['format']}, and this release reads up to {FORMAT}. "
            "Upgrade the package."
        )
    return document
