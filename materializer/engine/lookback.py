"""Keeping a rebuild from costing a view with `lookback` the rows whose measurements have expired.

Its rows need not tell their time, so `measured` in the target's record notes how far back they go:

    {"source": "readings", "field": "at", "oldest": 1738281600000, "is_built": True, "consent": None}

`source` is a qualified name. `oldest` is the time of the oldest measurement that the rows took in, in
milliseconds. `is_built` is false until a build from nothing has ended, and `consent` is the last
`lose_history` of a request that was used up. With `freeze` a rebuild keeps the old rows, so it needs no
consent.
"""

import math
import shlex
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from bson import Timestamp

from materializer.catalog.collections import facts_of
from materializer.databases import sibling, unqualified
from materializer.errors import ViewError
from materializer.plan import Plan
from materializer.records import REQUESTS, TARGETS
from materializer.records.leases import Lease
from materializer.targets.target import Target
from storage.server.driver import Database, Document, bookkeeping, list_collections, resolved


@dataclass
class LookbackGuard:
    """Stops a view before a rebuild that may lose rows, and keeps the note that tells."""

    target: Target
    lease: Lease
    _note: Document | None = None
    _is_read: bool = False

    async def before_step(self, cut: Timestamp, *, rebuilds: bool) -> None:
        db, view, note = self.target.db, self.target.view, self._note
        if not self._is_read and (rebuilds or self._series):
            record = await bookkeeping(db, TARGETS).find_one({"_id": self.target.placement.id}) or {}
            note = self._note = record.get("measured")
            self._is_read = True
        if rebuilds and (note or self._series):
            await self._before_rebuild(note, cut)
        elif self._series and note is None:
            await self._keep(await _unrecorded(db, self._series))
        elif note and view.lookback and (note["oldest"] or 0) > 1000 * (cut.time - 2 * view.lookback):
            # A measurement that comes late can still be older than the first that came.
            await self._keep({**note, "oldest": min(note["oldest"], await _oldest(db, note) or math.inf)})

    async def after_step(self, *, is_whole: bool) -> None:
        if is_whole and self._note:
            oldest = self._note["oldest"]
            oldest = await _oldest(self.target.db, self._note) if oldest is None else oldest
            await self._keep({**self._note, "oldest": oldest, "is_built": True})

    async def before_new_form(self, record: Document, cut: Timestamp) -> None:
        """Raise if deleting the rows in the target's old form may lose some for good."""
        note, _, has_consent = await self._standing(record.get("measured"))
        if not note or not note["is_built"] or has_consent:
            return
        if await self.target.count(self.target.placement.form.scope) and await may_have_expired(
            self.target.db, note, cut
        ):
            name = self.target.view.name
            raise ViewError(
                f"Another `form` would lose the rows of {name!r} whose measurements may have expired.",
                "Change it back. If you can do without them, run "
                f"`materializer refresh --lose-history {shlex.quote(name)}`.",
                code="refused",
            )

    async def _standing(self, note: Document | None) -> tuple[Document | None, Any, bool]:
        """Give the note for the rows, the last `lose_history`, and whether that is still to be used up."""
        db, name = self.target.db, self.target.view.name
        consent = (await bookkeeping(db, REQUESTS).find_one({"_id": name}) or {}).get("lose_history")
        has_consent = consent not in (None, (note or {}).get("consent"))
        if note is None and self._series and self.lease.right_at:
            note = await _unrecorded(db, self._series)
        return note, consent, has_consent

    async def _before_rebuild(self, stored: Document | None, cut: Timestamp) -> None:
        db, view, series = self.target.db, self.target.view, self._series
        note, consent, has_consent = await self._standing(stored)
        has_history = bool(note and note["is_built"]) and not await self.target.is_empty()
        if note and has_history and view.freeze:
            return await self._keep({**note, "consent": consent})
        if note and has_history and not has_consent and await may_have_expired(db, note, cut):
            raise refusal(view.name, note, "Undo the edit that needs it, if there was one, or")
        if series is None:
            return await self._keep(None)
        found = {"oldest": await _oldest(db, series), "is_built": has_history and not has_consent}
        return await self._keep({**series, **found, "consent": consent})

    @cached_property
    def _series(self) -> Document | None:
        return _series_of(self.target.plan)

    async def _keep(self, note: Document | None) -> None:
        if note != self._note:
            mine = {"_id": self.target.placement.id, "owner": self.target.view.name}
            await bookkeeping(self.target.db, TARGETS).update_one(mine, {"$set": {"measured": note}})
            self._note = note


async def may_have_expired(db: Database, note: Document, now: Timestamp) -> bool:
    """Whether the source may lack a measurement that the rows took in."""
    if note["oldest"] is None:
        return False
    life, oldest = await _life(db, note), await _oldest(db, note)
    is_due = life is not None and note["oldest"] < 1000 * (now.time - life)
    return is_due or oldest is None or oldest > note["oldest"]


def refusal(
    name: str, note: Document, lead_in: str, command: str = "refresh", *, first: str = ""
) -> ViewError:
    return ViewError(
        f"A rebuild of {name!r} would remove or shrink the rows whose measurements may have expired from "
        f"{unqualified(note['source'])[1]!r}.",
        f"{lead_in} give the view a `freeze`, so that a rebuild keeps its old rows. If you can do without "
        f"them, {first}run `materializer {command} --lose-history {shlex.quote(name)}`.",
        code="refused",
    )


def _series_of(plan: Plan) -> Document | None:
    """The `source` and its time `field`, if the plan reads only the recent measurements."""
    heads: list[Any] = [node.head for node in plan.nodes if node.head.keeps_history]
    if not heads:
        return None
    return {"source": plan.qualified(heads[0].collection), "field": heads[0].time_field}


async def _unrecorded(db: Database, series: Document) -> Document:
    """The note for rows that were built without one. Where measurements expire, they may be of any age."""
    oldest = await _oldest(db, series) if await _life(db, series) is None else -math.inf
    return {**series, "oldest": oldest, "is_built": True, "consent": None}


async def _life(db: Database, series: Document) -> float | None:
    database, name = unqualified(series["source"])
    return facts_of((await list_collections(sibling(db, database), [name])).get(name)).expires_after


async def _oldest(db: Database, series: Document) -> int | None:
    field, (database, name) = series["field"], unqualified(series["source"])
    stages = [{"$sort": {field: 1}}, {"$limit": 1}, {"$replaceWith": {"time": {"$toLong": f"${field}"}}}]
    cursor = await resolved(bookkeeping(sibling(db, database), name).aggregate(stages))
    return next((each["time"] for each in await resolved(cursor.to_list(None))), None)
