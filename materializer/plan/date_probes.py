"""*Probes*: stages that tell, for each document by itself, the dates of the rows that it falls under.

A probe is the pipeline without what the dates do not need. Each document keeps its `_id` in the tag, which
also joins the key of each `$group`, so that no two documents meet.

>>> daily = [{"$group": {"_id": "$day", "n": {"$sum": "$qty"}}}, {"$match": {"n": {"$gt": 5}}}]
>>> [(name, [next(iter(stage)) for stage in stages]) for name, stages in probes("events", daily, ["_id"])]
[('events', ['$set', '$group', '$set', '$project'])]
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from materializer.operators.group.keys import group_value
from materializer.pipeline.analysis.equality import equality_of, leading_matches
from materializer.pipeline.analysis.fields import fields_needed
from materializer.pipeline.analysis.origin import origin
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
from materializer.pipeline.tags import TAG, alone, carrying, untagged, with_tag
from materializer.plan import rewrites

Needs = Collection[str] | None
"""Top-level fields, or None for all."""

_JOINED, _FOUND, _VARIABLE = f"{TAG}.joined", f"{TAG}_found", "materializer_joined"


class _Way(NamedTuple):
    """How the documents of one collection come to rows."""

    collection: str
    tagging: Pipeline
    stages: Pipeline
    judged_alone: int
    """How many of the stages do to a document the same with or without the others of its collection."""


def probes(
    source: str,
    pipeline: Pipeline,
    fields: Sequence[str],
    dated_by: Collection[str] = (),
    *,
    filters: bool = True,
) -> Iterator[tuple[str, Pipeline]]:
    """A probe for each way by which a collection's documents enter the pipeline. It gives only these fields.

    Without `filters`, it also gives the dates of documents that a `$match` leaves out.
    """
    for collection, stages in _entries(source, rewrites.spell_out_groups(rewrites.name_current(pipeline))):
        own = _Way(collection, [{"$set": {TAG: {"k": "$_id"}}}], stages, _before_merging(stages))
        for way in (own, *_joined_ways(collection, _without_unions(stages), dated_by)):
            needs: Needs = set(map(top_of, fields))
            kept: list[Stage] = [_only(needs), *[{"$unset": _JOINED}] * (way is not own)]
            for place, stage in reversed(list(enumerate(way.stages))):
                needed = _needed_part(stage, needs, may_drop=filters and place < way.judged_alone)
                if needed is not None:
                    kept[:0] = _for_each_document(needed)
                    needs = fields_needed([needed, *([] if needs is None else [_only(needs)])])
            yield way.collection, [*way.tagging, *kept]


def _entries(source: str, pipeline: Pipeline) -> Iterator[tuple[str, Pipeline]]:
    """The source and the collection of each union, with the stages that their documents go through."""
    yield source, pipeline
    for place, stage in enumerate(pipeline):
        if name_of(stage) == "$unionWith" and (collection := collection_of(stage)):
            yield from _entries(collection, [*subpipeline(stage), *_without_unions(pipeline[place + 1 :])])


def _before_merging(stages: Pipeline) -> int:
    """How many stages come before documents merge. A later filter depends on a row's other documents."""
    return next((place for place, each in enumerate(stages) if kind_of(each).merges), len(stages))


def _joined_ways(source: str, stages: Pipeline, dated_by: Collection[str]) -> Iterator[_Way]:
    """The ways of joined documents that belong to a source document by its `_id`, or that give the date.

    Each finds the source documents that join it, and those go through the stages as if they joined no other.
    What documents merely refer to, such as a price, has no way: frozen rows are meant to keep the old one.
    """
    for place, stage in enumerate(stages):
        collection, equality = collection_of(stage), equality_of(stage)
        if name_of(stage) != "$lookup" or collection is None or equality is None:
            continue
        local, foreign = origin(stages[:place], equality.local.path or ()), equality.foreign.path
        if local is None or foreign is None or any(map(must_be_first, subpipeline(stage))):
            continue
        if local.path != ("_id",) and (collection not in dated_by or foreign == ("_id",)):
            continue
        sides = {"localField": ".".join(["tag.joined", *foreign]), "foreignField": ".".join(local.path)}
        tagging: Pipeline = [
            {"$replaceWith": {"tag": {"k": "$_id", "joined": "$$ROOT"}}},
            {"$lookup": {"from": source, **sides, "as": "source"}},
            {"$unwind": "$source"},
            with_tag("$source", "$tag"),
        ]
        inner, later = subpipeline(stage), stages[place + 1 :]
        joining = [
            *stages[:place],
            _joining_one(stage, leading_matches(inner), _FOUND),
            {"$match": {_FOUND: {"$ne": []}}},
            _joining_one(stage, inner, stage["$lookup"]["as"]),
        ]
        unwinds = (
            {"$unwind": f"${stage['$lookup']['as']}"},
            {"$unwind": {"path": f"${stage['$lookup']['as']}"}},
        )
        is_apart = bool(later) and later[0] in unwinds and all(kind_of(each).is_row_local for each in inner)
        yield _Way(collection, tagging, [*joining, *later], len(joining) + is_apart * _before_merging(later))


def _joining_one(lookup: Stage, stages: Pipeline, field: str) -> Stage:
    """A `$lookup` with these stages, in a collection that has only the document in the tag."""
    variables = {**lookup["$lookup"].get("let", {}), _VARIABLE: f"${_JOINED}"}
    return {
        "$lookup": {"let": variables, "pipeline": [{"$documents": [f"$${_VARIABLE}"]}, *stages], "as": field}
    }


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
