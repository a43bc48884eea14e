"""Breaking ties and ordering groups where a later stage can tell, so that equal input gives equal rows.

>>> stabilise_order([{"$sort": {"score": -1}}, {"$limit": 3}])
[{'$sort': {'score': -1, '_id': 1}}, {'$limit': 3}]
"""

from collections.abc import Sequence
from functools import partial, reduce
from itertools import takewhile
from typing import Any

from materializer.pipeline.analysis.order import RANKED, order_shows
from materializer.pipeline.analysis.origin import keeps
from materializer.pipeline.effects import fields_touched, top_of
from materializer.pipeline.expressions import WHOLE, references
from materializer.pipeline.stages import (
    Pipeline,
    Stage,
    all_stages,
    kind_of,
    map_subpipelines,
    name_of,
    partition_of,
    parts,
    path_of,
    subpipelines,
)
from materializer.pipeline.tags import TAG, untagged

_TIE = f"{TAG}_tie"
_BY_COUNT = {"count": -1}


def stabilise_order(pipeline: Pipeline, key_fields: Sequence[str] = ()) -> Pipeline:
    return _stable(pipeline, key_fields, has_stored_ids=True, is_array=False)


def _stable(
    pipeline: Pipeline,
    key_fields: Sequence[str],
    *,
    has_stored_ids: bool,
    is_array: bool,
    is_joined: bool = False,
) -> Pipeline:
    """`is_array` tells that the output becomes an array, in which its order shows.

    Ties in a joined array stay as they are, since breaking them would keep the join from using an index.
    """
    stages: list[Stage] = []
    is_stored = has_stored_ids
    for index, stage in enumerate(pipeline):
        name, spec = parts(stage)
        later = pipeline[index + 1 :]
        is_stored = is_stored and keeps(pipeline[:index][-1:], ("_id",))
        if kind_of(stage).is_row_local and not subpipelines(stage):
            stages.append(stage)
            continue
        shows = order_shows(later, at_end=is_array)
        if kind_of(stage).merges and not kind_of(stage).replaces and order_shows([stage], at_end=shows):
            if spec.get("sortBy") and _comes_from_ordered_branches(stages):
                stages += _sorting({}, ["_id"], False)  # that order would only break the window's ties
            else:
                stages.append({"$unset": _TIE})  # the server would drop a `$sort` straight before its own
        if name == "$sort" and spec and order_shows(later, at_end=is_array and not (is_stored and is_joined)):
            stages += _sorting(spec, _ties(spec, key_fields, later), is_stored)
        elif name == "$sortByCount" and shows:
            stages += [stage, *_sorting(_BY_COUNT, _ties(_BY_COUNT, key_fields, later), False)]
        elif name == "$bucket" and is_stored and isinstance(spec.get("output"), dict):
            stages.append({name: {**spec, "output": _with_ranked_ties(spec["output"])}})
        elif name == "$group":
            stages.append({name: _with_ranked_ties(spec) if is_stored else spec})
            stages += _sorting({}, ["_id"], False) if shows else ()
        elif shows and partition_of(stage) is not None:
            stages += _by_partition(stage)
        else:
            inside = partial(
                _stable,
                key_fields=(),
                has_stored_ids=is_stored or name != "$facet",
                is_array=shows or name != "$unionWith",
                is_joined=name == "$lookup",
            )
            stages.append(map_subpipelines(stage, inside))
    return stages


def _comes_from_ordered_branches(stages: Pipeline) -> bool:
    """Whether their output is in the order of a `$unionWith`, of which some side may be sorted."""
    last = takewhile(lambda stage: kind_of(stage).keeps_order, reversed(stages))
    return "$unionWith" in map(name_of, last) and "$sort" in map(name_of, all_stages(stages))


def _ties(sort: dict[str, Any], key_fields: Sequence[str], later: Pipeline) -> list[str]:
    fields = [*(field for field in key_fields if keeps(later, path_of(field))), "_id"]
    return [field for field in fields if field not in sort]


def _by_partition(stage: Stage) -> Pipeline:
    """A window stage, followed by the order that the server leaves its documents in."""
    name, spec = parts(stage)
    within = {str(spec.get("field")): 1} if name == "$densify" else spec.get("sortBy") or {}
    partition = {"$mergeObjects": [_as_ordered(stage)]}
    read = {path[:1] for path in (*references(partition), *map(path_of, within))}
    if not read & {WHOLE, *((field,) for field in fields_touched(stage))} or name == "$densify":
        return [stage, {"$set": {_TIE: partition}}, {"$sort": {_TIE: 1, **within}}, {"$unset": _TIE}]
    # The stage changes what it orders by, so that is put aside first.
    aside = {"$mergeObjects": [{"p": partition, "s": {top_of(path): f"${top_of(path)}" for path in within}}]}
    order = {f"{_TIE}.p": 1, **{f"{_TIE}.s.{path}": way for path, way in within.items()}}
    return [{"$set": {_TIE: aside}}, {name: untagged(spec, _TIE)}, {"$sort": order}, {"$unset": _TIE}]


def _as_ordered(stage: Stage) -> dict[str, Any]:
    """A window's partition. Only the `partitionByFields` of a `$fill` keep missing apart from null."""
    document: dict[str, Any] = {}
    for field in stage.get("$fill", {}).get("partitionByFields") or ():
        *parents, last = path_of(field)
        reduce(lambda parent, name: parent.setdefault(name, {}), parents, document)[last] = f"${field}"
    return document or {"k": {"$ifNull": [partition_of(stage), None]}}


def _sorting(spec: dict[str, Any], ties: Sequence[str], has_stored_id: bool) -> Pipeline:
    """A `$sort` fails on two arrays, so fields that may hold one break the tie from inside a document."""
    if not ties or (has_stored_id and list(ties) == ["_id"]):
        return [{"$sort": spec | dict.fromkeys(ties, 1)}]
    values = {f"t{index}": {"$ifNull": [f"${field}", None]} for index, field in enumerate(ties)}
    return [{"$set": {_TIE: values}}, {"$sort": {**spec, _TIE: 1}}, {"$unset": _TIE}]


def _with_ranked_ties(group: dict[str, Any]) -> dict[str, Any]:
    def broken(accumulator: Any) -> Any:
        for name, spec in accumulator.items() if isinstance(accumulator, dict) else ():
            if name in RANKED and isinstance(spec, dict) and isinstance(sort := spec.get("sortBy"), dict):
                return {name: {**spec, "sortBy": {**sort, "_id": sort.get("_id", 1)}}}
        return accumulator

    return {field: broken(accumulator) for field, accumulator in group.items()}
