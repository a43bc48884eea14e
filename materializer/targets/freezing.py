"""Which rows are final.

A row freezes when its date is older than `after`. A step that comes later may still bring it up to date, but
only while none of its documents can have expired. A rule that an edit replaces leaves a *floor* in the
target's record, so that the rows which it froze stay frozen. A *thaw* lifts both for some dates, during one
build. All times here are milliseconds since 1970.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from bson import Timestamp

from materializer.errors import ViewError
from materializer.plan import Plan
from materializer.targets.row_dates import date_of, value_at
from materializer.views.definition import Definition, Freeze
from storage.server.driver import Document
from storage.values import raw
from storage.values.raw import Encoded

GRACE = 60.0
"""Seconds. With no TTL index to tell, documents are taken to outlast the freezing of their row by this."""


class Thaw(NamedTuple):
    """The rows from one date through another, of one partition or of all."""

    start: float = -math.inf
    end: float = math.inf
    prefix: str | None = None

    def covers(self, date: float, prefix: str | None) -> bool:
        return self.start <= date <= self.end and self.prefix in (None, prefix)


@dataclass(frozen=True)
class Horizon:
    """The rules as they stand in one step."""

    floors: Sequence[Document]
    """Each has a `field` and the date `before` which it freezes. It may have a `zone`, the one `prefix` that
    it is for, and under `behind` earlier dates for the partitions that were stopped. One that also covers
    rows which were not up to date has the `after` of its rule."""
    field: str | None
    final: float
    """Rows with an earlier date stay as they are."""
    settled: float
    """Those with an earlier date were already frozen when the view was last right."""
    right_at: Timestamp | None
    """When that was. None in a first build, which writes rows though they are frozen at once."""
    zone: str | None = None
    """In which a text with no offset is read."""
    thaws: Sequence[Thaw] = ()
    expired: float = -math.inf
    """A row with an earlier date may have lost documents, if it is computed now."""
    behind: Mapping[str, "Horizon"] | None = None
    """By prefix, for the partitions that have been stopped, and so were last right earlier than the rest."""

    @classmethod
    def at(
        cls,
        time: Timestamp,
        rule: Freeze | None,
        floors: Sequence[Document],
        zone: str | None,
        thaws: Sequence[Thaw] = (),
    ) -> "Horizon":
        """For a view that is right at this time."""
        final = before(time, rule.after) if rule else -math.inf
        return cls(floors, rule.field if rule else None, final, final, time, zone, thaws)

    @property
    def takes_old_rows(self) -> bool:
        return self.right_at is None

    @cached_property
    def needed_from(self) -> float:
        """No row that may still be written has an earlier date."""
        own = -math.inf if self.takes_old_rows else self.settled
        behind = (each.needed_from for each in (self.behind or {}).values())
        return min([own, *behind, *(thaw.start for thaw in self.thaws)])

    @property
    def fields(self) -> tuple[str, ...]:
        """Those by which a row can be frozen, with the present rule's first."""
        return tuple(dict.fromkeys(filter(None, [self.field, *(floor["field"] for floor in self.floors)])))

    def of(self, prefix: str) -> "Horizon":
        return self.behind.get(prefix, self) if self.behind else self

    def is_frozen(self, row: Encoded, prefix: str) -> bool:
        return self._is_below(row, prefix, self.of(prefix).final, None)

    def is_settled(self, row: Encoded, prefix: str) -> bool:
        return self._is_below(row, prefix, self.of(prefix).settled, self.of(prefix).right_at)

    def date_in(self, row: Encoded) -> float | None:
        """The date by which a thaw chooses the row: that of the present rule, or else of an earlier one."""
        dates = (date for _, date in self._dates(row))
        return next((date for date in dates if date is not None), None)

    def fault_in(self, key: str, row: Encoded) -> ViewError | None:
        """A misspelt field would freeze nothing, and the loss would show only once the documents are gone."""
        value = value_at(row, self.field) if self.field else raw.tagged(None)
        if value is None or (raw.kind_of(value) != raw.NULL and date_of(value, self.zone) is None):
            found = "missing" if value is None else f"{raw.decoded(value)!r:.60}"
            return ViewError(
                f"`freeze` needs a date in {self.field!r}, which is {found} in the row {key:.200}.",
                "Name a field that is a date, a text such as 2025-01-31, or null in every row.",
                code="not_a_date",
            )
        return None

    def _dates(self, row: Encoded) -> list[tuple[Document, float | None]]:
        rules = [{"field": self.field}, *self.floors] if self.field else self.floors
        return [(rule, date_of(value_at(row, rule["field"]), rule.get("zone", self.zone))) for rule in rules]

    def _is_below(self, row: Encoded, prefix: str, bound: float, back_at: Timestamp | None) -> bool:
        for rule, date in self._dates(row):
            limit = rule.get("behind", {}).get(prefix, rule.get("before", bound))
            if back_at and "after" in rule:
                limit = min(limit, before(back_at, rule["after"]))
            if date is not None and date < limit and rule.get("prefix") in (None, prefix):
                own = self.date_in(row) if self.thaws else None
                return own is None or not any(thaw.covers(own, prefix) for thaw in self.thaws)
        return False


def before(time: Timestamp | None, seconds: float) -> float:
    """The date that is so much earlier than a cut. With no cut, it is earlier than any."""
    return 1000 * (time.time - seconds) if time else -math.inf


def life_of(view: Definition, plan: Plan, after: float) -> float:
    """The seconds by which documents are taken to outlast their row's date, under this `after`."""
    return plan.shortest_life or after + GRACE + view.max_delay + (view.refresh_every or 0)


def expired_by(cut: Timestamp, life: float) -> float:
    """The date before which documents may be gone at a cut, which can lie anywhere within its second."""
    return before(cut, life - 1)
