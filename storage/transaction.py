"""A list of writes, made in one majority transaction or not at all."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import pymongo
from pymongo import ReadPreference
from pymongo.errors import DuplicateKeyError, OperationFailure, PyMongoError
from pymongo.read_concern import ReadConcern

from storage.driver import CODEC, MAJORITY, Database, Document, resolved

Backoff: TypeAlias = Callable[[int], Awaitable[None]]
"""Waits before the retry with the given number, from 1."""

WRITE_CONFLICT = 112
_DUPLICATE_KEY = 11000
_INTERRUPTED = 11601
_TOO_LARGE = (365, 388)
_CONFLICT_RETRIES = 2
_COMMIT_RETRIES = 3
_ABORT_TIMEOUT = 2.0
_ITEMS = {"insert": "documents", "update": "updates", "delete": "deletes"}


@dataclass(frozen=True)
class Write:
    """Statements of one kind on one collection. With `or_else`, each must find its document."""

    kind: Literal["insert", "update", "delete"]
    collection: str
    items: Sequence[Mapping[str, Any]]
    or_else: Exception | None = None
    must_miss: bool = False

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
    def absent(cls, collection: str, filters: Sequence[Mapping[str, Any]], *, or_else: Exception) -> "Write":
        """Abort if a filter matches a document. That undoes the delete, so this never writes."""
        return cls("delete", collection, [{"q": q, "limit": 1} for q in filters], or_else, must_miss=True)


async def transact(db: Database, session: Any, writes: Sequence[Write], backoff: Backoff) -> None:
    """Commit the writes. A write conflict is retried in place twice, and then raised."""
    writes = [write for write in writes if write.items]
    for retry in range(_CONFLICT_RETRIES + 1):
        if retry:
            await backoff(retry)
        try:
            return await _attempt(db, session, writes)
        except OperationFailure as error:
            if retry == _CONFLICT_RETRIES or not is_conflict(error):
                raise
    return None


def is_conflict(error: BaseException) -> bool:
    return isinstance(error, OperationFailure) and error.code == WRITE_CONFLICT and not is_too_large(error)


def is_too_large(error: BaseException) -> bool:
    if not isinstance(error, OperationFailure):
        return False
    return error.code in _TOO_LARGE or (error.code == WRITE_CONFLICT and "eviction" in str(error))


async def _attempt(db: Database, session: Any, writes: Sequence[Write]) -> None:
    await resolved(session.start_transaction(ReadConcern("local"), MAJORITY, ReadPreference.PRIMARY))
    try:
        for write in writes:
            command = {write.kind: write.collection, _ITEMS[write.kind]: write.items}
            _check(write, await resolved(db.command(command, session=session, codec_options=CODEC)))
    except BaseException:
        with suppress(PyMongoError), pymongo.timeout(_ABORT_TIMEOUT):
            await resolved(session.abort_transaction())
        raise
    await _commit(session)


async def _commit(session: Any) -> None:
    for retries_left in reversed(range(_COMMIT_RETRIES)):
        try:
            await resolved(session.commit_transaction())
        except PyMongoError as error:
            # Expiry interrupts a slow writer's session. Asking again tells whether the commit came first.
            interrupted = isinstance(error, OperationFailure) and error.code == _INTERRUPTED
            if not (
                retries_left and (interrupted or error.has_error_label("UnknownTransactionCommitResult"))
            ):
                raise
        else:
            return


def _check(write: Write, reply: Document) -> None:
    for error in reply.get("writeErrors", ()):
        kind = DuplicateKeyError if error["code"] == _DUPLICATE_KEY else OperationFailure
        raise kind(error["errmsg"], error["code"], error)
    if write.or_else is not None and reply["n"] != (0 if write.must_miss else len(write.items)):
        raise write.or_else
