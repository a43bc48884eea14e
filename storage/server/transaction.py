"""A list of writes, made in one majority transaction or not at all."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any, TypeAlias

import pymongo
from pymongo import ReadPreference
from pymongo.errors import OperationFailure, PyMongoError
from pymongo.read_concern import ReadConcern
from tenacity import stop_after_attempt, wait_random_exponential

from storage.server.driver import MAJORITY, Database, pause, resolved
from storage.server.faults import Fault, fault_of
from storage.server.logger import logging_failure
from storage.server.retries import error_of, retried
from storage.server.statements import SendAgain, Write, send

Backoff: TypeAlias = Callable[[int], Awaitable[None]]
"""Waits before the retry with the given number, from 1."""

Transact: TypeAlias = Callable[[Sequence[Write]], Awaitable[object]]
"""Commits writes in one transaction, which may have the writes of others too."""

_IN_DOUBT = "UnknownTransactionCommitResult"
_RETRIES = 2
_COMMIT_TRIES = 3
_ABORT_TIMEOUT = 2.0


async def transact(db: Database, session: Any, writes: Sequence[Write], backoff: Backoff) -> None:
    """Commit the writes. A write conflict or an overload is retried in place twice, and then raised."""
    retries = count(1)
    await retried(
        partial(_attempt, db, session, [write for write in writes if write.items]),
        _was_turned_away,
        stop=stop_after_attempt(1 + _RETRIES),
        sleep=lambda _: backoff(next(retries)),
    )


async def try_out(db: Database, session: Any, writes: Sequence[Write]) -> None:
    """Raise what the writes would raise, and leave no trace of them."""
    await resolved(session.start_transaction(ReadConcern("local"), MAJORITY, ReadPreference.PRIMARY))
    try:
        with suppress(SendAgain):
            return await send(db, session, writes)
    finally:
        await _abort(session)
    return await try_out(db, session, writes)


async def _abort(session: Any) -> None:
    with logging_failure("Aborting a transaction"), pymongo.timeout(_ABORT_TIMEOUT):
        await resolved(session.abort_transaction())


def _was_turned_away(error: BaseException) -> bool:
    return (
        isinstance(error, OperationFailure)
        and fault_of(error) in (Fault.CONFLICT, Fault.OVERLOADED)
        and not error.has_error_label(_IN_DOUBT)
    )


async def _attempt(db: Database, session: Any, writes: Sequence[Write]) -> None:
    await resolved(session.start_transaction(ReadConcern("local"), MAJORITY, ReadPreference.PRIMARY))
    try:
        await send(db, session, writes)
    except BaseException as error:
        await _abort(session)
        if isinstance(error, SendAgain):
            return await _attempt(db, session, writes)
        raise
    return await _commit(db, session)


async def _commit(db: Database, session: Any) -> None:
    errors: list[BaseException] = []
    try:
        await retried(
            lambda: resolved(session.commit_transaction()),
            _leaves_doubt,
            stop=stop_after_attempt(_COMMIT_TRIES),
            wait=wait_random_exponential(multiplier=0.02),
            sleep=partial(pause, db),
            before_sleep=lambda state: errors.append(error_of(state)),
        )
    except PyMongoError as last:
        # Being turned away the second time does not tell what became of the first.
        for error in errors if _leaves_doubt(last) else ():
            if isinstance(error, PyMongoError) and error.has_error_label(_IN_DOUBT):
                raise error from last
        raise


def _leaves_doubt(error: BaseException) -> bool:
    """Whether to send the commit again after this error.

    That shows whether the commit succeeded before, say, expiry interrupted a slow writer's session. It also
    ends a transaction that a refused commit has left open, still holding its documents.
    """
    if not isinstance(error, PyMongoError) or error.has_error_label("TransientTransactionError"):
        return False
    return error.has_error_label(_IN_DOUBT) or fault_of(error) in (
        Fault.TRANSIENT,
        Fault.OVERLOADED,
        Fault.UNKNOWN,
    )
