"""What a view fails on, with the documents themselves."""

from collections.abc import Sequence

from materializer.catalog.collections import Catalog
from materializer.client.reports import Report
from materializer.databases import sibling
from materializer.views.definition import Definition
from materializer.views.failure import Failure
from storage.server.driver import Database, Document, aggregate, bookkeeping
from storage.values.raw import LENIENT

_AT_A_TIME = 20
_LARGEST_DOCUMENT = 100_000


async def with_documents(db: Database, report: Report, failures: Sequence[Failure], offset: int) -> Document:
    shown = failures[offset : offset + _AT_A_TIME]
    # A view with a source database still finds the rows of other views in the daemon's.
    is_of_two = shown and report.source_database is not None
    facts = await Catalog(db).facts_for(Definition.parse(report.definition)) if is_of_two else {}
    described = []
    for failure in shown:
        read = facts.get(failure.collection or "") if failure.kind != "into" else None
        holder = sibling(db, read.database if read else report.source_database)
        described.append({**failure.document(), **await _document_of(holder, failure)})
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
