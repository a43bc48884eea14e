"""Making a claimed view ready for its steps, and cleaning up after a removed one."""

import asyncio
from dataclasses import replace
from functools import partial

from materializer.causes import Cause
from materializer.daemon.host import Host
from materializer.daemon.registry import Spec
from materializer.daemon.rounds.seat import Seat
from materializer.daemon.worker.fingerprint import Fingerprint, of_definition
from materializer.daemon.worker.recovery import Recovery
from materializer.engine import Engine, Freezer
from materializer.engine.build import take_partials
from materializer.engine.cleanup import drop_partials, drop_tables
from materializer.engine.lookback import LookbackGuard
from materializer.errors import ViewError
from materializer.into.record import delete_record
from materializer.plan import Plan, PlanFallbacks, make_plan
from materializer.records import ERASURES, REQUESTS, STATUS, TARGETS
from materializer.records.leases import Lease
from materializer.targets.freeze_record import keep_rule, leave_freezing
from materializer.targets.generations import GenerationsTarget
from materializer.targets.history.edits import Edit, Standing
from materializer.targets.history.erased import Erased
from materializer.targets.history.keeper import HistoryKeeper
from materializer.targets.indexes import create_indexes, keep_indexes
from materializer.targets.occupancy import refuse_expiry
from materializer.targets.ownership import acquire, give_up
from materializer.targets.partitioned import PartitionedTarget
from materializer.targets.placement import Placement
from materializer.targets.target import Target
from materializer.targets.versioned import VersionedTarget
from materializer.views.definition import Definition
from storage.log import collection_uuid
from storage.server.driver import Document, bookkeeping, list_collections


async def open_view(
    host: Host, spec: Spec, lease: Lease, recovery: Recovery, seat: Seat, *, is_asked: bool
) -> tuple[Engine, Cause | None]:
    """Give the view's engine, and the reason if it must rebuild rather than resume from the checkpoint."""
    view, plan, placement = spec.view, spec.plan, host.place(spec.view)
    _refuse_without_snapshots(host, spec)
    fallbacks = await _fallbacks(host, spec, lease, placement)
    fallbacks = replace(
        PlanFallbacks(fallbacks.by_content, fallbacks.by_row_key) if is_asked else fallbacks,
        **recovery.learnt,
    )
    if (setting := placement.setting(plan.setting)) != plan.setting or fallbacks != plan.fallbacks:
        plan = await asyncio.to_thread(make_plan, view, spec.facts, setting, fallbacks)
    await take_partials(lease)
    if view.into is None:  # fields that it once kept are the application's again, and no purge may unset them
        await delete_record(host.db, view.name, up_to_term=lease.term)
    record = await acquire(
        host.db, view, plan, placement, host.db.with_options(read_preference=host.settings.build_reads)
    )
    standing = Standing.of(lease.checkpoint, placement)
    keeper = await HistoryKeeper.admit(Edit(host.db, view, plan, placement, record, standing, host.feed.cut))
    heritage = await keep_rule(host.db, record, view, plan, lease.checkpoint, host.feed.cut)
    if record["form"] != view.form:
        older = _target(host, record["form"], view, plan, placement)
        await LookbackGuard(older, lease).before_new_form(record, host.feed.cut)
        await _change_form(host, older)
    target = _target(host, view.form, view, plan, placement)
    await _open(target, record)
    await _keep_history(host, keeper, target, lease, seat)
    if (view.freeze or heritage.floors) and (erased := await Erased.read(host.db, view, placement.id)):
        target.is_erased = erased.has
    await target.look_for_clashes()
    collation = plan.collation if target.order else None
    told = {"order": target.order, "collation": collation, "tombstone_ttl": view.tombstone_ttl}
    if {name: record.get(name, [] if name == "order" else None) for name in told} != told:
        await bookkeeping(host.db, TARGETS).update_one({"_id": placement.id}, {"$set": told})
    fingerprint = Fingerprint.of(spec, plan, placement)
    engine = Engine(
        lease,
        target,
        recovery.limits,
        recovery.diagnosis,
        Freezer(target, heritage),
        str(fingerprint),
    )
    try:
        await keep_indexes(target, record.get("indexes", []))
    except ViewError:  # the next step may remove the rows that are in the way; else it reports this
        engine.lacks_indexes = True
    await drop_tables(host.db, view.name, lease.term, lease.tables)
    if lease.time is None or not lease.checkpoint.get("fingerprint"):
        return engine, "first_build"
    if cause := fingerprint.difference(lease.checkpoint["fingerprint"]):
        return engine, cause
    if lease.time > host.feed.cut:
        return engine, "target_changed"
    return engine, await engine.resume()


async def _keep_history(host: Host, keeper: HistoryKeeper, target: Target, lease: Lease, seat: Seat) -> None:
    transact, page_rows = host.transactions([lease.view]).commit, host.settings.max_transaction_rows
    if await keeper.work(target, lease, transact, partial(seat.withhold, transact), page_rows):
        await host.feed.fresh_cut()  # at an earlier cut, views that follow this one would read half of that


async def _open(target: Target, record: Document) -> None:
    """Open a target, and note in its record if that has made the collection."""

    async def uuid() -> str | None:
        name = target.view.target
        return collection_uuid((await list_collections(target.db, [name])).get(name))

    existed, target.own_uuid = await uuid(), record.get("own_uuid")
    await target.open()
    if not existed:
        target.own_uuid = await uuid()
        change = {"$set": {"own_uuid": target.own_uuid}}
        await bookkeeping(target.db, TARGETS).update_one({"_id": target.placement.id}, change)


async def check_indexes(engine: Engine) -> None:
    """Answer a change to the target's indexes: refuse a TTL index, and build again what was dropped."""
    await refuse_expiry(engine.target.db, engine.target.view.target)
    if not engine.lacks_indexes:  # else they are built when a step leaves a whole result
        try:
            await create_indexes(engine.target)
        except ViewError:  # as on opening
            engine.lacks_indexes = True


async def clean_up(host: Host, lease: Lease) -> None:
    """The rows stay. The lease goes last, so that an interrupted clean-up is done again."""
    # Once the checkpoint is gone, nothing tells that an old request for a thaw was answered.
    await lease.confirm()
    await drop_partials(host.db, lease.view, lease.term)
    await bookkeeping(host.db, REQUESTS).delete_one({"_id": lease.view})
    await leave_freezing(host.db, lease.view)
    await bookkeeping(host.db, ERASURES).delete_many({"view": lease.view})
    await lease.forget()
    await give_up(host.db, lease.view)
    await drop_tables(host.db, lease.view, lease.term, None)
    await bookkeeping(host.db, STATUS).delete_many({"view": lease.view, "term": {"$lte": lease.term}})
    await lease.delete()


def _refuse_without_snapshots(host: Host, spec: Spec) -> None:
    capped = sorted(name for name, facts in spec.facts.items() if facts.kind == "capped")
    if capped and not host.server.keeps_past_of_capped:
        raise ViewError(
            f"MongoDB 7.0 cannot read the capped collection {capped[0]!r} as it was at a given time.",
            "Use an ordinary collection with a TTL index, or upgrade to MongoDB 8.0.",
            code="refused",
        )


async def _fallbacks(host: Host, spec: Spec, lease: Lease, placement: Placement) -> PlanFallbacks:
    """What earlier steps have found out about this definition."""
    assert spec.declared is not None
    fallbacks = PlanFallbacks(**lease.checkpoint.get("fallbacks", {}))
    if (lease.checkpoint.get("fingerprint") or "").startswith(of_definition(spec, placement)):
        return fallbacks
    # A migrated fingerprint does not tell its definition, and the keys of an unchanged one must stay.
    same = {"view": lease.view, "definition": spec.declared.digest}
    return PlanFallbacks(
        by_content=fallbacks.by_content and bool(await bookkeeping(host.db, STATUS).find_one(same))
    )


def _target(host: Host, form: str, view: Definition, plan: Plan, placement: Placement) -> Target:
    if form == "generations":
        return GenerationsTarget(host.db, view, plan, placement, host.generations)
    kind = PartitionedTarget if view.partition_by and form == view.form else VersionedTarget
    return kind(host.db, view, plan, placement)


async def _change_form(host: Host, older: Target) -> None:
    view = older.view
    async with host.slots.take(slow=True):
        await older.purge(host.transactions([view.name]).commit)
    mine = {"_id": older.placement.id, "owner": view.name}
    await bookkeeping(host.db, TARGETS).update_one(mine, {"$set": {"form": view.form}})
