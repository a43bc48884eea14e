"""Making a claimed view ready to run, and cleaning up after a removed one."""

from hashlib import blake2b
from typing import Any

import bson

from materializer.daemon.committer import conflict_backoff
from materializer.daemon.host import Host
from materializer.daemon.ranges import Pace
from materializer.daemon.registry import Spec
from materializer.daemon.runner import Runner
from materializer.errors import ViewError
from materializer.feed.causes import Cause
from materializer.planner import Plan, make_plan
from materializer.records import REQUESTS, STATUS, TARGETS
from materializer.records.leases import Lease
from materializer.records.progress import Progress
from materializer.strategies.state import GroupStore, discard_older
from materializer.targets.generations import GenerationsTarget
from materializer.targets.indexes import keep_indexes
from materializer.targets.ownership import acquire, give_up
from materializer.targets.placement import Placement
from materializer.targets.target import Target
from materializer.targets.versioned import VersionedTarget
from materializer.views.definition import Definition
from storage.driver import bookkeeping


async def open_view(
    host: Host, spec: Spec, lease: Lease, pace: Pace, *, by_content: bool
) -> tuple[Runner, Cause | None]:
    """The runner, and why the lease's progress cannot be carried on from, if it cannot."""
    view, plan, placement = spec.view, spec.plan, host.place(spec.view)
    old = lease.progress
    by_content = by_content or (old.by_content and old.fingerprint == _fingerprint(spec, placement, True))
    if by_content:
        plan = make_plan(
            view, spec.facts, view.partition_field or host.settings.partition_field, by_content=True
        )
    record = await acquire(host.db, view, placement)
    if record["form"] != view.form:
        await _change_form(host, _target(host, record["form"], view, plan, placement))
    target = _target(host, view.form, view, plan, placement)
    await target.open()
    if record.get("order", []) != target.order:
        await bookkeeping(host.db, TARGETS).update_one(
            {"_id": placement.id}, {"$set": {"order": target.order}}
        )
    blank = Progress(fingerprint=_fingerprint(spec, placement, by_content), by_content=by_content)
    runner = Runner(host, lease, target, pace, blank)
    try:
        await keep_indexes(target, record.get("indexes", []))
    except ViewError:  # the next run may remove the rows that are in the way; else it reports this
        runner.lacks_indexes = True
    return runner, await _discontinuity(host, old, blank, target)


async def clean_up(host: Host, lease: Lease) -> None:
    """The rows stay. The lease goes last, so that an interrupted clean-up is done again."""
    await lease.forget()
    await give_up(host.db, lease.view)
    if collection := lease.progress.state_collection:
        await discard_older(host.db, collection, lease.view, host.feed.cut)
    await bookkeeping(host.db, REQUESTS).delete_one({"_id": lease.view})
    await bookkeeping(host.db, STATUS).delete_many({"view": lease.view, "term": {"$lte": lease.term}})
    await lease.delete()


def _target(host: Host, form: str, view: Definition, plan: Plan, placement: Placement) -> Target:
    if form == "generations":
        return GenerationsTarget(host.db, view, plan, placement, host.generations)
    return VersionedTarget(host.db, view, plan, placement)


async def _change_form(host: Host, older: Target) -> None:
    view = older.view
    async with host.slots.take(slow=True) as session:
        await older.purge(session, conflict_backoff(host, view.name))
    mine = {"_id": older.placement.id, "owner": view.name}
    await bookkeeping(host.db, TARGETS).update_one(mine, {"$set": {"form": view.form}})


async def _discontinuity(host: Host, old: Progress, blank: Progress, target: Target) -> Cause | None:
    if old.fingerprint is None or old.time is None:
        return "first_build"
    if old.fingerprint != blank.fingerprint:
        return "source_replaced" if _lost_a_source(old.fingerprint, blank.fingerprint or "") else "redefined"
    if old.epoch != target.epoch or old.time > host.feed.cut:
        return "target_changed"
    if old.torn or not (target.finished or old.build):
        return "interrupted"
    if old.state and not await GroupStore(host.db, old.state_collection or "", old.state, None).exists():
        return "drift"
    return None


def _fingerprint(spec: Spec, placement: Placement, by_content: bool) -> str:
    """Of the plan too, so that a release that plans differently never builds on another's state."""
    plan = spec.plan
    decisive: list[Any] = [
        [spec.view.form, *placement.signature, by_content],
        [plan.strategy, plan.source, plan.pipeline, plan.identity.kind, plan.identity.fields, plan.collation],
        [plan.after, plan.tail, bool(plan.group and plan.group.additive)],
        sorted(spec.facts),
        [[facts.view_on, facts.pipeline] for _, facts in sorted(spec.facts.items())],
    ]
    uuids = [facts.uuid or "" for _, facts in sorted(spec.facts.items())]
    return "/".join([blake2b(bson.encode({"": decisive}), digest_size=16).hexdigest(), *uuids])


def _lost_a_source(old_fingerprint: str, new_fingerprint: str) -> bool:
    (old_plan, *old_uuids), (new_plan, *new_uuids) = old_fingerprint.split("/"), new_fingerprint.split("/")
    return old_plan == new_plan and any(old not in ("", *new_uuids) for old in old_uuids)
