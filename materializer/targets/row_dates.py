"""The dates of rows: reading one in a row, and reading and writing one as people do.

All times here are milliseconds since 1970.
"""

import re
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from zoneinfo import ZoneInfo

from materializer.operators.freeze import DATE_AS_TEXT
from materializer.pipeline.stages import path_of
from materializer.plan import Dating
from materializer.plan.periods import Text, Time
from storage.values import raw
from storage.values.raw import Encoded, Tagged

DAY = 86_400_000

_MONTH, _WHOLE_DAY = len("2025-01"), len("2025-01-31")
_OFFSET = re.compile(r"([+-])([0-9]{2}):?([0-9]{2})?")
_EPOCH, _MILLISECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(milliseconds=1)
_FIRST, _LAST = ((datetime(year, 1, 3, tzinfo=UTC) - _EPOCH) // _MILLISECOND for year in (1, 9999))


def value_at(row: Encoded, field: str) -> Tagged | None:
    """The value under a path, or null if one of the path's documents is."""
    value: Tagged | None = raw.embedded(row)
    for name in path_of(field):
        if value is None or raw.kind_of(value) == raw.NULL:
            break
        value = (
            raw.fields(raw.inner(value)).get(name.encode()) if raw.kind_of(value) == raw.DOCUMENT else None
        )
    return value


def date_of(value: Tagged | None, zone: str | None) -> float | None:
    """The moment of a date, or of a text such as 2025-01-31. A text with no offset is in the zone, or UTC."""
    if value is not None and raw.kind_of(value) == raw.DATE:
        return raw.integer(value)
    moment = _parsed(raw.text(value), zone) if value and raw.kind_of(value) == raw.TEXT else None
    return None if moment is None else _milliseconds(moment)


def unlike(value: Tagged, dating: Dating) -> str | None:
    """Say how a value differs from every date that the pipeline gives, if it is known to."""
    form, kind = dating.form, raw.kind_of(value)
    if isinstance(form, Text) and kind == raw.DATE:
        return "a date, where the pipeline gives a text"
    if isinstance(form, Text) and kind == raw.TEXT and len(raw.text(value)) != len(form.sample):
        return f"a text of another form than the pipeline's, such as {form.sample!r}"
    if isinstance(form, Time) and kind == raw.TEXT:
        return "a text, where the pipeline gives a date"
    if not (isinstance(form, Time) and kind == raw.DATE and form.slice and isinstance(form.slice.zone, str)):
        return None
    local, just_before = (
        as_datetime(raw.integer(value) - n).astimezone(_zone(dating.calendar)) for n in (0, 1)
    )
    begins_a_day = local.time() == datetime.min.time() or local.date() != just_before.date()
    if form.slice.unit in ("day", "week", "month", "quarter", "year") and not begins_a_day:
        return f"a time that begins no day in {form.slice.zone}, as the pipeline's do"
    return None


def bound_of(given: date | str, zone: str | None, *, is_end: bool) -> float | None:
    """The start or the last moment of a month or a day, or else the very moment. None if it is no date.

    A `datetime` with no zone is in UTC, as it is for the driver.
    """
    if isinstance(given, datetime):
        return _milliseconds(given.replace(tzinfo=given.tzinfo or UTC))
    text = str(given).strip()
    if (start := _parsed(text, zone)) is None:
        return None
    if not is_end or len(text) > _WHOLE_DAY or start.year == date.max.year:
        return _milliseconds(start)
    is_month = len(text) == _MONTH
    following = (start + timedelta(days=31)).replace(day=1) if is_month else start + timedelta(days=1)
    return _milliseconds(following) - 1


def as_datetime(time: float) -> datetime:
    """In UTC, and within the years that Python has."""
    return _EPOCH + min(max(time, _FIRST), _LAST) * _MILLISECOND


def spelled(time: float, dating: Dating | None) -> str:
    """A row's date as `refresh --from` takes it: the day if rows are at least that long, else the moment."""
    moment = as_datetime(time)
    local = moment.astimezone(_zone(dating.calendar if dating else None))
    if dating and 1000 * (dating.period or 0) >= DAY and local.time() == datetime.min.time():
        return local.date().isoformat()
    text = moment.isoformat(timespec="milliseconds" if moment.microsecond else "seconds")
    return text.replace("+00:00", "Z")


def _parsed(text: str, zone: str | None) -> datetime | None:
    if not re.match(DATE_AS_TEXT, text):
        return None
    try:
        moment = datetime.fromisoformat(f"{text}-01" if len(text) == _MONTH else text)
    except ValueError:
        return None
    return moment.replace(tzinfo=moment.tzinfo or _zone(zone))


def _milliseconds(moment: datetime) -> int:
    return (moment - _EPOCH) // _MILLISECOND


@lru_cache
def _zone(name: str | None) -> tzinfo:
    """A time zone as a pipeline names it: by its place, or by an offset such as +05:30."""
    if offset := _OFFSET.fullmatch(name or ""):
        sign, hours, minutes = offset.groups("0")
        return timezone(timedelta(hours=int(sign + hours), minutes=int(sign + minutes)))
    return UTC if name is None else ZoneInfo(name)
