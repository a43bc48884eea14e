"""The daemon's part: all that happens to a target's history while its view is being opened."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Self

from materializer.records import ERASED, TARGETS
from materializer.records.leases import Lease
from materializer.targets.freeze_record import floors_under
from materializer.targets.freezing import Horizon
from materializer.targets.history.edits import Edit
from materializer.targets.history.erasure import carry_out_erasures
from materializer.targets.history.record import History
from materializer.targets.history.writer import HistoryWriter
from materializer.targets.target import Target
from storage.errors import OwnershipLost
from storage.server.driver import bookkeeping
from storage.server.transaction import Transact


@dataclass(frozen=True)
class HistoryKeeper:
    """`admit` comes before anything else changes the record or the target, and `work` once that is open."""

    edit: Edit
    history: History

    @classmethod
    async def admit(cls, edit: Edit) -> Self:
        """Refuse the definition, or note it in the record."""
        record, history = edit.record, (await edit.judge()).history
        if history.erased_by and not (record.get("freeze") or record.get("floors")):  # as after a purge
            await bookkeeping(edit.db, ERASED).delete_many({"target": edit.placement.id})
            history = replace(history, erased_by=[])
        # A migration is noted with its first rows, so that one which cannot commit leaves no trace.
        if history != History.of(record) and (history.takeover or not history.migration):
            unchanged = {"_id": edit.placement.id, "owner": edit.view.name, "history": record.get("history")}
            change = {"$set": {"history": history.document()}}
            if not (await bookkeeping(edit.db, TARGETS).update_one(unchanged, change)).matched_count:
                raise OwnershipLost(f"Another daemon has opened {edit.view.target!r} at the same moment.")
        if history.takeover and history.takeover["copied"]:
            await edit.takeover.begin_logs()
        return cls(edit, history)

    async def work(
        self,
        target: Target,
        lease: Lease,
        transact: Transact,
        withhold: Callable[[], Awaitable[object]],
        page_rows: int,
    ) -> bool:
        """Take documents over, migrate rows and erase rows, as far as is due. Gives whether it wrote."""
        edit, rule = self.edit, self.edit.view.freeze
        writer = HistoryWriter(target, lease, self.history, transact, withhold)
        rows = replace(edit.rows, page_rows=page_rows)
        horizon = Horizon.at(
            edit.now,
            rule,
            floors_under(edit.record, rule, edit.standing.right_at or edit.now, now=edit.now),
            edit.plan.zone,
        )
        await edit.takeover.finish(writer, page_rows, edit.now)
        await edit.migration(rows).finish(writer)
        if horizon.fields:
            await carry_out_erasures(writer, rows, horizon)
        return writer.has_written
