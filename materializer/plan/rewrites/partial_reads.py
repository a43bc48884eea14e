"""A `$group`'s array that is read only through `$size` or `$slice` is replaced by that, straight after it.

Accumulate then sees that it needs only a count for a set, and only the first few members for a `$push`.

>>> users = {"$group": {"_id": "$day", "users": {"$addToSet": "$user"}}}
>>> hoist_partial_reads([users, {"$project": {"n": {"$size": "$users"}}}])[1:]
[{'$set': {'users': {'$size': '$users'}}}, {'$project': {'n': '$users'}}]
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from more_itertools import all_equal

from materializer.pipeline.effects import discarded, meets_other_documents, passing, paths_read
from materializer.pipeline.expressions import WHOLE, map_expressions
from materializer.pipeline.stages import Pipeline, Stage, name_of
from materializer.plan.rewrites.stable_arrays import sorting_after


def hoist_partial_reads(pipeline: Pipeline) -> Pipeline:
    stages = list(pipeline)
    for index in reversed(range(len(stages))):
        if name_of(stages[index]) == "$group":
            stages[index + 1 :] = _hoisted(stages[index], stages[index + 1 :])
    return stages


def _hoisted(group: Stage, later: Pipeline) -> Pipeline:
    # A stage that orders the groups themselves may stand between the `$group` and the sorting of its sets.
    sorting = [stage for stage in sorting_after(group) if stage in later]
    fields = dict(sorting[0]["$set"]) if sorting else {}
    later = list(later)
    for stage in sorting:
        later.remove(stage)
    is_list = {
        field: "$push" in accumulator
        for field, accumulator in group["$group"].items()
        if field != "_id" and isinstance(accumulator, dict) and accumulator.keys() & {"$addToSet", "$push"}
    }
    reads, ends = _read_in_part(is_list, later)
    for index, stage in enumerate(later[: max(ends.values(), default=0)]):
        present = {field: is_list[field] for field, end in ends.items() if index < end}
        later[index] = map_expressions(stage, partial(_replaced, present, lambda field, read: f"${field}"))
    fields |= reads
    return [*([{"$set": fields}] if fields else []), *later]


def _read_in_part(is_list: dict[str, bool], later: Pipeline) -> tuple[dict[str, Any], dict[str, int]]:
    """Find the arrays that the stages read in only one such way, and then drop.

    Gives that way for each, and the number of stages up to the one that drops it.
    """
    reads: dict[str, list[Any]] = {field: [] for field in is_list}
    ends: dict[str, int] = {}
    present = is_list
    for number, stage in enumerate(later, 1):
        if not present or meets_other_documents(stage):
            break
        masked = map_expressions(
            stage, partial(_replaced, present, lambda field, read: reads[field].append(read))
        )
        read = {path[:1] for path in paths_read(masked)}
        unread = [field for field in present if WHOLE not in read and (field,) not in read]
        ends |= dict.fromkeys(discarded(stage, unread), number)
        present = {field: is_list[field] for field in passing(stage, unread)}
    ends = {field: end for field, end in ends.items() if reads[field] and all_equal(reads[field])}
    return {field: reads[field][0] for field in is_list if field in ends}, ends


def _replaced(is_list: dict[str, bool], by: Callable[[str, Any], Any], expression: Any) -> Any:
    """The expression, with what `by` makes of each partial read of one of these arrays."""
    if isinstance(expression, list):
        return [_replaced(is_list, by, item) for item in expression]
    if not isinstance(expression, dict) or "$literal" in expression:
        return expression
    field, read = _partial_read(expression)
    if is_list.get(field) == ("$slice" in expression):
        return by(field, read)
    return {name: _replaced(is_list, by, item) for name, item in expression.items()}


def _partial_read(expression: dict[str, Any]) -> tuple[str, Any]:
    """The field whose size or end the expression is, with that expression in one spelling."""
    match expression:
        case {"$size": str(array) | [str(array)]} if array.startswith("$"):
            return array[1:], {"$size": array}
        case {"$slice": [str(array), int(count)]} if array.startswith("$"):
            return array[1:], {"$slice": [array, count]}
        case {"$slice": [str(array), 0, int(count)]} if array.startswith("$") and count > 0:
            return array[1:], {"$slice": [array, count]}
    return "", None
