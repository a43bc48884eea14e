"""What can be done with a `$group`."""

from typing import Any

from materializer.pipeline.expressions import field_path, is_object, operators
from materializer.pipeline.origin import Origin, origin
from materializer.pipeline.stages import Pipeline, all_stages
from materializer.planner.operators import ADDITIVE
from materializer.planner.plan import Group

_SPELLING = frozenset(
    "$toString $convert $toLower $toUpper $substr $substrBytes $substrCP $strcasecmp".split()
)


def plan_group(head: Pipeline, spec: dict[str, Any], later: Pipeline) -> Group:
    key = spec["_id"]
    names = tuple(key) if is_object(key) and key else None
    components = tuple(key.values()) if names else (key,)
    used_later = set().union(*map(operators, all_stages(later)))
    return Group(
        spec=spec,
        components=components,
        names=names,
        origins=tuple(_in_source(head, component) for component in components),
        # Stored state cannot tell whether the key 5 is still an int once its documents have changed.
        additive=not_additive(spec) is None and "$type" not in used_later,
        spelled=bool(used_later & _SPELLING),
    )


def not_additive(spec: dict[str, Any]) -> str | None:
    """The first accumulator that needs all the documents of its group."""
    for field, accumulator in spec.items():
        if field == "_id":
            continue
        if not isinstance(accumulator, dict) or len(accumulator) != 1:
            return field
        [(name, argument)] = accumulator.items()
        if name not in ADDITIVE or isinstance(argument, list):
            return str(name)
    return None


def _in_source(head: Pipeline, component: Any) -> Origin | None:
    found = origin(head, field_path(component) or ())
    return found if found and found.lookup is None else None
