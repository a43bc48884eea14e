"""Foreseeing what a new or edited view would do to the documents that its target has."""

from dataclasses import replace

from materializer.catalog.collections import Catalog
from materializer.client.missing import emptied_rows
from materializer.client.present import present
from materializer.client.reports import read_report
from materializer.client.view_storage import form_of
from materializer.deploy.changes import Change
from materializer.deploy.declared import valid_views
from materializer.errors import ViewError
from materializer.plan import Plan, Setting, make_plan
from materializer.records import LEASES, TARGETS
from materializer.records.migrations import current_lease
from materializer.settings import Settings
from materializer.targets.history.edits import Edit, Standing
from materializer.targets.history.record import shape_of
from materializer.targets.occupancy import refuse_unfit_target
from materializer.targets.placement import Placement, place
from materializer.views.definition import Definition
from storage.server.driver import Database, Document, bookkeeping


async def target_refusal(db: Database, change: Change, partition_field: str, reader: Database) -> str | None:
    """Give the reason for which a daemon would refuse the view's target, or note what becomes of it."""
    assert change.file is not None
    view, records = Definition.parse(change.file.definition), bookkeeping(db, TARGETS)
    placement = place(view, Settings.model_construct(partition_field=partition_field))
    plan = make_plan(view, await Catalog(db).facts_for(view), Setting(partition_field))
    # A daemon's `storage_targets` may store the view's rows in another partition than its own.
    own = {"owner": view.name, "target": view.target, "view_partition": view.partition}
    record = await records.find_one(own) or await records.find_one({"_id": placement.id})
    if record is not None and record["_id"] != placement.id:
        placement = replace(placement, form=form_of(record))
    now, _ = await present(db)
    try:
        await refuse_unfit_target(db, view, plan, placement, record, reader)
        edit = Edit(db, view, plan, placement, record or {}, await _standing(db, change, placement), now)
        verdict = await edit.judge(_declared_shape(change, view, plan) if record else None)
    except ViewError as error:
        return f"{change.file.where}: {error}"
    change.taken_over, change.migrates = verdict.taken_over, verdict.history.migration is not None
    return None


async def _standing(db: Database, change: Change, placement: Placement) -> Standing:
    lease = await bookkeeping(db, LEASES).find_one({"_id": change.name})
    if lease is None or change.old is None:
        return Standing()
    standing = Standing.of(current_lease(lease)["checkpoint"], placement)
    # An idle view writes nothing to its lease, and its daemon's heartbeat tells how current it is.
    if standing.right_at and (time := (await read_report(db, change.name)).time):
        return standing._replace(right_at=max(standing.right_at, time))
    return standing


def _declared_shape(change: Change, view: Definition, plan: Plan) -> Document | None:
    """The shape of the rows by the definition that the edit replaces, if that has the same target."""
    for old in valid_views([change.old] if change.old else []):
        if (old.target, old.partition) == (view.target, view.partition):
            is_alike = old.collation == view.collation
            return shape_of(old, plan if is_alike else replace(plan, collation=old.collation))
    return None


async def emptying(db: Database, change: Change) -> str | None:
    """Say so if a view that has rows is to read a missing collection that it did not read before."""
    assert change.file is not None
    cause = await emptied_rows(db, Definition.parse(change.file.definition), change.missing)
    advice = "Nothing was written. Correct the name, or pass --force if you mean it."
    return cause and f"{change.file.where}: {cause} {advice}"
