"""Finding out whether the member that `build_read_preference` names can do its work."""

import pymongo
from bson import Timestamp
from pymongo.errors import PyMongoError, ServerSelectionTimeoutError

from materializer.errors import ViewError
from materializer.records import VIEWS
from storage.server.driver import Database, aggregate
from storage.server.faults import code_of, is_transient

WAITING_FOR_MEMBER = "waiting_for_member"

_PATIENCE = 2.0
_NO_SUCH_MEMBER = 133
"""What mongos answers, where a driver of a replica set would time out."""


async def member_fault(db: Database, time: Timestamp) -> ViewError | None:
    """None if a member that fits the read preference of `db` has all writes up to the time."""
    try:
        with pymongo.timeout(_PATIENCE):
            concern = {"level": "majority", "afterClusterTime": time}
            await aggregate(db[VIEWS], [{"$match": {"_id": None}}], readConcern=concern)
    except PyMongoError as error:
        is_lost = isinstance(error, ServerSelectionTimeoutError) or code_of(error) == _NO_SUCH_MEMBER
        if not (is_lost or error.timeout or is_transient(error)):
            raise
        which = "no member that fits answers" if is_lost else "the member that fits lags or does not answer"
        return ViewError(
            f"The work waits for `build_read_preference`, as {which}.",
            "Check that member: rs.status() and rs.conf() show the members and their tags. Once it is up "
            "to date, a daemon goes on by itself, and a command can be run again.",
            code=WAITING_FOR_MEMBER,
        )
    return None
