"""Finding the fields that a collection's documents have and a view's rows lack.

A job's own collection has only fields that the job's pipeline gives. Any other field was written by someone
else, and replacing the documents would lose it.
"""

from materializer.databases import sibling
from materializer.feed.snapshots import Snapshot
from materializer.pipeline.stages import Path, Pipeline, Stage
from materializer.plan import Plan
from storage.server.driver import Database, Document
from storage.values import raw
from storage.values.form import BOOKKEEPING

_USUAL_DEPTH = 4
_IS_DOCUMENT = {"$eq": [{"$type": "$value"}, "object"]}
_ONE_LEVEL_DOWN: list[Stage] = [
    {"$unwind": {"path": "$value", "preserveNullAndEmptyArrays": True}},
    {"$replaceWith": {"path": "$path", "field": {"$cond": [_IS_DOCUMENT, {"$objectToArray": "$value"}, []]}}},
    {"$unwind": {"path": "$field", "preserveNullAndEmptyArrays": True}},
    {
        "$replaceWith": {
            "path": {"$concatArrays": ["$path", {"$cond": ["$field", ["$field.k"], []]}]},
            "value": "$field.v",
        }
    },
]


async def lost_fields(
    db: Database, target: str, documents: Document, plan: Plan, kept: set[str]
) -> list[str]:
    """Give the dotted paths that some of the target's `documents` have and no row of the plan has.

    `kept` are top-level fields that the view adds to its rows. A field inside a lost field is not listed.
    """
    stored: Pipeline = [{"$match": documents}, {"$unset": sorted({"_id", *BOOKKEEPING, *kept})}]
    depth = _USUAL_DEPTH
    while True:
        had = await _paths(db, target, stored, None, depth)
        deepest = max(map(len, had), default=0)
        if deepest < depth:
            break
        depth *= 2
    if not had:
        return []
    lost = had - await _paths(
        sibling(db, plan.databases.get(plan.source)), plan.source, plan.as_written, plan, deepest
    )
    return sorted(".".join(path) for path in lost if path[:-1] not in lost)


async def _paths(db: Database, collection: str, stages: Pipeline, plan: Plan | None, depth: int) -> set[Path]:
    """Give the path of every field in the result of the stages, down to this depth."""
    pipeline = [
        *stages,
        {"$replaceWith": {"path": [], "value": "$$ROOT"}},
        *_ONE_LEVEL_DOWN * depth,
        {"$group": {"_id": "$path"}},
    ]
    found = await Snapshot(db, None).read(collection, pipeline, plan.collation if plan else None)
    leaves = [raw.loosely(each)["_id"] for each in found]
    return {tuple(leaf[:length]) for leaf in leaves for length in range(1, len(leaf) + 1)}
