"""A final `$sort`, which changes no row but gives the default order of `find`."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from materializer.pipeline.analysis.origin import origin
from materializer.pipeline.effects import fields_set
from materializer.pipeline.expressions import field_path, flag
from materializer.pipeline.stages import Path, Pipeline, kind_of, name_of, parts, path_of

_NAMES_FOLLOWED = 8


def without_sorts(pipeline: Pipeline) -> Pipeline:
    return [stage for stage in pipeline if name_of(stage) != "$sort"]


def last_order(pipeline: Pipeline) -> tuple[tuple[str, int], ...]:
    """The keys of the last `$sort`, under the names that they have in the rows, as far as they survive."""
    return _surviving(*_last_sort(pipeline))


def lost_sort_field(pipeline: Pipeline) -> str | None:
    """The first field of the last `$sort` that the rows do not have, if there is one."""
    sort, later = _last_sort(pipeline)
    return next(islice(sort, len(_surviving(sort, later)), None), None)


def option_that_clients_lack(collation: Mapping[str, Any] | None) -> str | None:
    """The option, if any, under which JavaScript's `Intl.Collator` would order texts unlike the server."""
    if not collation or collation["locale"] == "simple":
        return None
    locale, strength = collation["locale"].partition("@")[0], collation.get("strength", 3)
    is_backwards_by_default = locale == "fr_CA"
    is_shifted = collation.get("alternate", "shifted" if locale == "th" else None) == "shifted"
    if strength != 1 and collation.get("backwards", is_backwards_by_default) != is_backwards_by_default:
        return "backwards"
    if is_shifted and collation.get("maxVariable") == "space":
        return "maxVariable"
    # Only ignored punctuation and Japanese kana differ at the fourth level.
    return "strength" if strength in (4, 5) and (is_shifted or locale == "ja") else None


def _last_sort(pipeline: Pipeline) -> tuple[dict[str, Any], Pipeline]:
    """The `$sort` whose order the result has, which is empty if there is none, and the stages after it."""
    for index in reversed(range(len(pipeline))):
        name, spec = parts(pipeline[index])
        if name == "$sort":
            return spec, pipeline[index + 1 :]
        if not kind_of(pipeline[index]).keeps_order or name == "$unionWith":
            break
    return {}, []


def _surviving(sort: dict[str, Any], later: Pipeline) -> tuple[tuple[str, int], ...]:
    keys = []
    for field, direction in sort.items():
        renamed = _name_in_rows(path_of(field), later)
        if renamed is None or not flag(direction):
            break
        keys.append((".".join(renamed), 1 if direction == 1 else -1))
    return tuple(keys)


def _name_in_rows(path: Path, later: Pipeline) -> Path | None:
    """Follow the value through the stages, under its own name and those that they copy it to."""
    names = [path]
    for stage in later:
        sources = ((field, field_path(value)) for field, value in fields_set(stage).items())
        copies = (
            (field, *name[len(source) :])
            for field, source in sources
            for name in names
            if source and name[: len(source)] == source
        )
        tried = [*islice(copies, _NAMES_FOLLOWED), *names]
        found = ((each, origin([stage], each)) for each in tried)
        names = [each for each, was in found if was and was.is_direct and was.path in names][:_NAMES_FOLLOWED]
    return next(iter(names), None)
