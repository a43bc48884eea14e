"""Evaluating a condition that can fail only where the other conditions leave the answer open.

The server merges filters and orders their conditions as its query plan suits, so a step's own filter on
`_id` can move a division ahead of the test for zero. It cannot move a filter on a computed field ahead of
the stage that computes it, and it moves every other filter ahead of that stage if it can.

>>> share = {"$gt": [{"$divide": [10, "$v"]}, 1]}
>>> for stage in guards_first([{"$match": {"$expr": share, "v": {"$gt": 0}}}]):
...     print(str(stage).replace(HOLDS, "holds"))
{'$match': {'$and': [{'v': {'$gt': 0}}]}}
{'$set': {'holds': {'$and': [{'$gt': [{'$divide': [10, '$v']}, 1]}]}}}
{'$match': {'holds': True}}
{'$unset': 'holds'}

The engine does this to each command, after planning, which needs to see the conditions as they were written.
"""

from typing import Any

from materializer.pipeline.conditions import can_fail, conjuncts
from materializer.pipeline.expressions import LOGICAL, operators
from materializer.pipeline.stages import Pipeline, Stage, is_flat, map_subpipelines, must_be_first
from materializer.pipeline.tags import TAG, untagged

HOLDS = f"{TAG}_holds"
_TAKEN_APART = frozenset({"$expr", "$jsonSchema", "$sampleRate"})
"""The conditions that can fail, see the whole document, or give another answer when they are asked again."""


class InAnyOrder(dict[str, Any]):
    """A `$match` that is left to the server, because its speed matters and it may fail in vain."""


def guards_first(pipeline: Pipeline) -> Pipeline:
    if not is_flat(pipeline):
        pipeline = [map_subpipelines(stage, guards_first) for stage in pipeline]
    return [each for stage in pipeline for each in (_in_order(stage) if "$match" in stage else [stage])]


def _in_order(stage: Stage) -> Pipeline:
    if isinstance(stage, InAnyOrder) or not can_fail(stage["$match"]) or must_be_first(stage):
        return [stage]
    conditions = list(conjuncts(stage["$match"]))
    guards = [each for each in conditions if not can_fail(each)]
    asides: list[Stage] = []
    holds = {"$and": [_as_expression(each, asides) for each in conditions if can_fail(each)]}
    return [
        *([{"$match": {"$and": guards}}] if guards else []),
        *asides,
        {"$set": {HOLDS: holds}},
        {"$match": {HOLDS: True}},
        {"$unset": HOLDS},
    ]


def _as_expression(query: Any, asides: list[Stage]) -> Any:
    """An expression that holds where the query does. It reads what the stages added to `asides` set."""
    match list(query.items()):
        case [("$expr", expression)]:
            return untagged(expression, HOLDS)
        case [("$sampleRate", rate)]:
            return {"$lt": [{"$rand": {}}, rate]}
        case [("$jsonSchema", schema)]:
            # A schema can tell that a document has one field more, so it is given a copy without.
            asides.append({"$set": {f"{HOLDS}.document": untagged("$$ROOT", HOLDS)}})
            nested = {"properties": {HOLDS: {"properties": {"document": schema}}}}
            return _answer({"$jsonSchema": nested}, asides)
    if not operators({"$match": query}) & _TAKEN_APART:
        return _answer(query, asides)
    operator, members = ("$and", conjuncts(query)) if len(query) > 1 else next(iter(query.items()))
    if operator not in LOGICAL:
        return _answer(query, asides)
    ordered = [_as_expression(member, asides) for member in sorted(members, key=can_fail)]
    return {"$not": {"$or": ordered}} if operator == "$nor" else {operator: ordered}


def _answer(query: Any, asides: list[Stage]) -> str:
    """The field that tells whether the query holds, once the stages that this adds to `asides` have run.

    Only a `$match` can evaluate a query, and a `$facet` allows no `$documents` on which to run one aside.
    So each document is doubled, with one answer in each copy, and the copy with the right answer passes.
    """
    field = f"{HOLDS}.query{len(asides)}"
    is_right = {"$or": [{field: True, "$and": [query]}, {field: False, "$nor": [query]}]}
    asides += [{"$set": {field: [True, False]}}, {"$unwind": f"${field}"}, {"$match": is_right}]
    return f"${field}"
