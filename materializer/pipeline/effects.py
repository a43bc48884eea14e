"""What one stage does to the fields of a document, from the table in `kinds.py` and the stage's argument."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from materializer.pipeline.expressions import (
    LOGICAL,
    WHOLE,
    expressions,
    flag,
    is_exclusion,
    is_object,
    references,
)
from materializer.pipeline.stages import (
    REPLACERS,
    Path,
    Stage,
    kind_of,
    new_root,
    parts,
    path_of,
    unwound_path,
)

SHAPE = "\0"
"""Ends a path of which only the length or the place matters, and not the content. No field has this name."""
_READING_ALL = ("$redact", "$geoNear", "$facet")
"""The table cannot name what these read: every embedded document, an indexed field, or what branches do."""


def paths_read(stage: Stage) -> set[Path]:
    """The paths that the stage itself looks at in a document, leaving aside what it only passes on."""
    (name, spec), kind = parts(stage), kind_of(stage)
    if name in _READING_ALL:
        return {WHOLE}
    if name == "$match":
        return set(_query_paths(spec))
    if name == "$unwind":
        return {(*unwound_path(stage), SHAPE)}
    return references(expressions(stage)) | set(map(path_of, kind.reads(spec)))


def fields_set(stage: Stage) -> Mapping[str, Any]:
    """The fields that the stage gives a value, by their dotted names, each with its expression."""
    name, spec = parts(stage)
    if name == "$project":
        return {} if is_exclusion(spec) else {f: value for f, value in spec.items() if flag(value) is None}
    if name in REPLACERS and is_object(root := new_root(stage)):
        return dict(root)
    return kind_of(stage).sets(spec)


def fields_removed(stage: Stage) -> list[str]:
    """The dotted names of the fields that the stage may remove, in whole or in part, or unwinds."""
    name, spec = parts(stage)
    if name == "$project":
        excludes = is_exclusion(spec)
        return [
            field for field, value in spec.items() if flag(value) is False or (excludes and is_object(value))
        ]
    return list(kind_of(stage).removes(spec))


def fields_included(stage: Stage) -> set[str] | None:
    """The top-level fields of which something can pass through the stage unread, or None for all."""
    name, spec = parts(stage)
    if name == "$project" and not is_exclusion(spec):
        named = {top_of(field) for field, value in spec.items() if flag(value) or is_nested(field, value)}
        return named | ({"_id"} if "_id" not in spec else set())
    return set() if kind_of(stage).replaces else None


def fields_touched(stage: Stage) -> set[str]:
    """The top-level fields that the stage sets or removes, or of which it changes or keeps only a part."""
    name, spec = parts(stage)
    in_part = [field for field in spec if "." in field] if name == "$project" else []
    return set(map(top_of, [*fields_set(stage), *fields_removed(stage), *in_part]))


def passing(stage: Stage, fields: Iterable[str]) -> list[str]:
    """Those of these top-level fields of a document that come out of the stage as they went in."""
    included, touched = fields_included(stage), fields_touched(stage)
    return [field for field in fields if (included is None or field in included) and field not in touched]


def discarded(stage: Stage, fields: Iterable[str]) -> list[str]:
    """Those of these top-level fields of which nothing comes out of the stage, but for what it reads."""
    name, spec = parts(stage)
    if (included := fields_included(stage)) is not None:
        return [field for field in fields if field not in included]
    gone = {field for field, value in fields_set(stage).items() if not is_nested(field, value)}
    if name != "$unwind":
        gone |= {field for field in fields_removed(stage) if name != "$project" or not is_object(spec[field])}
    return [field for field in fields if field in gone]


def meets_other_documents(stage: Stage) -> bool:
    """Whether a field's name, in this stage or after it, may be of a document that no earlier stage gave."""
    kind = kind_of(stage)
    adds_its_own = kind.multiplies and not kind.is_row_local
    return adds_its_own or "restrictSearchWithMatch" in stage.get("$graphLookup", ())


def is_nested(field: str, value: Any) -> bool:
    """Whether an entry of a projection changes the inside of an existing field, rather than replacing it."""
    return "." in field or is_object(value)


def top_of(dotted: str) -> str:
    return dotted.partition(".")[0]


def _query_paths(query: Any) -> Iterator[Path]:
    for name, value in query.items() if isinstance(query, dict) else ():
        if name in LOGICAL and isinstance(value, list):
            for part in value:
                yield from _query_paths(part)
        elif name == "$expr":
            yield from references(value)
        elif name != "$comment":
            yield WHOLE if name.startswith("$") else path_of(name)
