"""Giving `$$CURRENT` one meaning, and the clock and literals one name, so that no analysis needs another.

>>> name_current([{"$set": {"n": {"$let": {"vars": {"CURRENT": "$item"}, "in": "$price"}}}}])
[{'$set': {'n': {'$let': {'vars': {'materializer_current': '$item'}, 'in': '$$materializer_current.price'}}}}]
>>> name_clock([{"$set": {"at": {"$currentDate": {}}}}])
[{'$set': {'at': '$$NOW'}}]
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from materializer.pipeline.expressions import BODIES, bound_by, map_expressions
from materializer.pipeline.stages import Pipeline, map_subpipelines

_NAME = "materializer_current"


def name_current(pipeline: Pipeline) -> Pipeline:
    """Where an expression binds `CURRENT`, which changes what `"$price"` means, bind another variable."""
    return _everywhere(pipeline, lambda expression: _renamed(expression, is_rebound=False))


def name_clock(pipeline: Pipeline) -> Pipeline:
    """A view has one present, its `as_of`, so `$currentDate` is `$$NOW`."""
    return _everywhere(pipeline, partial(_respelled, "$currentDate", lambda _: "$$NOW"))


def name_literals(pipeline: Pipeline) -> Pipeline:
    """The server also takes `$const` for `$literal`, and prints it in `explain`."""
    return _everywhere(pipeline, partial(_respelled, "$const", lambda value: {"$literal": value}))


def _everywhere(pipeline: Pipeline, change: Callable[[Any], Any]) -> Pipeline:
    return [
        map_subpipelines(map_expressions(stage, change), lambda inner: _everywhere(inner, change))
        for stage in pipeline
    ]


def _respelled(operator: str, spelling: Callable[[Any], Any], expression: Any) -> Any:
    """The expression, with each call of an operator replaced by what `spelling` makes of its argument."""
    if isinstance(expression, list):
        return [_respelled(operator, spelling, item) for item in expression]
    if not isinstance(expression, dict) or "$literal" in expression:
        return expression
    if list(expression) == [operator]:
        return spelling(expression[operator])
    return {name: _respelled(operator, spelling, item) for name, item in expression.items()}


def _renamed(expression: Any, *, is_rebound: bool) -> Any:
    if isinstance(expression, str):
        return _through_variable(expression) if is_rebound else expression
    if isinstance(expression, list):
        return [_renamed(item, is_rebound=is_rebound) for item in expression]
    if not isinstance(expression, dict) or "$literal" in expression:
        return expression
    if is_rebound and "$getField" in expression and not _has_input(field := expression["$getField"]):
        expression = {"$getField": {"field": field, "input": "$$CURRENT"}}
    return {
        name: _bound(name, spec, is_rebound) if _binds(name, spec) else _renamed(spec, is_rebound=is_rebound)
        for name, spec in expression.items()
    }


def _binds(operator: str, spec: Any) -> bool:
    return operator in BODIES and isinstance(spec, dict) and "CURRENT" in bound_by(operator, spec)


def _bound(operator: str, spec: dict[str, Any], is_rebound: bool) -> dict[str, Any]:
    inner = {
        name: _renamed(item, is_rebound=is_rebound or name == BODIES[operator]) for name, item in spec.items()
    }
    if operator != "$let":
        return inner | {name: _NAME for name in ("as", "valueAs") if spec.get(name) == "CURRENT"}
    return {
        **inner,
        "vars": {_NAME if name == "CURRENT" else name: each for name, each in inner["vars"].items()},
    }


def _has_input(spec: Any) -> bool:
    return isinstance(spec, dict) and "input" in spec


def _through_variable(text: str) -> str:
    if text.partition(".")[0] == "$$CURRENT":
        return f"$${_NAME}{text.removeprefix('$$CURRENT')}"
    return f"$${_NAME}.{text[1:]}" if text.startswith("$") and not text.startswith("$$") else text
