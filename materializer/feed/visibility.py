"""Asking the server whether an insert is visible at the time of its own event."""

from collections import defaultdict
from collections.abc import Sequence

import structlog
from pymongo.errors import DocumentTooLarge, OperationFailure

from materializer.logs import told
from storage.server.driver import Database, Document, aggregate, bookkeeping
from storage.values import raw
from storage.values.raw import Tagged

log = structlog.get_logger()


async def are_visible(db: Database, inserts: Sequence[Document]) -> bool:
    """The events share one time. False if the server cannot tell, which only costs the wait for a tick."""
    concern = {"level": "snapshot", "atClusterTime": inserts[0]["time"]}
    by_collection: defaultdict[str, list[Tagged]] = defaultdict(list)
    for event in inserts:
        by_collection[event["in"]].append(raw.unwrap(event["id"]))
    for collection, ids in by_collection.items():
        among = raw.sendable(raw.document({b"$in": raw.array(ids)}))
        pipeline: list[Document] = [{"$match": {"_id": among}}, {"$count": "found"}]
        try:
            counted = await aggregate(bookkeeping(db, collection), pipeline, readConcern=concern)
        except (OperationFailure, DocumentTooLarge) as error:
            log.debug("visibility_unknown", collection=collection, error=told(error))
            return False
        if counted != [{"found": len(ids)}]:
            return False
    return True
