"""A view's record in `materializer.into`: how far its fields are right, and what is still to do."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from bson import Timestamp
from pymongo.errors import DuplicateKeyError

from materializer.pipeline.analysis.given import overlap
from materializer.plan import Owned
from materializer.records import DAEMONS, FORMAT, INTO
from materializer.records.format import readable
from materializer.records.leases import LeaseLost
from materializer.targets.naming import partition_in
from materializer.views.failure import Failure
from storage.server.driver import Database, Document, bookkeeping, find, resolved
from storage.values import raw
from storage.values.raw import Wrapped

_PLACE = ("database", "collection", "tenant_field", "partition")
"""What tells which documents a view keeps."""


class Pass(NamedTuple):
    """How far a pass over the whole collection has got, in the order of `_id`."""

    after: Wrapped | None = None
    seen: int = 0


class Refusal(NamedTuple):
    """Why a document does not take its values."""

    tenant: str
    cause: str


@dataclass
class Record:
    """Every document is right as of `time`, except those that the other fields leave to do."""

    view: str
    term: int
    owned: Owned
    time: Timestamp
    signature: str = ""
    """A digest of all that the record is about. If that changes, only a pass can make the fields right."""
    request: Timestamp | None = None
    """The refresh request that the last pass answered."""
    passing: Pass | None = None
    refused: dict[Wrapped, Refusal] = field(default_factory=dict)
    passed_over: set[str] = field(default_factory=set)
    """The stopped tenants of which some document was left with other values than its row's."""
    written: tuple[str, ...] = ()
    """The owned fields that a pass has begun to write. Until then their values are the application's."""
    edition: int = 0
    """Rises with each change that has to be stored before the time may move on. It is not stored itself."""

    def failure(self, document: Wrapped) -> Failure:
        tenant, cause = self.refused[document]
        partition = partition_in(tenant) if tenant else None
        return Failure("into", self.owned.collection, raw.loosely(document)["k"], cause, partition)

    def written_among(self, paths: Collection[str]) -> tuple[str, ...]:
        """What these paths have in common with the written fields."""
        return tuple(max(old, new, key=len) for old in self.written for new in paths if overlap(old, new))

    def owning(self, owned: Owned) -> Self:
        """The record after an edit. The fields that it gives up are the application's again."""
        is_same_place = all(getattr(owned, name) == getattr(self.owned, name) for name in _PLACE)
        return replace(self, owned=owned, written=self.written_among(owned.fields) if is_same_place else ())

    def document(self) -> Document:
        owned = {name: value for name, value in vars(self.owned).items() if name != "default"}
        return {
            "_id": self.view,
            "format": FORMAT,
            **{name: getattr(self, name) for name in ("term", "time", "signature", "request")},
            "owned": owned,
            "passing": self.passing and self.passing._asdict(),
            "refused": [{"document": id_, **refusal._asdict()} for id_, refusal in self.refused.items()],
            "passed_over": sorted(self.passed_over),
            "written": self.written,
        }

    @classmethod
    def of(cls, document: Document) -> Self:
        paths: dict[str, Any] = {name: tuple(document["owned"][name]) for name in ("on", "fields")}
        return cls(
            document["_id"],
            document["term"],
            Owned(**{**document["owned"], **paths}, default={}),
            document["time"],
            document["signature"],
            document["request"],
            Pass(**document["passing"]) if document["passing"] else None,
            {each["document"]: Refusal(each["tenant"], each["cause"]) for each in document["refused"]},
            set(document["passed_over"]),
            tuple(document["written"]),
        )


async def read_records(db: Database, which: Document) -> list[Record]:
    return [Record.of(readable(each)) for each in await find(bookkeeping(db, INTO), which)]


async def read_record(db: Database, view: str) -> Record | None:
    return next(iter(await read_records(db, {"_id": {"$eq": view}})), None)


async def read_latest(db: Database, view: str) -> Record | None:
    """Read the record, with the later time that the heartbeat of its writer may have.

    The heartbeats are read first, because each holds only together with the record that was stored by then.
    """
    own = {"into": {"$elemMatch": {"view": view}}}
    heartbeats = await find(bookkeeping(db, DAEMONS), own, projection={**own, "cut": 1})
    record = await read_record(db, view)
    for heartbeat in heartbeats:
        if record and (entry := heartbeat["into"][0])["term"] == record.term:
            record.time = max(record.time, entry["time"] or heartbeat["cut"])
    return record


async def write_record(db: Database, record: Record) -> None:
    """Raises `LeaseLost` if a later claim has written it."""
    not_later = {"_id": record.view, "term": {"$not": {"$gt": record.term}}}
    change = [{"$replaceWith": {"$literal": record.document()}}]  # it logs only what differs
    try:
        await bookkeeping(db, INTO).update_one(not_later, change, upsert=True)
    except DuplicateKeyError:
        raise LeaseLost(f"Lost the lease of {record.view!r}.") from None


async def delete_record(db: Database, view: str, *, up_to_term: int) -> None:
    await resolved(bookkeeping(db, INTO).delete_one({"_id": view, "term": {"$lte": up_to_term}}))
