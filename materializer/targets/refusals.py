"""Finding the rows that a target will not store, by trying halves in transactions that never commit."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from pymongo.errors import DocumentTooLarge, DuplicateKeyError, OperationFailure

from materializer.targets.target import Target
from storage.server.faults import is_refusal
from storage.server.statements import Write
from storage.server.transaction import Transact
from storage.values import raw
from storage.writing.change import Change

_LARGEST_ROW = 16 * 2**20 - 64
"""Leaves room for the numbers of the change log."""


def is_too_large(change: Change) -> bool:
    return len(change.body or b"") > _LARGEST_ROW


async def refused_rows(
    target: Target, try_out: Transact, changes: Sequence[Change]
) -> AsyncGenerator[tuple[Change, Exception], None]:
    """Not those that clash under a unique index, since either of two rows could be to blame."""
    for change in filter(is_too_large, changes):
        yield change, DocumentTooLarge(f"it has {len(change.body or b''):,} bytes as it is stored")
    written = [change for change in changes if change.body and not is_too_large(change)]
    async with aclosing(_among(target, try_out, written)) as found:
        async for refusal in found:
            yield refusal


async def _among(
    target: Target, try_out: Transact, changes: Sequence[Change]
) -> AsyncGenerator[tuple[Change, Exception], None]:
    waiting, name = [changes] if changes else [], target.placement.collection
    while waiting:
        some = waiting.pop()
        bodies = [change.body or b"" for change in some]
        ids = [raw.sendable(raw.document({b"_id": raw.stored_id(body)})) for body in bodies]
        writes = [Write.delete(name, ids), Write.insert(name, list(map(raw.sendable, bodies)))]
        try:
            await try_out(writes)
        except OperationFailure as error:
            if not is_refusal(error):
                raise
            if middle := len(some) // 2:
                waiting += [some[middle:], some[:middle]]
            elif not isinstance(error, DuplicateKeyError):
                yield some[0], error
