"""Extended JSON's wrappers, such as {"$oid": "..."}, to BSON values.

`json_util.object_hook` does not fit a pipeline: it takes the query operator $regex for a legacy wrapper and
drops its siblings, reorders {$ref, $id}, and accepts numbers that BSON cannot hold.
"""

from collections.abc import Callable
from typing import Any

from bson import Code, Int64, MaxKey, MinKey, Timestamp

from materializer.literals import scalars
from materializer.literals.text import Refusal


def unwrap(document: dict[str, Any]) -> Any:
    """The value that `document` stands for: itself, unless it is a wrapper."""
    key = next((key for key in document if key in _WRAPPERS), None)
    if key is None:
        return document
    convert, example = _WRAPPERS[key]
    try:
        if document.keys() == {"$binary", "$type"}:
            return _binary({"base64": document["$binary"], "subType": document["$type"]})
        return convert(*_fields(document, key))
    except scalars.BAD_ARGUMENT:
        raise Refusal(f"This {key} is not valid.", f'Write it like {{"{key}": {example}}}.') from None


def _fields(value: Any, *names: str) -> list[Any]:
    if not isinstance(value, dict) or value.keys() != set(names):
        raise ValueError("other fields")
    return [value[name] for name in names]


def _binary(value: Any) -> bytes:
    subtype, encoded = _fields(value, "subType", "base64")
    return scalars.binary(int(str(subtype), 16), encoded)


def _marker(result: Any) -> Callable[[Any], Any]:
    def convert(value: Any) -> Any:
        if value != 1:
            raise ValueError("not 1")
        return result

    return convert


_WRAPPERS: dict[str, tuple[Callable[..., Any], str]] = {
    "$oid": (scalars.object_id, '"65a1b2c3d4e5f60718293a4b"'),
    "$date": (scalars.date, '"2025-01-31T12:00:00Z"'),
    "$numberInt": (lambda value: scalars.whole(value, 32), '"5"'),
    "$numberLong": (lambda value: Int64(scalars.whole(value)), '"5"'),
    "$numberDouble": (lambda value: float(str(value)), '"1.5"'),
    "$numberDecimal": (scalars.decimal, '"9.99"'),
    "$uuid": (scalars.uuid, '"3b241101-e2bb-4255-8caf-4136c566a962"'),
    "$binary": (_binary, '{"base64": "AQI=", "subType": "00"}'),
    "$regularExpression": (
        lambda value: scalars.regex(*_fields(value, "pattern", "options")),
        '{"pattern": "^a", "options": "i"}',
    ),
    "$timestamp": (
        lambda value: Timestamp(*map(scalars.whole, _fields(value, "t", "i"))),
        '{"t": 1700000000, "i": 1}',
    ),
    "$symbol": (scalars.text, '"text"'),
    "$code": (lambda value: Code(scalars.text(value)), '"text"'),
    "$minKey": (_marker(MinKey()), "1"),
    "$maxKey": (_marker(MaxKey()), "1"),
    "$undefined": (_marker(None), "true"),
}
