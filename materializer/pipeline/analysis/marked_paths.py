"""Where certain marked fields of a document end up in the value of an expression. Arrays add no level.

>>> paths_in({"one": {"$first": "$joined"}}, {"CURRENT": {("joined", "_seq")}})
{('one', '_seq')}
"""

from collections.abc import Mapping
from typing import Any

from materializer.pipeline.expressions import is_object, references, variables_in
from materializer.pipeline.stages import Path, path_of

ANYWHERE = "\0"
"""Ends a path below which marked fields may lie at any depth. No field has this name."""

_OF_ALL_OPERANDS = frozenset(
    """$first $last $min $max $arrayElemAt $slice $reverseArray $concatArrays $ifNull $cond $mergeObjects
    $push $addToSet""".split()
)
_OF_NAMED_OPERANDS = {
    **dict.fromkeys(("$filter", "$sortArray", "$firstN", "$lastN", "$minN", "$maxN"), ("input",)),
    **dict.fromkeys(("$top", "$bottom", "$topN", "$bottomN"), ("output",)),
    "$cond": ("then", "else"),
}
"""The result of these operators has what those operands have, at the same paths."""


def paths_in(expression: Any, variables: Mapping[str, set[Path]]) -> set[Path]:
    """`variables` has the marked paths of each, and the document's as `CURRENT`. A field that is read by its
    own name gives a plain value."""
    if isinstance(expression, str) and expression.startswith("$"):
        name, *path = path_of(expression[2:] if expression.startswith("$$") else f"CURRENT.{expression[1:]}")
        return _below(variables.get(name, set()), tuple(path))
    if isinstance(expression, list):
        return set().union(*(paths_in(item, variables) for item in expression))
    if is_object(expression):
        return {
            (*path_of(name), *at) for name, item in expression.items() for at in paths_in(item, variables)
        }
    if not isinstance(expression, dict):
        return set()
    [(name, spec)] = expression.items() if len(expression) == 1 else [("", None)]
    if name == "$let" and isinstance(spec, dict) and isinstance(spec.get("vars"), dict):
        bound = {each: paths_in(value, variables) for each, value in spec["vars"].items()}
        return paths_in(spec.get("in"), {**variables, **bound})
    if name == "$map" and isinstance(spec, dict):
        element = {str(spec.get("as", "this")): paths_in(spec.get("input"), variables)}
        return paths_in(spec.get("in"), {**variables, **element})
    if name in _OF_NAMED_OPERANDS and isinstance(spec, dict):
        return paths_in([spec.get(each) for each in _OF_NAMED_OPERANDS[name]], variables)
    if name in _OF_ALL_OPERANDS:
        return paths_in(spec, variables)
    read = [_below(variables["CURRENT"], path) for path in references(expression)]
    read += [variables.get(each[2:], set()) for each in variables_in(expression)]
    return {(ANYWHERE,)} if any(read) else set()


def _below(marked: set[Path], path: Path) -> set[Path]:
    if any(each[-1] == ANYWHERE and path[: len(each) - 1] == each[:-1] for each in marked):
        return {(ANYWHERE,)}
    return {each[len(path) :] for each in marked if each[: len(path)] == path and each != path}
