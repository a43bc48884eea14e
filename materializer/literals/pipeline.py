"""A view's `pipeline`, or a filter, given as text."""

import json
from typing import Any

from materializer.literals.javascript.script import parse_script
from materializer.literals.limits import MAX_CHARACTERS
from materializer.literals.text import Literal, Place

_NAME = "pipeline"


def parse_pipeline(text: str, *, moments: bool = False) -> list[Any]:
    """The stages in `text`, which is Extended JSON or mongosh literals. Raises ViewError with the place."""
    found = parse_script(text, _NAME, json=is_json(text), moments=moments)
    match found:
        case [Literal(value=list(stages))]:
            return stages
    place = found[-1].place if found else Place(_NAME)
    raise place.refuse(
        "The text is not one array of stages.", "Write only the array: [{$match: {...}}, ...]."
    )


def parse_filter(text: str) -> dict[str, Any]:
    """The query in `text`, which is written as a pipeline is."""
    if "".join(text.split()) == "{}":  # JavaScript reads that as a block
        return {}
    found = parse_script(text, "filter", json=is_json(text), moments=False)
    match found:
        case [Literal(value=dict(query))]:
            return query
    place = found[-1].place if found else Place("filter")
    raise place.refuse("The text is not one query.", 'Write only the document: {"_id.user": 42}.')


def is_json(text: str) -> bool:
    """JSON is also JavaScript, but the two give 1.0 and 3000000000 different BSON types."""
    try:
        json.loads(text[: 2 * MAX_CHARACTERS].removeprefix("\ufeff"))
    except (ValueError, RecursionError):
        return False
    return True
