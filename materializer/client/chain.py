"""Verifying a view over other views, against what their pipelines give at the view's time.

For each input that the view follows, it finds the snapshot at which the input's rows were stored for that
time, and verifies them there, with the input's own inputs treated in the same way. The view's pipeline then
runs with those rows laid over the input's collection. Rows that turn out wrong are replaced by those that the
input's pipeline gives.
"""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from bson import Timestamp

from materializer.client.compared_rows import Partitions
from materializer.client.failures import skipped_at
from materializer.client.overlay import InputUnsettled, Overlay, Patch
from materializer.client.patches import can_stand_in, corrected, patch_between, under_collation
from materializer.client.reports import Report, read_reports
from materializer.client.snapshots import documents_at
from materializer.client.verify import Comparison, Verification, compare, refuse_if_random
from materializer.client.view_storage import rows_filter
from materializer.pipeline.analysis.identity import NoIdentity
from materializer.pipeline.stages import collections_in
from materializer.plan import Facts, Plan
from materializer.plan.written import under_standard_views, written
from materializer.records import LEASES, TARGETS, VIEWS
from materializer.records.migrations import current_lease
from materializer.views.declared import digest_of
from materializer.views.definition import Definition
from storage.server.driver import Database, Document

Planner: TypeAlias = Callable[
    [Document, Mapping[str, Any]], Awaitable[tuple[Definition, Plan, dict[str, Facts]]]
]
"""Plans a definition as the daemon did that wrote the given status."""


@dataclass(frozen=True)
class _Link:
    """One view of the chain, and the partition of it that matters, or None for all."""

    report: Report
    view: Definition
    plan: Plan
    facts: Mapping[str, Facts]
    partition: Any

    def partition_of(self, above: Definition) -> Any:
        """The only partition that this view reads of an input with `partition_by`, or None for all."""
        view = self.view
        field = view.partition_by or view.partition_field or self.plan.setting.partition_field
        if above.partition_by != field or above.target in written(view, self.facts, {}).unconfined:
            return None
        return self.partition if view.partition_by else view.partition


class Chain:
    """A view and all that it follows, for the time `as_of`. The view's own rows are those at `stored_at`."""

    def __init__(self, db: Database, planner: Planner, as_of: Timestamp, stored_at: Timestamp) -> None:
        self._db, self._planner, self._as_of, self._stored_at = db, planner, as_of, stored_at
        self._patches: dict[tuple[str, str], Patch] = {}
        """By input and partition, so that the top of a diamond is verified once."""
        self._begun: set[tuple[str, str]] = set()

    async def verify(self, report: Report, partition: Any) -> Verification:
        link = _Link(report, *await self._planner(report.definition, report.stored), partition)
        comparison, _ = await self._compare(link, self._stored_at)
        return comparison.verification

    async def _compare(self, link: _Link, stored_at: Timestamp) -> tuple[Comparison, Document | None]:
        """Compare a view's rows at a snapshot. Also gives the record of its target."""
        db, name = self._db, link.view.name
        refuse_if_random(link.view, link.plan)
        lease = await self._lease(name, stored_at)
        record = next(iter(await documents_at(db, TARGETS, {"owner": name}, stored_at)), None)
        skipped = await skipped_at(db, lease, stored_at)
        stopped = lease["checkpoint"].get("stopped", ())
        chosen, overlay = Partitions(link.partition, stopped), await self._overlay(link)
        found = await compare(
            db, link.view, link.plan, record, self._as_of, stored_at, skipped, chosen, overlay
        )
        return found, record

    async def _overlay(self, link: _Link) -> Overlay:
        patches: dict[str, Patch] = {}
        for above in await self._followed(link):
            target, patch = above.view.target, await self._patch(above)
            if patch.computed_by is not None and not can_stand_in(above.plan, target, link.plan):
                raise _damaged(above)
            if patch:
                patches[target] = patches.get(target, Patch()) + patch
        hidden = under_standard_views(collections_in(link.plan.as_written), link.facts)
        for target, patch in patches.items():
            if target in hidden:
                raise InputUnsettled(
                    f"The rows of {target!r} were not yet right at the time of {link.view.name!r}, which "
                    "joins them through a standard view that can read only stored rows."
                )
            if collation := link.plan.collation:
                patches[target] = await under_collation(self._db, target, patch, self._as_of, collation)
        return Overlay(patches)

    async def _followed(self, link: _Link) -> list[_Link]:
        """The inputs with which a view kept one time at `as_of`."""
        if not (names := list(link.report.inputs)):
            return []
        reports = await read_reports(self._db, names)
        then = await documents_at(self._db, VIEWS, {"_id": {"$in": names}}, self._as_of)
        digests = {each["_id"]: digest_of(each) for each in then}
        followed = []
        for name in names:
            report = reports.get(name)
            if digests.get(name) != (report and digest_of(report.definition)):
                raise InputUnsettled(
                    f"The view {name!r}, which {link.view.name!r} reads, was changed after that view's time.",
                    "Let a daemon bring both up to date, and verify again.",
                )
            if report is None or report.is_paused:
                continue
            view, plan, facts = await self._planner(
                report.definition, report.stored if report.is_current else {}
            )
            if not plan.periodic and view.target in link.plan.inputs:
                followed.append(_Link(report, view, plan, facts, link.partition_of(view)))
        return followed

    async def _patch(self, link: _Link) -> Patch:
        key = link.view.name, repr(link.partition)
        if key not in self._patches:
            if key in self._begun:  # in a cycle
                raise _not_built(link)
            self._begun.add(key)
            self._patches[key] = await self._verified_patch(link)
        return self._patches[key]

    async def _verified_patch(self, link: _Link) -> Patch:
        stored_at = await self._last_snapshot_for(link.view.name)
        checkpoint = (await self._lease(link.view.name, stored_at))["checkpoint"]
        if not link.report.is_current or not checkpoint.get("time") or checkpoint["torn"]:
            raise _not_built(link)
        # The rows of a stopped partition stay as they are, and that is what their readers get.
        is_stopped = Partitions(link.partition, checkpoint.get("stopped", ())).is_stopped
        comparison, record = await self._compare(
            replace(link, partition=None) if is_stopped else link, stored_at
        )
        if record is None:
            raise _not_built(link)
        rows = [
            {"$match": rows_filter(record)},
            *Partitions(link.partition).matching(link.view.name, record.get("partition_by")),
        ]
        patch = await patch_between(self._db, record["target"], rows, self._as_of, stored_at)
        try:
            return corrected(patch, comparison, link.plan, record) if comparison.differences else patch
        except NoIdentity:
            raise _damaged(link) from None

    async def _last_snapshot_for(self, name: str) -> Timestamp:
        """Find, by halves, the last snapshot at which a view had not yet gone past `as_of`."""

        async def is_past(snapshot: Timestamp) -> bool:
            time = (await self._lease(name, snapshot))["checkpoint"].get("time")
            return time is not None and time > self._as_of

        if not await is_past(self._stored_at):
            return self._stored_at
        early, late = _number(self._as_of), _number(self._stored_at)
        while late - early > 1:
            middle = (early + late) // 2
            early, late = (early, middle) if await is_past(_time(middle)) else (middle, late)
        return _time(early)

    async def _lease(self, name: str, time: Timestamp) -> Document:
        found = await documents_at(self._db, LEASES, {"_id": name}, time)
        return current_lease(found[0]) if found else {"checkpoint": {}}


def _damaged(link: _Link) -> InputUnsettled:
    return InputUnsettled(
        f"The rows of the input {link.view.name!r} differ from its pipeline's result, and the view that "
        "reads them cannot be verified without them.",
        "Verify and refresh that input first.",
    )


def _not_built(link: _Link) -> InputUnsettled:
    return InputUnsettled(
        f"The input {link.view.name!r} had no whole result for the time of the view that reads it.",
        "See `materializer status`, and verify again once that input is ok.",
    )


def _number(time: Timestamp) -> int:
    return time.time << 32 | time.inc


def _time(number: int) -> Timestamp:
    return Timestamp(*divmod(number, 2**32))
