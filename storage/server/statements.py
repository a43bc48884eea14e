"""The writes of a transaction, and sending them in as few commands as the server allows.

On MongoDB 8.0 and later, neighbouring writes of few statements go as one `bulkWrite`. Any other write takes a
command of its own, and so does every one where the server refuses `bulkWrite`.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby, islice
from typing import Any, Literal, NamedTuple
from weakref import WeakSet

from more_itertools import constrained_batches
from pymongo.errors import DuplicateKeyError, OperationFailure

from storage.server.driver import CODEC, Database, Document, resolved
from storage.server.faults import ATLAS_ERROR

_DUPLICATE_KEY = 11000
_ITEMS = {"insert": "documents", "update": "updates", "delete": "deletes"}
_WIRE_VERSION_OF_8_0 = 25
_NOT_SUPPORTED = (59, 115, ATLAS_ERROR)
_AT_ONCE = 50
"""For a write of up to this many statements, a round trip costs more than a result for each statement."""
_IN_A_COMMAND = 1000

_held_back: WeakSet[Any] = WeakSet()
"""The clients whose 8.0 server refuses `bulkWrite`, as under the feature compatibility version 7.0.

Each is represented by its options object, which lives as long as the client.
"""


class SendAgain(Exception):
    """The transaction was sent in a way that this server turns out not to know."""


class Write(NamedTuple):
    """Statements of one kind on one collection. With `or_else`, each must find its document."""

    kind: Literal["insert", "update", "delete"]
    collection: str
    items: Sequence[Mapping[str, Any]]
    or_else: Exception | None = None
    must_miss: bool = False
    lean: "Write | None" = None
    """A smaller write with the same effect, which lacks only what would save readers a round trip."""

    @classmethod
    def insert(cls, collection: str, documents: Sequence[Mapping[str, Any]]) -> "Write":
        return cls("insert", collection, documents)

    @classmethod
    def update(
        cls,
        collection: str,
        changes: Sequence[tuple[Mapping[str, Any], Mapping[str, Any]]],
        *,
        upsert: bool = False,
        or_else: Exception | None = None,
    ) -> "Write":
        return cls("update", collection, [{"q": q, "u": u, "upsert": upsert} for q, u in changes], or_else)

    @classmethod
    def delete(
        cls, collection: str, filters: Sequence[Mapping[str, Any]], *, or_else: Exception | None = None
    ) -> "Write":
        return cls("delete", collection, [{"q": q, "limit": 1} for q in filters], or_else)

    @classmethod
    def all_of(
        cls,
        collection: str,
        deletes: Sequence[Mapping[str, Any]],
        updates: Sequence[tuple[Mapping[str, Any], Mapping[str, Any]]],
        inserts: Sequence[Mapping[str, Any]],
        *,
        or_else: Exception,
    ) -> list["Write"]:
        """The writes that have any statement, in this order."""
        writes = [cls.delete(collection, deletes, or_else=or_else)] if deletes else []
        writes += [cls.update(collection, updates, or_else=or_else)] if updates else []
        return [*writes, cls.insert(collection, inserts)] if inserts else writes

    @classmethod
    def absent(cls, collection: str, filters: Sequence[Mapping[str, Any]], *, or_else: Exception) -> "Write":
        """Abort the transaction if a filter matches. It tests by deleting, which the abort undoes."""
        return cls("delete", collection, [{"q": q, "limit": 1} for q in filters], or_else, must_miss=True)


async def send(db: Database, session: Any, writes: Sequence[Write]) -> None:
    """Raises the first failure, after which the caller must abort the transaction."""
    has_bulk_write = _has_bulk_write(db.client)
    for are_small, neighbours in groupby(writes, lambda write: len(write.items) <= _AT_ONCE):
        if are_small and has_bulk_write:
            for some in constrained_batches(neighbours, _IN_A_COMMAND, get_len=lambda each: len(each.items)):
                await _send_at_once(db, session, some)
            continue
        for write in neighbours:
            command = {write.kind: write.collection, _ITEMS[write.kind]: write.items}
            reply = await resolved(db.command(command, session=session, codec_options=CODEC))
            for error in reply.get("writeErrors", ()):
                raise _error_in(error)
            _check(write, reply["n"])


def _has_bulk_write(client: Any) -> bool:
    servers = client.topology_description.known_servers
    oldest = min((server.max_wire_version for server in servers), default=0)
    return oldest >= _WIRE_VERSION_OF_8_0 and client.options not in _held_back


async def _send_at_once(db: Database, session: Any, writes: Sequence[Write]) -> None:
    places = {name: place for place, name in enumerate(dict.fromkeys(write.collection for write in writes))}
    command = {
        "bulkWrite": 1,
        "ops": [
            _operation(write.kind, places[write.collection], item) for write in writes for item in write.items
        ],
        "nsInfo": [{"ns": f"{db.name}.{name}"} for name in places],
        "cursor": {"batchSize": _IN_A_COMMAND + 1},
    }
    try:
        reply = await resolved(db.client.admin.command(command, session=session, codec_options=CODEC))
    except OperationFailure as error:
        if error.code not in _NOT_SUPPORTED:
            raise
        _held_back.add(db.client.options)
        raise SendAgain from None
    results = iter(reply["cursor"]["firstBatch"])
    for write in writes:
        found = 0
        for result in islice(results, len(write.items)):
            if not result["ok"]:
                raise _error_in(result)
            found += result.get("n", 0)
        _check(write, found)


def _operation(kind: str, place: int, item: Mapping[str, Any]) -> Document:
    if kind == "insert":
        return {kind: place, "document": item}
    if kind == "delete":
        return {kind: place, "filter": item["q"]}
    return {kind: place, "filter": item["q"], "updateMods": item["u"], "upsert": item["upsert"]}


def _error_in(result: Document) -> OperationFailure:
    kind = DuplicateKeyError if result["code"] == _DUPLICATE_KEY else OperationFailure
    return kind(result["errmsg"], result["code"], result)


def _check(write: Write, found: int) -> None:
    if write.or_else is not None and found != (0 if write.must_miss else len(write.items)):
        raise write.or_else
