"""Telling the server's errors apart."""

from typing import Any

from pymongo.errors import ConfigurationError, ConnectionFailure, OperationFailure, PyMongoError

UNAUTHORIZED = 13
SNAPSHOT_UNAVAILABLE = 246

# Elections, shutdowns, lost connections, killed sessions and cursors, lock waits, stale routing.
_PASSING = frozenset(
    {6, 7, 24, 43, 63, 89, 91, 112, 133, 134, 150, 175, 189, 225, 237, 246, 251, 262, 267, 272}
    | {9001, 10107, 11600, 11601, 11602, 13388, 13435, 13436}
)
_SNAPSHOT_GONE = frozenset({239, 250})


def is_passing(error: BaseException) -> bool:
    """Whether the same request may well succeed in a moment."""
    if not isinstance(error, PyMongoError):
        return False
    labelled = any(
        map(error.has_error_label, ("TransientTransactionError", "UnknownTransactionCommitResult"))
    )
    lost = isinstance(error, ConnectionFailure) or _is_sessionless(error)
    return labelled or lost or code_of(error) in _PASSING


async def renew_connections(client: Any, after: BaseException) -> None:
    """A connection that was made while its node was starting never supports sessions.

    The driver keeps it in the pool all the same, and has no public way to drop it.
    """
    if _is_sessionless(after):
        for server in list(client._topology._servers.values()):
            await server.pool.reset_without_pause()


def is_snapshot_gone(error: BaseException) -> bool:
    return code_of(error) in _SNAPSHOT_GONE


def code_of(error: BaseException) -> int | None:
    return error.code if isinstance(error, OperationFailure) else None


def message_of(error: BaseException) -> str:
    """The server's own words, without the dump of its whole reply or of a refused command."""
    details = error.details if isinstance(error, OperationFailure) else None
    text = str((details or {}).get("errmsg") or error)
    cause = text.rpartition(":: caused by :: ")[2]
    return cause.partition(" to execute command")[0][:1000].rstrip(".")


def _is_sessionless(error: BaseException) -> bool:
    return isinstance(error, ConfigurationError) and "Sessions are not supported" in str(error)
