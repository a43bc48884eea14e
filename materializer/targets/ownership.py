"""Recording which view owns each partition of a target."""

from pymongo import IndexModel
from pymongo.errors import DuplicateKeyError

from materializer.errors import ViewError
from materializer.plan import Plan
from materializer.records import FORMAT, TARGETS, VIEWS
from materializer.records.format import readable
from materializer.targets.freeze_record import leave_freezing
from materializer.targets.occupancy import refuse_unfit_target
from materializer.targets.placement import Placement
from materializer.views.definition import Definition
from storage.errors import OwnershipLost
from storage.log import Log
from storage.server.driver import Database, Document, bookkeeping, find, resolved
from storage.server.indexes import build_indexes
from storage.writing.expiry import expire_all
from storage.writing.ownership import disown
from storage.writing.partition_logs import disown_all

TARGET_TAKEN = "target_taken"

_INDEXES = [IndexModel("owner"), IndexModel(["target", "partition_field"])]


async def acquire(
    db: Database, view: Definition, plan: Plan, placement: Placement, reader: Database
) -> Document:
    """Record the view as the owner, and give the record. Its `form` is still that of the stored rows."""
    records = bookkeeping(db, TARGETS)
    partition_field = placement.form.partition_field if placement.form.scope else view.partition_by
    rivals: Document = {
        "target": view.target,
        "$or": [{"_id": placement.id}, {"partition_field": {"$ne": partition_field}}],
    }
    rivals["$or"].append({} if view.partition_by else {"partition_by": {"$ne": None}})
    old = None
    for record in await find(records, rivals):
        if record["owner"] not in (None, view.name) and await _still_wants(db, record):
            raise _taken(view, record, same_partition=record["partition_field"] == partition_field)
        if record["owner"] not in (None, view.name):
            await leave_freezing(db, record["owner"])
        old = readable(record) if record["_id"] == placement.id else old
    await refuse_unfit_target(db, view, plan, placement, old, reader)
    if old is None:
        await build_indexes(db, TARGETS, _INDEXES)
    fields = {
        "format": FORMAT,
        "owner": view.name,
        "target": view.target,
        "partition": placement.form.partition,
        "partition_field": partition_field,
        "view_partition": view.partition,
        "partition_by": view.partition_by,
        "form": old["form"] if old else view.form,
    }
    if old is None or any(old.get(name) != value for name, value in fields.items()):
        try:
            unchanged = {"_id": placement.id, "owner": old["owner"] if old else {"$exists": False}}
            await records.update_one(unchanged, {"$set": fields}, upsert=True)
        except DuplicateKeyError:
            raise OwnershipLost(f"Another view took {view.target!r} at the same moment.") from None
        await give_up(db, view.name, keep=placement.id)
        await records.update_many({"owner": None, "left_by": view.name}, {"$set": {"left_by": None}})
        return {**await records.find_one({"_id": placement.id}), **fields}
    return old


async def give_up(db: Database, view: str, keep: str | None = None) -> None:
    """Leave the view's targets, and their rows, to applications and other views.

    The last target of a removed view is `left_by` it, so that its rows can still be purged by its name.
    """
    records = bookkeeping(db, TARGETS)
    await leave_freezing(db, view, keep)
    for record in await find(records, {"owner": view, "_id": {"$ne": keep}}):
        log = Log(db, record["target"], record["partition"], partition_field=record["partition_field"])
        if record["form"] == "generations":  # once its log has no owner, they would pass for an application's
            await expire_all(log)
        await disown(log, view)
        if record.get("partition_by"):
            await disown_all(db, record["target"], view)
        left = {"owner": None, "left_by": None if keep else view}
        await resolved(records.update_one({"_id": record["_id"], "owner": view}, {"$set": left}))


async def _still_wants(db: Database, record: Document) -> bool:
    """By the owner's document as it is now, valid or not: a typing error must not cost it its target."""
    document = await bookkeeping(db, VIEWS).find_one({"_id": record["owner"]})
    if document is None:
        return False
    try:
        owner = Definition.parse(document)
    except ViewError:
        return True
    return (owner.target, owner.partition) == (record["target"], record["view_partition"])


def _taken(view: Definition, record: Document, *, same_partition: bool) -> ViewError:
    how = "" if same_partition else ", which partitions it in another way"
    return ViewError(
        f"The target {view.target!r} belongs to the view {record['owner']!r}{how}.",
        "Choose another target or partition, or remove that view.",
        code=TARGET_TAKEN,
    )
