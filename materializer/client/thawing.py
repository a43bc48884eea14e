"""What a thaw would do to a view's frozen rows, and whether their documents are all still there."""

import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

from bson import Decimal128, ObjectId, Timestamp
from pymongo.errors import OperationFailure

from materializer.client.compared_rows import prefix_of_row
from materializer.client.preview import compare_now
from materializer.client.snapshots import snapshot_of
from materializer.client.verify import Comparison, Difference
from materializer.errors import ViewError
from materializer.plan import Dating, Facts, Plan
from materializer.plan.freeze_rule import room
from materializer.records import TARGETS
from materializer.targets.freeze_record import floors_under
from materializer.targets.freezing import Horizon, Thaw
from materializer.targets.naming import partition_in, prefix_of
from materializer.targets.row_dates import bound_of, spelled
from materializer.views.definition import Definition
from storage.log import checked_partition, log_id
from storage.server.driver import Database, Document
from storage.server.faults import Fault, fault_of, message_of
from storage.values import raw
from storage.values.raw import Encoded


@dataclass(frozen=True)
class ThawPreview:
    """How many frozen rows of a view a thaw would change, add and remove."""

    name: str
    changed: int = 0
    added: int = 0
    removed: int = 0
    safe_from: str | None = None
    """If documents under the range may be gone: the earliest date from which a thaw loses nothing."""

    def refuse_loss(self) -> None:
        if self.safe_from:
            raise ViewError(
                f"Documents under frozen rows of {self.name!r} may be gone, so a thaw could lose those rows "
                f"or shrink them. The earliest safe date is {self.safe_from}.",
                f"Nothing was requested. Thaw a range that starts at `--from {shlex.quote(self.safe_from)}` "
                "or later, or add `--lose-history` if the older rows may shrink or go.",
                code="refused",
            )


def thaw_of(plan: Plan, start: date | str | None, end: date | str | None, partition: Any) -> Thaw:
    """The rows that a user has named. An `end` that is a day or a month takes in all of it."""

    def bound(given: date | str | None, *, is_end: bool) -> float:
        if given is None:
            return math.inf if is_end else -math.inf
        if (time := bound_of(given, plan.dating.calendar if plan.dating else None, is_end=is_end)) is None:
            raise ViewError(
                f"{given!r:.60} is not a date.",
                "Write one such as 2025-01-31, 2025-01-31T08:00 or 2025-01-31T08:00+01:00.",
                code="refused",
            )
        return time

    prefix = None if partition is None else prefix_of(raw.tagged(checked_partition(partition)))
    thaw = Thaw(bound(start, is_end=False), bound(end, is_end=True), prefix)
    if thaw.start > thaw.end:
        raise ViewError(f"The range starts at {start}, after its end {end}.", "Swap the two.", code="refused")
    return thaw


def request_for(thaw: Thaw, *, lose_history: bool) -> Document:
    """An element of the `thaws` of the view's request."""
    return {"id": ObjectId(), **thaw._asdict(), "lose_history": lose_history}


async def preview_thaw(
    db: Database, view: Definition, plan: Plan, facts: Mapping[str, Facts], thaw: Thaw
) -> ThawPreview:
    found, now = await snapshot_of(db, TARGETS, {"owner": view.name})
    if not found:  # a view that is declared again takes over the frozen rows that it left
        found, now = await snapshot_of(db, TARGETS, {"_id": log_id(view.target, view.partition)})
    if not found or not (view.freeze or floors_under(found[0], None, now)):
        return ThawPreview(view.name)
    partition = partition_in(thaw.prefix) if thaw.prefix else None

    async def preview_of(rows: Thaw) -> ThawPreview:
        thawing = _Thawing(rows, plan, facts, now)
        return thawing.preview(await compare_now(db, view, plan, found[0], now, partition, thawing))

    try:
        preview = await preview_of(thaw)
        if preview.safe_from and thaw.end < math.inf:  # a date is safe only if all later ones are
            return replace(preview, safe_from=(await preview_of(thaw._replace(end=math.inf))).safe_from)
        return preview
    except OperationFailure as error:
        if fault_of(error) is not Fault.OF_THE_VIEW:
            raise
        raise ViewError(
            f"The frozen rows of {view.name!r} cannot be computed again: {message_of(error)}.",
            "Nothing was requested. Correct the document that fails, or thaw from a later date.",
            code="refused",
        ) from error


class _Thawing:
    """Selects the frozen rows of a range for a comparison, and judges what that finds."""

    def __init__(self, thaw: Thaw, plan: Plan, facts: Mapping[str, Facts], now: Timestamp) -> None:
        self.needed_from = thaw.start
        self._thaw, self._life, self._dating = thaw, plan.shortest_life, plan.dating or Dating(None)
        self._whole_from = 1000 * (now.time - self._life + room(self._dating)) if self._life else -math.inf
        """By the TTL, rows from this date on have all their documents."""
        self._expires = any(facts[name].expires_after not in (None, math.inf) for name in plan.inputs)
        self._horizon: Horizon | None = None
        self._dates: set[float] = set()
        """Of the selected rows."""
        self._oldest: dict[tuple[str, bool], float] = {}
        """By partition, and by whether the row is stored or computed. Expired rows do not count."""

    def selects(self, row: Encoded, horizon: Horizon, *, is_stored: bool) -> bool:
        self._horizon = horizon
        if (time := horizon.date_in(row)) is None:
            return False
        prefix = prefix_of_row(row)
        if not is_stored or time >= self._whole_from:
            self._oldest[prefix, is_stored] = min(time, self._oldest.get((prefix, is_stored), math.inf))
        if is_selected := self._thaw.covers(time, prefix) and horizon.is_frozen(row, prefix):
            self._dates.add(time)
        return is_selected

    def preview(self, comparison: Comparison) -> ThawPreview:
        found = comparison.verification
        whole_from = self._whole_from
        at_risk = {time for time in self._dates if time < whole_from} | set(
            self._lost(comparison.differences)
        )
        safe_from = None
        if at_risk:
            last = max(at_risk)
            next_second = math.floor(max(last, whole_from) / 1000 + 1) * 1000
            safe = min((time for time in self._dates if time > last), default=next_second)
            safe_from = spelled(safe, self._dating)
        return ThawPreview(found.name, found.changed, found.missing, found.extra, safe_from)

    def _lost(self, differences: Sequence[Difference]) -> Iterator[float]:
        """The dates of the rows that differ as they would if documents were gone."""
        for expected, stored in differences:
            if stored is None or self._horizon is None or (time := self._horizon.date_in(stored)) is None:
                continue
            given_from, stored_from = (
                self._oldest.get((prefix_of_row(stored), is_stored), math.inf) for is_stored in (False, True)
            )
            if self._life:  # it may have been shorter once
                is_lost = time <= given_from and stored_from < given_from
            elif expected is None or (time <= given_from and stored_from < given_from):
                is_lost = True
            else:  # the oldest rows are the first to shrink, unless documents carry their expiry date
                may_shrink = self._expires or time <= given_from
                is_lost = may_shrink and _shrinks(raw.loosely(stored), raw.loosely(expected))
            if is_lost:
                yield time


def _shrinks(old: Any, new: Any) -> bool:
    """Whether a number is nearer to zero than it was, or an array is shorter."""
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return any(_shrinks(value, new.get(name)) for name, value in old.items())
    if isinstance(old, list) and isinstance(new, list):
        return len(new) < len(old) or any(map(_shrinks, old, new))
    before, after = (
        float(each.to_decimal()) if isinstance(each, Decimal128) else each for each in (old, new)
    )
    return isinstance(before, int | float) and isinstance(after, int | float) and abs(after) < abs(before)
