"""`Views`: declaring, awaiting, inspecting and steering views."""

import builtins
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import replace
from datetime import date
from functools import partial
from typing import Any, get_args

from bson import Timestamp
from pymongo import ReadPreference
from pymongo.read_concern import ReadConcern
from tenacity import stop_after_attempt

from materializer.catalog.collections import Catalog
from materializer.catalog.server import Server, check_syntax
from materializer.client import administration, erasing
from materializer.client.chain import Chain
from materializer.client.declaring import as_stored, replacement_by
from materializer.client.estimating import Estimate, RowSampler, estimate
from materializer.client.explain import Explanation, explain, index_for_on
from materializer.client.failures import read_failures
from materializer.client.lookback import refuse_lossy_edit, refuse_lossy_rebuild
from materializer.client.member import on_build_member
from materializer.client.missing import refuse_emptying
from materializer.client.overlay import InputUnsettled
from materializer.client.owned_fields import Wanted, refusals_among, refuse_unfit_collection, verify_fields
from materializer.client.patience import Patience
from materializer.client.preview import compare_now
from materializer.client.reports import Report, read_report, read_reports, statuses_of, unknown
from materializer.client.snapshots import documents_at, snapshot_of
from materializer.client.thawing import ThawPreview, preview_thaw, request_for, thaw_of
from materializer.client.verify import Verification
from materializer.client.view_storage import check_partition, read_record, rows_filter
from materializer.client.waiting import Outcome, Until, Waiter
from materializer.plan import Facts, Plan, PlanFallbacks, Setting, make_plan
from materializer.read_preference import read_preference_of
from materializer.records import LEASES, TARGETS, VIEWS
from materializer.records.leases import with_time_of
from materializer.records.migrations import current_lease, fallbacks_in
from materializer.views.declared import refuse_if_too_large
from materializer.views.definition import Definition
from materializer.views.failure import Failure
from materializer.views.status import Status
from storage.log import LOGS, log_id
from storage.server.bound_sessions import unbound_read, unbound_write
from storage.server.driver import Database, Document, bookkeeping, find, pause, resolved
from storage.server.retries import retried
from storage.values.form import DEFAULT_PARTITION_FIELD
from storage.values.raw import Encoded

Names = str | Iterable[str]

_VERIFY_TRIES = 4
_MEMBER_PATIENCE = 60


class Views:
    """Declares, waits for, inspects and removes the views of a database.

    `db` is a database of PyMongo's async client or of Motor. Pass `partition_field` if the daemons have
    another default. Whole pipelines run where `build_read_preference` says, or else where the daemons' does.
    """

    def __init__(
        self,
        db: Database,
        *,
        partition_field: str = DEFAULT_PARTITION_FIELD,
        build_read_preference: str | None = None,
    ) -> None:
        read_preference_of(build_read_preference or "primary")
        self._db = db = db.with_options(read_preference=ReadPreference.PRIMARY, read_concern=ReadConcern())
        self._partition_field = partition_field
        self._waiter = Waiter(db)
        self._member = partial(on_build_member, db, build_read_preference)

    @property
    def partition_field(self) -> str:
        """The daemons' default partition field."""
        return self._partition_field

    @unbound_write
    async def declare(self, definition: Mapping[str, Any], *, force: bool = False) -> None:
        """Check the view, and store it in place of any with its name. If `paused` is omitted, it is kept.

        Only with `force` may a view that has rows begin to read a collection that does not exist, or a
        view with `lookback` be edited so that it stops rather than lose rows.
        """
        document = as_stored(self._db, definition)
        view, plan, facts = await self._plan(document)
        await check_syntax(self._db, view)
        if view.into:
            await refuse_unfit_collection(self._db, plan)
            others = await find(bookkeeping(self._db, VIEWS), {"_id": {"$ne": view.name}})
            refusals = await refusals_among(self._db, [*others, document], self._partition_field)
            if view.name in refusals:
                raise refusals[view.name]
        if not force:
            await refuse_emptying(self._db, view, facts)
            await refuse_lossy_edit(self._db, view)
        replacement = replacement_by(document)
        await resolved(bookkeeping(self._db, VIEWS).update_one({"_id": view.name}, replacement, upsert=True))

    @unbound_read
    async def definition(self, name: str) -> Document:
        """Return the view's stored document."""
        return (await read_report(self._db, name)).definition

    @unbound_read
    async def status(self, name: str) -> Status:
        """Return the view's status."""
        return (await statuses_of(self._db, [await read_report(self._db, name)]))[0]

    @unbound_read
    async def list(self) -> builtins.list[Status]:
        """Return the status of every view, ordered by name."""
        return await statuses_of(self._db, [*(await read_reports(self._db)).values()])

    @unbound_read
    async def wait(
        self,
        name: str,
        *,
        after: Timestamp | None = None,
        timeout: float | None = None,
        on_status: Callable[[Status], None] | None = None,
    ) -> Status:
        """Wait until the view holds every write acknowledged before this call, or up to the time `after`.

        Raises `ViewError` if the view is unknown or paused, if it or an input is errored or in a cycle, or if
        a view that it is `together` with has stopped. Raises `TimeoutError` after `timeout` seconds.
        """
        return await self._waiter.wait(name, after, Patience(self._db, timeout), on_status)

    @unbound_write
    async def refresh(
        self,
        names: Names,
        *,
        until: Until = "all",
        timeout: float | None = None,
        thaw: bool = False,
        start: date | str | None = None,
        end: date | str | None = None,
        partition: Any = None,
        lose_history: bool = False,
        on_preview: Callable[[ThawPreview], None] | None = None,
        on_status: Callable[[Status], None] | None = None,
    ) -> builtins.list[Outcome]:
        """Rebuild views, and wait for them.

        `until="all"` raises at the first failure, `"settled"` gives every view's outcome, and `"first"` gives
        the first to end. `on_status` gets each view's status meanwhile, but gets `ok` only once that view has
        been rebuilt.

        With `thaw`, frozen rows are computed again too: those from `start` to `end` inclusive, of one
        `partition` or all. `on_preview` is first told what that would do to each view. Unless `lose_history`
        is set, this raises `ViewError` and requests nothing if a row's documents may be gone.
        """
        if until not in get_args(Until):
            raise ValueError(f"`until` is 'all', 'settled' or 'first', not {until!r}.")
        if not thaw and any(each is not None for each in (start, end, partition)):
            raise ValueError("`start`, `end` and `partition` say what to thaw, so they need `thaw=True`.")
        patience, chosen = Patience(self._db, timeout), _several(names)

        async def checked() -> dict[str, Document]:
            thaws, previews = {}, []
            for name, report in (await read_reports(self._db, chosen)).items():
                if not lose_history:
                    await refuse_lossy_rebuild(self._db, report.definition, "refresh")
                if not thaw:
                    continue
                check_partition(name, report.definition, partition)
                view, plan, facts = await self._plan(
                    report.definition, report.stored if report.is_current else {}
                )
                rows = thaw_of(plan, start, end, partition)
                thaws[name] = request_for(rows, lose_history=lose_history)
                if on_preview or not lose_history:
                    previews.append(await preview_thaw(await self._member(timeout), view, plan, facts, rows))
                if on_preview:
                    on_preview(previews[-1])
            for preview in () if lose_history else previews:
                preview.refuse_loss()
            return thaws

        thaws = await patience.persist(", ".join(chosen), checked)
        return await self._waiter.refresh(
            chosen, until, patience, on_status, thaws, lose_history=lose_history
        )

    @unbound_read
    async def failures(self, name: str, *, partition: Any = None) -> builtins.list[Failure]:
        """List what has stopped the view, if anything has, and then what it skips."""
        report = await read_report(self._db, name)
        check_partition(name, report.definition, partition)
        return await read_failures(self._db, report, partition)

    @unbound_read
    async def explain(self, view: str | Mapping[str, Any]) -> Explanation:
        """Give the plan, costs and advice for a declared view's name, or for any definition."""
        if isinstance(view, str):
            report = await read_report(self._db, view)
            definition, plan, facts = await self._plan(
                report.definition, report.stored if report.is_current else {}
            )
        else:
            definition, plan, facts = await self._plan(as_stored(self._db, view))
        await check_syntax(self._db, definition)
        await refuse_unfit_collection(self._db, plan)
        explanation = explain(definition.name, plan, facts)
        if plan.into and (index := await index_for_on(self._db, plan.into)):
            explanation = replace(explanation, indexes=(*explanation.indexes, index))
        warnings = (*definition.warnings, *plan.warnings)
        return replace(explanation, advice=(*warnings, *explanation.advice), warnings=warnings)

    @unbound_read
    async def verify(self, name: str, *, timeout: float | None = 60, partition: Any = None) -> Verification:
        """Compare the stored rows with the pipeline's result at the same cluster time.

        The pipeline reads what the pipelines of the views that it follows give at that time.
        """
        patience = Patience(self._db, timeout)

        async def attempt() -> Verification:
            member = await self._member(timeout)
            report, as_of, stored_at = await self._whole_result(name, partition, patience)
            rows = await Chain(member, self._plan, as_of, stored_at).verify(report, partition)
            if "into" not in report.stored:
                return rows
            _, plan, _ = await self._plan(report.definition, report.stored)
            assert plan.into is not None
            return await verify_fields(member, plan.into, rows, partition, settled)

        def settled() -> Awaitable[tuple[Report, Timestamp, Timestamp]]:
            return self._whole_result(name, partition, Patience(self._db, timeout))

        policy = {"stop": stop_after_attempt(_VERIFY_TRIES), "sleep": partial(pause, self._db)}
        return await retried(attempt, lambda error: isinstance(error, InputUnsettled), **policy)

    async def _whole_result(
        self, name: str, partition: Any, patience: Patience
    ) -> tuple[Report, Timestamp, Timestamp]:
        """Wait for the view. Gives its report, its `as_of`, and a snapshot with the rows for that time."""
        while True:
            report = await read_report(self._db, name)
            check_partition(name, report.definition, partition)
            at_rest = report.is_abandoned and report.is_current and report.stored["state"] == "ok"
            status = report.status() if at_rest else await self._waiter.wait(name, None, patience, None)
            report = await read_report(self._db, name)
            found, stored_at = await snapshot_of(self._db, LEASES, {"_id": name})
            checkpoint = current_lease(found[0])["checkpoint"] if found else {}
            if mark_id := checkpoint.get("mark_id"):
                marks = await documents_at(self._db, LOGS, {"_id": mark_id}, stored_at)
                checkpoint = with_time_of(next(iter(marks), None), checkpoint)
            if report.is_current and (time := checkpoint.get("time")) and not checkpoint["torn"]:
                break
            await patience.pause(name, report)
        _, plan, _ = await self._plan(report.definition, report.stored)
        return report, time if plan.periodic else max(time, status.as_of or time), stored_at

    @unbound_read
    async def preview(self, definition: Mapping[str, Any]) -> Verification:
        """Tell what declaring the view would do: it would add the `missing` rows and remove the `extra`."""
        view, plan, _ = await self._plan(as_stored(self._db, definition))
        return await self._preview(await self._member(_MEMBER_PATIENCE), view, plan, RowSampler())

    @unbound_read
    async def estimate(self, definition: Mapping[str, Any]) -> Estimate:
        """As `preview`, with estimates from a sample of the bytes that the view would store and log."""
        view, plan, _ = await self._plan(as_stored(self._db, definition))
        member, rows = await self._member(_MEMBER_PATIENCE), RowSampler()
        return await estimate(member, view, plan, rows, await self._preview(member, view, plan, rows))

    async def _preview(
        self, member: Database, view: Definition, plan: Plan, rows: RowSampler
    ) -> Verification:
        found, now = await snapshot_of(self._db, TARGETS, {"_id": log_id(view.target, view.partition)})
        field = view.partition_by or view.partition_field or self._partition_field
        unowned = {
            "target": view.target,
            "form": "versioned",
            "partition": view.partition,
            "partition_field": field,
            "partition_by": view.partition_by,
        }
        comparing = partial(compare_now, member, view, plan, next(iter(found), unowned), now)
        if plan.into is None:
            return (await comparing(on_row=rows.add)).verification
        wanted = Wanted(plan.into)

        def on_row(row: Encoded) -> None:
            rows.add(row)
            wanted.add_row(row)

        compared = (await comparing(on_row=on_row, on_frozen=wanted.add_row)).verification
        return wanted.added_to(compared, await wanted.differences(member, now))

    @unbound_read
    async def filter(self, name: str) -> Document:
        """Return the query filter that selects the view's present rows in its target."""
        return rows_filter(await read_record(self._db, name))

    async def pause(self, name: str) -> None:
        """Stop updating the view, and keep its rows."""
        await self._edit(name, {"$set": {"paused": True}})

    async def resume(self, name: str) -> None:
        """Let a paused view catch up."""
        await self._edit(name, {"$unset": {"paused": ""}})

    @unbound_write
    async def remove(self, name: str, *, purge: bool = False) -> None:
        """Delete the view. Its rows and the fields of its `into` stay, unless `purge` is set.

        A purge also works once the view is gone.
        """
        await administration.remove(self._db, name, purge=purge)

    @unbound_write
    async def erase(
        self,
        name: str,
        where: str | Mapping[str, Any],
        *,
        dry_run: bool = False,
        timeout: float | None = None,
    ) -> erasing.Erasure:
        """Delete the frozen rows that match a filter, for good, and count them. `dry_run` only counts."""
        refresh = partial(self.refresh, name, until="settled", timeout=timeout)
        return await erasing.erase(self._db, name, where, refresh, dry_run=dry_run)

    @unbound_write
    async def reset(self, names: Names | None = None, *, lose_history: bool = False) -> None:
        """Rebuild the named views, or all views, and make every reader start over.

        Only with `lose_history` may a view with `lookback` lose the rows whose measurements have expired.
        """
        chosen = builtins.list(await read_reports(self._db)) if names is None else _several(names)
        for name in chosen:
            report = await read_report(self._db, name)
            if not lose_history:
                await refuse_lossy_rebuild(self._db, report.definition, "reset")
        for name in chosen:
            if record := await read_record(self._db, name):
                await administration.begin_epoch(self._db, record)
            await self._waiter.request_rerun(name, lose_history=lose_history)

    async def _edit(self, name: str, change: Document) -> None:
        views = bookkeeping(self._db, VIEWS)
        if not (await resolved(views.update_one({"_id": {"$eq": name}}, change))).matched_count:
            raise unknown(name)

    async def _plan(
        self, document: Document, status: Mapping[str, Any] | None = None
    ) -> tuple[Definition, Plan, dict[str, Facts]]:
        """Plan a view. If its `status` is given, plan it as its daemon did."""
        refuse_if_too_large(document)
        view, status = Definition.parse(document), status or {}
        facts = await Catalog(self._db).facts_for(view)
        if planned := status.get("planned_with"):
            fallbacks = PlanFallbacks(**fallbacks_in(planned))
            stored: Document = {
                name: tuple(value) if isinstance(value, builtins.list) else value
                for name, value in planned["setting"].items()
            }
            return view, make_plan(view, facts, Setting(**stored), fallbacks), facts
        field = status.get("source_partition_field") or self._partition_field
        server = Server.of(await resolved(self._db.command("hello")))
        setting = Setting(
            field,
            server.sharded,
            is_target_partitioned=view.partition is not None,
            densifies_nothing=server.densifies_nothing,
        )
        # A status that the commit f56820f stored has this one lesson, and no `planned_with`.
        return view, make_plan(view, facts, setting, PlanFallbacks(status.get("by_content", False))), facts


def _several(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
