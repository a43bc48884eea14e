"""Whether a view may write to its target: it never takes over documents that are someone else's."""

import time

from bson import DatetimeMS, Timestamp
from pymongo.errors import OperationFailure

from materializer.catalog.collections import facts_of
from materializer.errors import ViewError
from materializer.feed.snapshots import Snapshot
from materializer.plan import Plan
from materializer.records import TARGETS
from materializer.targets.history.takeover import Takeover
from materializer.targets.lost_fields import lost_fields
from materializer.targets.placement import Placement
from materializer.views.definition import Definition, Freeze
from storage.log import LOGS, Log, list_indexes
from storage.server.driver import Database, Document, list_collections
from storage.server.faults import is_refusal, message_of
from storage.values.form import GENERATION, WRITTEN_AS_A_ROW

_FIELDS_NAMED = 10


async def refuse_unfit_target(
    db: Database,
    view: Definition,
    plan: Plan,
    placement: Placement,
    record: Document | None,
    reader: Database,
) -> None:
    """Raise unless the view can keep its rows in the target, whose partition has this `record`.

    `reader` is the database with the read preference for running the whole pipeline.
    """
    await _refuse_unsuitable(db, view)
    await refuse_expiry(db, view.target)
    if record is None or record["owner"] != view.name:
        await _refuse_occupied(db, view, plan, placement, record, reader)


async def refuse_strangers(db: Database, view: Definition, plan: Plan, placement: Placement) -> None:
    """Refuse to rebuild over documents that were inserted by someone else, and are not just stray rows."""
    others = {**placement.form.scope, "$nor": [WRITTEN_AS_A_ROW]}
    if await Snapshot(db, None).read(
        view.target, [{"$match": others}, {"$limit": 1}, {"$project": {"_id": 1}}]
    ):
        await _refuse_other_fields(db, view, plan, placement, others)


async def refuse_expiry(db: Database, target: str) -> None:
    """Refuse a TTL index, whose every pass would delete rows that a rebuild then has to bring back."""
    for index in await list_indexes(db, target):
        if "expireAfterSeconds" in index:
            raise ViewError(
                f"The target {target!r} has the TTL index {index['name']!r}, which deletes rows that the "
                "pipeline still gives.",
                "Choose another target or, if the collection is only for this view, drop that index. "
                "To let rows expire, compare their date with $$NOW in a $match.",
                code="target_unsuitable",
            )


async def _refuse_unsuitable(db: Database, view: Definition) -> None:
    facts = facts_of((await list_collections(db, [view.target])).get(view.target))
    if facts.kind not in ("missing", "collection") or facts.collation:
        kind = {"view": "a standard view", "capped": "capped", "timeseries": "a time series collection"}
        has_documents = facts.kind != "view" and await db[view.target].find_one({}, {"_id": 1}) is not None
        raise ViewError(
            f"The target {view.target!r} is {kind.get(facts.kind, 'a collection with a collation')}.",
            "Choose another target." if has_documents else "Drop it, or choose another target.",
            code="target_unsuitable",
        )


async def _refuse_occupied(
    db: Database,
    view: Definition,
    plan: Plan,
    placement: Placement,
    record: Document | None,
    reader: Database,
) -> None:
    form, others = placement.form, placement.form.scope
    if await _was_left_by_a_view(db, view, placement, record):
        others = {**others, "$nor": [WRITTEN_AS_A_ROW]}
    elif form.scope and not await db[TARGETS].find_one({"target": view.target}):
        others = {form.partition_field: {"$in": [form.partition, None]}}
    if await db[view.target].find_one(others, {"_id": 1}) is None:
        return
    replaced = {"$and": [others, _is_recent(view.freeze)]} if view.freeze else others
    await _refuse_other_fields(reader, view, plan, placement, replaced)
    if not view.overwrite_target:
        effect = (
            "freezes those that are old enough, and replaces the rest with"
            if view.freeze
            else "deletes those that are not in"
        )
        raise ViewError(
            f"The target {view.target!r} holds documents that no view wrote.",
            "Choose another target, and use `into` if they are an application's. If they are only the output "
            f"of a job that this view replaces, you can set overwrite_target, which {effect} the view's "
            "result.",
            code="target_occupied",
        )
    if view.freeze:
        await Takeover(db, view, plan, placement).survey(others, Timestamp(int(time.time()), 0))


async def _refuse_other_fields(
    db: Database, view: Definition, plan: Plan, placement: Placement, others: Document
) -> None:
    """Refuse documents that cannot be an earlier result of this pipeline."""
    added = {*placement.form.scope, *filter(None, [view.partition_by, view.stamp])}
    try:
        lost = await lost_fields(db, view.target, others, plan, added)
    except OperationFailure as error:
        if not is_refusal(error):
            raise
        raise ViewError(
            f"The target {view.target!r} holds documents that no view wrote, and they cannot be compared "
            f"with the rows, because the pipeline fails: {message_of(error)}.",
            "Choose another target, or correct the document or the pipeline.",
            code="target_occupied",
        ) from None
    if lost:
        named = ", ".join(f"{path!r:.80}" for path in lost[:_FIELDS_NAMED])
        more = f" and {len(lost) - _FIELDS_NAMED:,} more" if len(lost) > _FIELDS_NAMED else ""
        raise ViewError(
            f"The target {view.target!r} holds documents that no view wrote, with fields that no row has: "
            f"{named}{more}. A view replaces whole documents, so it would lose those fields.",
            "To keep the rows' fields on those documents, name the collection in `into` and not as the "
            'target, or give a final $merge whenNotMatched: "discard". Otherwise choose another target.',
            code="target_occupied",
        )


def _is_recent(rule: Freeze) -> Document:
    """The filter for the documents that a takeover would not keep whole, as frozen rows."""
    bound = DatetimeMS(int(1000 * (time.time() - rule.after)))
    top, dot, rest = rule.field.partition(".")
    # A copied row may have its own `_id` in `_kid`.
    value = {"$ifNull": [f"$_kid{dot}{rest}", f"${rule.field}"]} if top == "_id" else f"${rule.field}"
    date = {"$convert": {"input": value, "to": "date", "onError": None}}
    return {"$expr": {"$not": {"$and": [{"$gt": [date, None]}, {"$lt": [date, bound]}]}}}


async def _was_left_by_a_view(
    db: Database, view: Definition, placement: Placement, record: Document | None
) -> bool:
    if view.partition_by:
        heads = {"collection": view.target}
        return bool(await db[LOGS].find_one(heads)) and not await db[LOGS].find_one(
            {**heads, "derived": False}
        )
    if record is None and not await db[TARGETS].find_one(
        {"target": view.target, "partition_by": {"$ne": None}}
    ):
        return False
    if record and record["form"] == "generations":
        return not await db[placement.collection].find_one(
            {**placement.form.scope, GENERATION: {"$exists": False}}
        )
    head = await db[LOGS].find_one({"_id": Log(db, placement.collection, placement.form.partition).head_id})
    return bool(head and head["derived"])
