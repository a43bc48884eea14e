"""Dates that stand for a period, and how far their documents' own dates can lie from them, in seconds.

>>> day = truncated(Time("at"), Slice("day", 1, "Europe/Paris"))
>>> day.period / HOUR  # once a year the clocks go back
25.0
>>> read(Text(Time("at"), written("%Y-%m"), UTC), UTC).period / DAY
31.0
"""

import re
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from materializer.operators.freeze import DATE_AS_TEXT

HOUR, DAY = 3600.0, 86400.0
LONGEST = {
    "year": 366 * DAY,
    "quarter": 92 * DAY,
    "month": 31 * DAY,
    "week": 7 * DAY,
    "day": DAY,
    "hour": HOUR,
    "minute": 60.0,
    "second": 1.0,
    "millisecond": 0.001,
}
UTC = "UTC"
ISO = "%Y-%m-%dT%H:%M:%S.%L"

_OF_MONTHS = ("year", "quarter", "month")
_FARTHEST_WEST, _FARTHEST_EAST = 12 * HOUR, 14 * HOUR
_SAMPLE = {
    "%Y": "2025",
    "%m": "11",
    "%d": "23",
    "%H": "14",
    "%M": "35",
    "%S": "46",
    "%L": "789",
    "%z": "+0517",
}
_SAMPLE_OFFSET = 5 * HOUR + 17 * 60
_STARTS = {
    "millisecond": datetime(2025, 11, 23, 14, 35, 46, 789_000),
    "second": datetime(2025, 11, 23, 14, 35, 46),
    "minute": datetime(2025, 11, 23, 14, 35),
    "hour": datetime(2025, 11, 23, 14),
    "day": datetime(2025, 11, 23),
    "month": datetime(2025, 11, 1),
    "year": datetime(2025, 1, 1),
}
"""Where each period begins that holds the sample date."""


@dataclass(frozen=True)
class Slice:
    """A way to cut time into periods, as `$dateTrunc` does."""

    unit: str
    size: float
    zone: object
    """A name or an offset. Anything else stands for a zone that comes from the data."""

    @property
    def length(self) -> float:
        return LONGEST[self.unit] * self.size

    @property
    def clock_change(self) -> float:
        """By how much the clocks can go back."""
        is_fixed = isinstance(self.zone, str) and (self.zone == UTC or self.zone.startswith(("+", "-")))
        return 0 if is_fixed else HOUR

    @property
    def lead(self) -> float:
        """How long before its date a period can begin. Of two midnights, `$dateTrunc` gives the second."""
        if self.length < DAY or not self.clock_change:
            return 0
        return HOUR if not isinstance(self.zone, str) or _repeats_midnight(self.zone) else 0

    def nests_with(self, other: "Slice") -> bool:
        """Whether each of the shorter periods lies within one of the longer."""
        short, long = sorted((self, other), key=lambda each: each.length)
        if short.unit in _OF_MONTHS:
            fits = short.size == 1 and long.unit in _OF_MONTHS[: _OF_MONTHS.index(short.unit) + 1]
        else:
            fits = DAY % short.length == 0 and long.length % short.length == 0
        return self == other or (fits and self.zone == other.zone)


@dataclass(frozen=True)
class Time:
    """A date that was made from the date `of` a document."""

    of: object
    period: float | None = 0
    """How much later than this date a document's own can be. None if nothing bounds that."""
    lead: float = 0
    """How much earlier it can be."""
    slice: Slice | None = None


@dataclass(frozen=True)
class Text:
    """A date as text. `sample` is what the same expressions make of one known date."""

    time: Time
    sample: str
    zone: object


def written(format: str) -> str:
    """The sample date in a format of `$dateToString`."""
    return re.sub("%.", lambda found: _SAMPLE.get(found[0], found[0]), format)


def truncated(time: Time, slice: Slice, *, is_by_name: bool = False) -> Time:
    """The start of the period that a time is in. `is_by_name` if an hour that repeats counts as one."""
    if slice.length <= LONGEST["millisecond"] and not (is_by_name and slice.clock_change):
        return time
    longest = slice.length + (slice.clock_change if is_by_name or slice.length > HOUR else 0)
    return replace(widened(time, Time(time.of, longest, 0, slice)), lead=time.lead + slice.lead)


@cache
def _repeats_midnight(name: str) -> bool:
    """Whether a zone's clocks go back across midnight in a sample year. An unknown zone's may."""
    if name not in available_timezones():
        return True
    zone = ZoneInfo(name)
    midnights = (datetime(2026, 1, 1, tzinfo=zone) + timedelta(days) for days in range(365))
    return any(each.timestamp() < each.replace(fold=1).timestamp() for each in midnights)


def widened(time: Time, by: Time) -> Time:
    """A time that stands for all documents which share the period `by`."""
    if time.period is None or by.period is None:
        return replace(time, period=None)
    if time.slice and by.slice and time.slice.nests_with(by.slice):
        longer = max(time.slice, by.slice, key=lambda each: each.length)
        return replace(time, period=max(time.period, by.period), slice=longer)
    return replace(time, period=time.period + by.period, slice=None if time.period else by.slice)


def shifted(time: Time, unit: str, amount: float) -> Time:
    """As by `$dateAdd`."""
    shortest = LONGEST[unit] - (3 * DAY if unit in _OF_MONTHS else 0)
    least, most = sorted((amount * shortest, amount * LONGEST[unit]))
    period = None if time.period is None else max(time.period - least, 0)
    return Time(
        time.of, period, max(time.lead + most, 0), time.slice if unit in ("day", *_OF_MONTHS) else None
    )


def read(text: Text, zone: object) -> Time | None:
    """The date that a text gives if it is read in a zone, or None if it does not give its period's start."""
    if not re.match(DATE_AS_TEXT, text.sample):
        return None
    try:
        date = datetime.fromisoformat(text.sample + "-01" * (len(text.sample) == len("2025-11")))
    except ValueError:
        return None
    unit = next((unit for unit, start in _STARTS.items() if start == date.replace(tzinfo=None)), None)
    if unit is None:
        return None
    time = truncated(text.time, Slice(unit, 1, text.zone), is_by_name=True)
    if (offset := date.utcoffset()) is not None:
        zone = {0: UTC, _SAMPLE_OFFSET: text.zone}.get(offset.total_seconds())
    return time if zone == text.zone else in_any_zone(time)


def in_any_zone(time: Time) -> Time:
    """A local time that is taken for one in another zone."""
    period = None if time.period is None else time.period + _FARTHEST_WEST
    return Time(time.of, period, time.lead + _FARTHEST_EAST)
