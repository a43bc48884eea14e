"""Unsetting the fields that a removed view kept."""

from pymongo.errors import OperationFailure

from materializer.databases import sibling
from materializer.errors import ViewError
from materializer.into.matching import Matcher, among
from materializer.into.record import Record, delete_record, read_records
from materializer.into.writing import PERMIT_SECONDS
from materializer.pipeline.analysis.given import overlap
from materializer.plan.rivalry import shared_field
from materializer.records import VIEWS
from storage.server.driver import RAW, Database, bookkeeping, pause, resolved
from storage.server.faults import is_refusal, message_of
from storage.values import raw

_AT_ONCE = 1000


async def purge_fields(db: Database, record: Record) -> None:
    """Call it once no daemon keeps the view. The record goes last, so that it can be run again."""
    owned = record.owned
    taken_over = [
        path
        for other in await read_records(
            db, {"_id": {"$ne": record.view}, "owned.collection": owned.collection}
        )
        if shared_field(owned, other.owned) and await resolved(bookkeeping(db, VIEWS).find_one(other.view))
        for path in other.owned.fields
    ]
    if fields := [path for path in owned.fields if not any(overlap(path, each) for each in taken_over)]:
        await pause(db, PERMIT_SECONDS)
        try:
            await _unset(sibling(db, owned.database), Matcher(owned), fields)
        except OperationFailure as error:
            if not is_refusal(error):
                raise
            raise ViewError(
                f"The view has ended, but a document of {owned.collection!r} refuses to lose its fields: "
                f"{message_of(error)}.",
                "Change the collection's validator or unique index, and purge again.",
                code="pipeline_failed",
            ) from None
    await delete_record(db, record.view, up_to_term=record.term)


async def _unset(documents_db: Database, matcher: Matcher, fields: list[str]) -> None:
    collection = bookkeeping(documents_db, matcher.owned.collection).with_options(codec_options=RAW)
    with_a_field = {**matcher.scope, "$or": [{path: {"$exists": True}} for path in fields]}
    cursor = collection.find(with_a_field, matcher.projection["$project"], batch_size=_AT_ONCE)
    while batch := await resolved(cursor.to_list(_AT_ONCE)):
        found = filter(None, (matcher.document(raw.Encoded(bytes(each.raw))) for each in batch))
        ids = among([raw.unwrap(each.id) for each in found if any(each.values)])
        chosen = {**matcher.scope, "_id": raw.sendable(raw.inner(ids))}
        await resolved(collection.update_many(chosen, {"$unset": dict.fromkeys(fields, "")}))
