"""What every write without an owner does: find the log writable, and start again when overtaken."""

import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar

from pymongo.errors import (
    DuplicateKeyError,
    PyMongoError,
    ServerSelectionTimeoutError,
    WriteConcernError,
)
from pymongo.read_concern import ReadConcern
from tenacity import RetryCallState, stop_after_delay, wait_random_exponential

from storage.errors import Overtaken, StorageError, WrongPartitioning
from storage.log import Log
from storage.server.driver import Document, bookkeeping, pause, resolved
from storage.server.logger import logging_failure
from storage.server.retries import error_of, may_retry, retried
from storage.server.transaction import Backoff
from storage.writing.numbers import expire, refuse_if_owned

T = TypeVar("T")

PATIENCE = 15.0
"""Seconds of retrying beyond `write_lease`, for which a dead writer can hold a row."""

_FIRST_PAUSE, _LONGEST_PAUSE = 0.004, 0.5
_REFUSALS = 3
_INDEXES_TRUSTED = 60.0
"""Seconds. Tools such as Mongoose drop every index that they do not know."""


async def persist(
    log: Log,
    attempt: Callable[[], Awaitable[T]],
    *,
    unless: Callable[[BaseException], bool] = lambda _: False,
) -> T:
    """Call `attempt`, which reads and then commits, until it does not lose a race.

    An error that `unless` picks out is raised once it has come a few times.
    """
    refusals = 0

    def is_retried(error: BaseException) -> bool:
        nonlocal refusals
        refusals += unless(error)
        return refusals < _REFUSALS and _is_worth_retrying(error)

    def give_up(state: RetryCallState) -> None:
        error = error_of(state)
        raise StorageError(
            f"A write to {log.collection!r} was not made, after {state.attempt_number} tries. "
            f"The last ended with: {error!s:.200} Try again, with fewer writers on the same keys."
        ) from error

    return await retried(
        attempt,
        is_retried,
        wait=wait_random_exponential(multiplier=2 * _FIRST_PAUSE, max=_LONGEST_PAUSE),
        sleep=partial(pause, log.db),
        stop=stop_after_delay(log.write_lease + PATIENCE),
        retry_error_callback=give_up,
    )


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
    if log.form.partition is not None and not (state.head and state.head["derived"] is False):
        of_all = await resolved(log.logs.find_one({"_id": Log(log.db, log.collection).head_id}))
        refuse_if_owned(log, of_all)
    with logging_failure(
        f"Clearing the dead writers of {log.collection!r}"
    ):  # they hold up readers, not this write
        await expire(log, [held for held in state.reservations if held["expired"]])
    head = await log.open(state.head)
    refuse_if_owned(log, head)
    if time.monotonic() - log.indexes_checked > _INDEXES_TRUSTED:
        log.indexes_checked = time.monotonic()
        with logging_failure(f"Restoring the indexes of {log.collection!r}"):  # without them, writes scan
            await log.restore_indexes()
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
    try:
        await log.locate_again()
    except WrongPartitioning:
        owned = {"collection": log.collection, "owner": {"$ne": None}}
        if (await log.uuids())[0] is not None or await resolved(log.logs.find_one(owned)):
            raise


def _is_worth_retrying(error: BaseException) -> bool:
    if not isinstance(error, PyMongoError):
        return isinstance(error, Overtaken)
    # After these the write may stand, and a second try would take it for another writer's.
    if error.has_error_label("UnknownTransactionCommitResult") or isinstance(error, WriteConcernError):
        return False
    if isinstance(error, DuplicateKeyError):  # in an index of the user's, it is no race
        return not {"_id", "_key"}.isdisjoint((error.details or {}).get("keyPattern", ()))
    return may_retry(error) and not isinstance(error, ServerSelectionTimeoutError)
