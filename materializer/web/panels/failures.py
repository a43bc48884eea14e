"""What a view fails on, with the documents themselves."""

from collections.abc import Sequence

from materializer.views.failure import Failure
from storage.server.driver import Database, Document, aggregate, bookkeeping
from storage.values.raw import LENIENT

_AT_A_TIME = 20
_LARGEST_DOCUMENT = 100_000


async def with_documents(db: Database, failures: Sequence[Failure], offset: int) -> Document:
    shown = failures[offset : offset + _AT_A_TIME]
    described = [{**failure.document(), **await _document_of(db, failure)} for failure in shown]
    return {"failures": described, "total": len(failures)}


async def _document_of(db: Database, failure: Failure) -> Document:
    """Read the failing document as it is now, or only its size if it is too large to show."""
    if failure.kind not in ("document", "late", "into") or failure.collection is None:
        return {"bytes": None, "document": None}
    size = {"$bsonSize": "$$ROOT"}
    if_small = {"$cond": [{"$lte": [size, _LARGEST_DOCUMENT]}, "$$ROOT", None]}
    pipeline: list[Document] = [
        {"$match": {"_id": {"$eq": failure.key}}},
        {"$limit": 1},
        {"$replaceWith": {"bytes": size, "document": if_small}},
    ]
    found = await aggregate(bookkeeping(db, failure.collection).with_options(codec_options=LENIENT), pipeline)
    return found[0] if found else {"bytes": None, "document": None}
