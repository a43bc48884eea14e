"""Taking a collection's documents in the order of their `_id`, where that order shows and none is given.

The server gives them in the order of whichever index or hash table it uses, which differs from run to run.

>>> from collections import defaultdict
>>> tags = {"$lookup": {"from": "tags", "localField": "tags", "foreignField": "_id", "as": "tags"}}
>>> order_joins([tags], defaultdict(Facts))[1:]
[{'$set': {'tags': {'$sortArray': {'input': '$tags', 'sortBy': {'_id': 1}}}}}]
>>> order_sources("orders", [{"$limit": 3}], defaultdict(Facts))
[{'$sort': {'_id': 1}}, {'$limit': 3}]
"""

from collections.abc import Container, Mapping

from materializer.operators.lookup import is_uncorrelated
from materializer.operators.lookup.stages import in_id_order, sorted_by_id
from materializer.pipeline.analysis.order import order_shows
from materializer.pipeline.effects import fields_set
from materializer.pipeline.facts import Facts
from materializer.pipeline.stages import (
    Pipeline,
    Stage,
    collection_of,
    map_subpipelines,
    must_be_first,
    name_of,
    path_of,
    reading,
    subpipeline,
    unwound_path,
)


def order_joins(pipeline: Pipeline, facts: Mapping[str, Facts]) -> Pipeline:
    """Order what each `$lookup` finds for a document.

    An unsorted `$limit` needs that too, or a tap could note another document than the row shows.
    """
    stages: list[Stage] = []
    for index, stage in enumerate(pipeline):
        stage = map_subpipelines(stage, lambda inner: order_joins(inner, facts))
        is_join = name_of(stage) == "$lookup" and not is_uncorrelated(stage)
        is_open = is_join and _has_open_order(collection_of(stage), subpipeline(stage), facts)
        stages += _ordered_join(stage, pipeline[index + 1 :]) if is_open else [stage]
    return stages


def order_sources(
    source: str | None,
    pipeline: Pipeline,
    facts: Mapping[str, Facts],
    copied: Container[str] = (),
    *,
    at_end: bool = False,
) -> Pipeline:
    """Give a pipeline that runs in one command the order that a plan's tables give it.

    That covers the source, unions, joins that are the same for every document, and those with a collection
    that is `copied`. `at_end` tells whether the order of the pipeline's output shows.
    """
    stages = []
    for index, stage in enumerate(pipeline):
        collection, is_union = collection_of(stage), name_of(stage) == "$unionWith"
        if collection and (is_union or is_uncorrelated(stage)):
            shows = not is_union or order_shows(pipeline[index + 1 :], at_end=at_end)
            inner = order_sources(collection, subpipeline(stage), facts, copied, at_end=shows)
            stages.append(reading(stage, collection, inner))
        else:
            stage = map_subpipelines(stage, lambda inner: order_sources(None, inner, facts, copied))
            stages.append(in_id_order(stage) if collection in copied else stage)
    # A `$sort` leaves its ties in the order in which they came.
    with_ties = [stage for stage in pipeline if "_id" in stage.get("$sort", {"_id": 1})]
    is_open = _has_open_order(source, pipeline, facts) and order_shows(with_ties, at_end=at_end)
    return sorted_by_id(stages) if is_open else stages


def _has_open_order(collection: str | None, pipeline: Pipeline, facts: Mapping[str, Facts]) -> bool:
    """A capped collection, a time series, a standard view or a first stage can have its own order."""
    is_ordinary = collection is not None and facts[collection].kind in ("collection", "missing")
    return is_ordinary and not any(map(must_be_first, pipeline[:1]))


def _ordered_join(stage: Stage, later: Pipeline) -> Pipeline:
    spec, inner = stage["$lookup"], subpipeline(stage)
    unwinds = [
        each for each in later if name_of(each) == "$unwind" and unwound_path(each) == path_of(spec["as"])
    ]
    if not (inner or unwinds):
        # Unlike a sub-pipeline, this leaves the server its faster ways to join.
        return [
            stage,
            {"$set": {spec["as"]: {"$sortArray": {"input": f"${spec['as']}", "sortBy": {"_id": 1}}}}},
        ]
    by_id = unwinds and not fields_set(unwinds[0]) and spec.get("foreignField") == "_id"
    if by_id and not order_shows(later, at_end=False):
        return [stage]  # nearly always to one document, and the order could only number rows
    return [in_id_order(stage) if order_shows(inner, at_end=True) else stage]
