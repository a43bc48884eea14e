"""A list of writes, made in one majority transaction or not at all."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import pymongo
from pymongo import ReadPreference
from pymongo.errors import OperationFailure, PyMongoError
from pymongo.read_concern import ReadConcern

from storage.driver import MAJORITY, Database, resolved
from storage.statements import SendAgain, Write, send

Backoff: TypeAlias = Callable[[int], Awaitable[None]]
"""Waits before the retry with the given number, from 1."""

WRITE_CONFLICT = 112
_INTERRUPTED = 11601
_TOO_LARGE = (365, 388)
_CONFLICT_RETRIES = 2
_COMMIT_RETRIES = 3
_ABORT_TIMEOUT = 2.0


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
        await send(db, session, writes)
    except BaseException as error:
        with suppress(PyMongoError), pymongo.timeout(_ABORT_TIMEOUT):
            await resolved(session.abort_transaction())
        if isinstance(error, SendAgain):
            return await _attempt(db, session, writes)
        raise
    return await _commit(session)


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
