"""*Probes*: stages that tell, for each document by itself, the dates of the rows that it falls under.

A probe is the pipeline without what the dates do not need. Each document keeps its `_id` in the tag, which
also joins the key of each `$group`, so that no two documents meet.

>>> daily = [{"$group": {"_id": "$day", "n": {"$sum": "$qty"}}}, {"$match": {"n": {"$gt": 5}}}]
>>> [(name, [next(iter(stage)) for stage in stages]) for name, stages in probes("events", daily, ["_id"])]
[('events', ['$set', '$group', '$set', '$project'])]
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from materializer.operators.group.keys import group_value
from materializer.pipeline.analysis.fields import fields_needed
from materializer.pipeline.effects import passing, top_of
from materializer.pipeline.expressions import is_exclusion, is_object
from materializer.pipeline.stages import (
    REPLACERS,
    SETTERS,
    Pipeline,
    Stage,
    collection_of,
    kind_of,
    must_be_first,
    name_of,
    new_root,
    parts,
    subpipeline,
)
from materializer.pipeline.tags import TAG, alone, carrying, untagged
from materializer.plan import rewrites

Needs = Collection[str] | None
"""Top-level fields, or None for all."""


def probes(
    source: str, pipeline: Pipeline, fields: Sequence[str], *, filters: bool = True
) -> Iterator[tuple[str, Pipeline]]:
    """A probe for each way by which a collection's documents enter the pipeline. It gives only these fields.

    Without `filters`, it also gives the dates of documents that a `$match` leaves out.
    """
    for collection, stages in _ways(source, rewrites.spell_out_groups(rewrites.name_current(pipeline))):
        needs: Needs = set(map(top_of, fields))
        kept: list[Stage] = [_only(needs)]
        merged_from = next((place for place, each in enumerate(stages) if kind_of(each).merges), len(stages))
        for place, stage in reversed(list(enumerate(stages))):
            # After a `$group`, what a filter does to a row depends on the row's other documents.
            if (needed := _needed_part(stage, needs, may_drop=filters and place < merged_from)) is not None:
                kept[:0] = _for_each_document(needed)
                needs = fields_needed([needed, *([] if needs is None else [_only(needs)])])
        yield collection, [{"$set": {TAG: {"k": "$_id"}}}, *kept]


def _ways(source: str, pipeline: Pipeline) -> Iterator[tuple[str, Pipeline]]:
    yield source, pipeline
    for place, stage in enumerate(pipeline):
        if name_of(stage) == "$unionWith" and (collection := collection_of(stage)):
            yield from _ways(collection, [*subpipeline(stage), *_without_unions(pipeline[place + 1 :])])


def _without_unions(pipeline: Pipeline) -> Pipeline:
    return [stage for stage in pipeline if name_of(stage) != "$unionWith"]


def _only(needs: Needs) -> Stage:
    return {"$project": {"_id": 0, TAG: 1, **dict.fromkeys(sorted(needs or ()), 1)}}


def _needed_part(stage: Stage, needs: Needs, *, may_drop: bool) -> Stage | None:
    (name, spec), kind = parts(stage), kind_of(stage)

    def needed(entries: Any) -> Any:
        return {field: value for field, value in entries.items() if needs is None or top_of(field) in needs}

    if must_be_first(stage) or name in ("$sort", "$limit", "$skip", "$sample", "$unionWith", "$densify"):
        return None
    if kind.drops and may_drop:
        return stage
    if name in ("$match", "$redact") or (needs is not None and len(passing(stage, needs)) == len(needs)):
        return _only(needs) if kind.replaces and name != "$redact" else None
    if name == "$group":
        return {name: {"_id": spec["_id"], **needed(spec)}}
    if name in SETTERS:
        return {name: needed(spec)}
    if name == "$project" and not is_exclusion(spec):
        return {name: {**needed(spec), TAG: 1}}
    if name in REPLACERS and is_object(root := new_root(stage)):
        return {"$replaceWith": needed(root)}
    return stage


def _for_each_document(stage: Stage) -> Pipeline:
    name, spec = parts(stage)
    if name != "$group":
        return carrying(stage) if kind_of(stage).is_row_local else alone(stage)
    key = {"tag": f"${TAG}", "key": group_value(untagged(spec["_id"]))}
    return [{name: {**untagged(spec), "_id": key}}, {"$set": {TAG: "$_id.tag", "_id": "$_id.key"}}]
