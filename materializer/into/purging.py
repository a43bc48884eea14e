"""Unsetting the fields that a removed view kept."""

from dataclasses import replace
from itertools import compress

from more_itertools import map_reduce
from pymongo.errors import OperationFailure

from materializer.databases import sibling
from materializer.errors import ViewError
from materializer.into.matching import Matcher, among
from materializer.into.record import Record, delete_record, read_record, read_records
from materializer.into.writing import PERMIT_SECONDS
from materializer.pipeline.analysis.given import fields_given, overlap
from materializer.plan.rivalry import shared_field
from materializer.records import INTO, VIEWS
from materializer.views.declared import Declared
from materializer.views.definition import Definition
from storage.server.driver import RAW, Database, Document, bookkeeping, pause, resolved
from storage.server.faults import is_refusal, message_of
from storage.values import raw

_AT_ONCE = 1000


def still_owned(record: Record, declared: Document, database: str) -> Record | None:
    """Give the record without the written fields that an edit gave up, or None if that leaves none.

    A record follows an edit only once a daemon has opened the view. `database` is the view's own.
    """
    view, owned = Declared.of(declared).definition, record.owned
    if not isinstance(view, Definition):
        return record if declared.get("into") else None
    if view.into is None:
        return None
    place = view.source_database or database, view.into.collection, view.partition
    if place != (owned.database or database, owned.collection, owned.partition):
        return None
    shared = record.written_among(view.into.fields or fields_given(view.pipeline) or owned.fields)
    matched_by = [*view.into.on, *filter(None, [view.partition_by])]
    fields = tuple(path for path in shared if not any(overlap(path, each) for each in matched_by))
    return replace(record, written=fields) if fields else None


async def forget_fields_given_up(db: Database, view: str) -> None:
    """Call it before a view is deleted, since a later purge has only the record to go by."""
    record = await read_record(db, view)
    if record is None or not (declared := await resolved(bookkeeping(db, VIEWS).find_one({"_id": view}))):
        return
    if (left := still_owned(record, declared, db.name)) is None:
        await delete_record(db, view, up_to_term=record.term)
    elif left.written != record.written:
        as_read, fields = {"_id": view, "term": record.term}, {"written": left.written}
        await resolved(bookkeeping(db, INTO).update_one(as_read, {"$set": fields}))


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
    if fields := [path for path in record.written if not any(overlap(path, each) for each in taken_over)]:
        await pause(db, PERMIT_SECONDS)
        try:
            await _unset(sibling(db, owned.database), Matcher(replace(owned, fields=tuple(fields))))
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


async def _unset(documents_db: Database, matcher: Matcher) -> None:
    fields = matcher.owned.fields
    collection = bookkeeping(documents_db, matcher.owned.collection).with_options(codec_options=RAW)
    with_a_field = {**matcher.scope, "$or": [{path: {"$exists": True}} for path in fields]}
    cursor = collection.find(with_a_field, matcher.projection["$project"], batch_size=_AT_ONCE)
    while batch := await resolved(cursor.to_list(_AT_ONCE)):
        found = filter(None, (matcher.document(raw.Encoded(bytes(each.raw))) for each in batch))
        # Only what a document has is unset, since a path with a number would also reach into an array.
        for paths, alike in map_reduce(found, lambda each: tuple(compress(fields, each.values))).items():
            if paths:
                ids = among([raw.unwrap(each.id) for each in alike])
                chosen = {**matcher.scope, "_id": raw.sendable(raw.inner(ids))}
                await resolved(collection.update_many(chosen, {"$unset": dict.fromkeys(paths, "")}))
