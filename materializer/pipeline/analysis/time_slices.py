"""Finding the slices of time that a `$group` never mixes."""

import re
from collections.abc import Iterator
from typing import Any

from materializer.pipeline.expressions import is_object

SHORTER_THAN_A_DAY = ("millisecond", "second", "minute", "hour")
REPEATED_MS = 3 * 3_600_000
"""How long before its `$dateTrunc` a local day can begin. Where midnight repeats, that gives the second."""

_PARTS = {"$year": "%Y", "$month": "%m", "$dayOfMonth": "%d", "$hour": "%H"}
_UNITS = {"%Y": "year", "%m": "month", "%d": "day", "%H": "hour"}


def time_slice(key: Any, time: str) -> dict[str, Any] | None:
    """The arguments of a `$dateTrunc` that gives one value for all times in a group, if there are any."""
    parts: dict[str | None, set[str]] = {}
    for name, arguments in _calls(key):
        spec = arguments if is_object(arguments) else {"date": arguments}
        options = {option: value for option, value in spec.items() if option != "date"}
        if spec.get("date") not in (time, [time]) or not all(map(_is_constant, options.values())):
            continue
        if name == "$dateTrunc":
            return options
        spelled = str(options.get("format", "%Y%m%d%H")) if name == "$dateToString" else _PARTS.get(name, "")
        parts.setdefault(options.get("timezone"), set()).update(re.findall("%.", spelled))
    for zone, found in parts.items():
        known = next((place for place, part in enumerate(_UNITS) if part not in found), len(_UNITS))
        if known := min(known, 3) if zone else known:  # where clocks go back, two hours have one name
            return {"unit": list(_UNITS.values())[known - 1], **({"timezone": zone} if zone else {})}
    return None


def _calls(key: Any) -> Iterator[tuple[str, Any]]:
    if is_object(key):
        for part in key.values():
            yield from _calls(part)
    elif isinstance(key, dict):
        yield from key.items()


def _is_constant(value: Any) -> bool:
    return isinstance(value, int) or (isinstance(value, str) and not value.startswith("$"))
