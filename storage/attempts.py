"""What every write without an owner does: find the log writable, and start again when overtaken."""

import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from itertools import count
from typing import Any, TypeVar

from pymongo.errors import (
    ConnectionFailure,
    DuplicateKeyError,
    OperationFailure,
    PyMongoError,
    ServerSelectionTimeoutError,
    WriteConcernError,
)
from pymongo.read_concern import ReadConcern

from storage.driver import Document, bookkeeping, pause, resolved
from storage.errors import Overtaken, StorageError, WrongPartitioning
from storage.log import Log
from storage.numbers import expire, refuse_if_owned
from storage.stream import may_retry
from storage.transaction import Backoff, is_conflict, is_too_large

T = TypeVar("T")

PATIENCE = 15.0
"""Seconds of retrying beyond `write_lease`, for which a dead writer can hold a row."""

_FIRST_PAUSE, _LONGEST_PAUSE = 0.004, 0.5


async def persist(log: Log, attempt: Callable[[], Awaitable[T]]) -> T:
    """Call `attempt`, which reads and then commits, until it does not lose a race."""
    deadline = time.monotonic() + log.write_lease + PATIENCE
    retries = count(1)
    while True:
        try:
            return await attempt()
        except (Overtaken, PyMongoError) as error:
            if not _is_worth_retrying(error):
                raise
            if time.monotonic() > deadline:
                raise StorageError(
                    f"A write to {log.collection!r} was not made, after {next(retries)} tries. "
                    f"The last ended with: {error!s:.200} Try again, with fewer writers on the same keys."
                ) from error
        await backoff(log)(next(retries))


def backoff(log: Log) -> Backoff:
    async def wait(retry: int) -> None:
        await pause(log.db, random.uniform(0, min(_LONGEST_PAUSE, _FIRST_PAUSE * 2 ** min(retry, 10))))

    return wait


async def writable_head(log: Log) -> Document:
    """The head of the log, opened and cleared of dead writers. Raises `Forbidden` for a view's."""
    state = await log.state()
    refuse_if_owned(log, state.head)
    if state.head is None:
        await _refuse_if_partitioned_otherwise(log)
    with suppress(PyMongoError):  # they hold up readers, not this write
        await expire(log, [held for held in state.reservations if held["expired"]])
    head = await log.open(state.head)
    refuse_if_owned(log, head)
    return head


def committed(log: Log, collection: str) -> Any:
    """A write that changes nothing must not rest on one that may be rolled back."""
    return bookkeeping(log.db, collection).with_options(read_concern=ReadConcern("majority"))


@asynccontextmanager
async def new_session(log: Log) -> AsyncIterator[Any]:
    session = await resolved(log.db.client.start_session(causal_consistency=False))
    try:
        yield session
    finally:
        await resolved(session.end_session())


async def _refuse_if_partitioned_otherwise(log: Log) -> None:
    """Opening would partition an empty collection anew, which only dropping it should allow."""
    log.located = False
    try:
        await log.locate()
    except WrongPartitioning:
        owned = {"collection": log.collection, "owner": {"$ne": None}}
        if (await log.uuids())[0] is not None or await resolved(log.logs.find_one(owned)):
            raise


def _is_worth_retrying(error: Exception) -> bool:
    if not isinstance(error, PyMongoError):
        return True
    # After these the write may stand, and a second try would take it for another writer's.
    if error.has_error_label("UnknownTransactionCommitResult") or isinstance(error, WriteConcernError):
        return False
    if isinstance(error, ServerSelectionTimeoutError) or is_too_large(error):
        return False
    if isinstance(error, DuplicateKeyError):  # in an index of the user's, it is no race
        return not {"_id", "_key"}.isdisjoint((error.details or {}).get("keyPattern", ()))
    if isinstance(error, ConnectionFailure | OperationFailure) and may_retry(error):
        return True
    return is_conflict(error) or error.has_error_label("TransientTransactionError")
