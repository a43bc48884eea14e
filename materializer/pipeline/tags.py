"""Carrying a hidden field, the *tag*, through row-local stages, which neither see it nor lose it.

The tag tells which key a document came from, and what an earlier `$sort` ordered it by.
"""

from typing import Any

from materializer.pipeline.expressions import is_exclusion, map_expressions, map_texts, operators
from materializer.pipeline.stages import REPLACERS, Pipeline, Stage, new_root, parts

TAG = "__materializer_7c1f09e3"
"""The digits keep it apart from any name that an application gives a field."""
TAGGED_KEY = f"${TAG}.k"
UNTAGGED = {"$unsetField": {"field": TAG, "input": "$$ROOT"}}
"""The document as the user's stages would see it."""


def untagged(expression: Any, hidden: str = TAG) -> Any:
    """Rewrite an expression so that it cannot see the tag, or another hidden field."""
    whole = {"$unsetField": {"field": hidden, "input": "$$ROOT"}}
    return map_texts(expression, lambda text: whole if text in ("$$ROOT", "$$CURRENT") else text)


def carrying(stage: Stage, hidden: str = TAG) -> Pipeline:
    """Give stages that do to a tagged document what this row-local stage does to a plain one."""
    if parts(stage)[0] == "$redact" or "$jsonSchema" in operators(stage):
        return alone(stage, hidden)
    stage = map_expressions(stage, lambda expression: untagged(expression, hidden))
    name, spec = parts(stage)
    if name in REPLACERS:
        return [with_tag(new_root(stage), hidden=hidden)]
    if name == "$project" and not is_exclusion(spec):
        return [{name: {**spec, hidden: 1}}]
    return [stage]


def alone(stage: Stage, hidden: str = TAG) -> Pipeline:
    """Slow, but right for any stage: run it on each document alone, in a sub-pipeline."""
    out = f"{hidden}_out"
    on_its_own = {
        "let": {"it": untagged("$$ROOT", hidden)},
        "pipeline": [{"$documents": ["$$it"]}, stage],
        "as": out,
    }
    return [{"$lookup": on_its_own}, {"$unwind": f"${out}"}, with_tag(f"${out}", hidden=hidden)]


def with_tag(root: Any, tag: Any = None, *, hidden: str = TAG) -> Stage:
    return {"$replaceWith": {"$setField": {"field": hidden, "input": root, "value": tag or f"${hidden}"}}}
