"""Refusing what a view may not do. What passes has the shapes that the other modules rely on."""

import json
from difflib import get_close_matches
from typing import Any

from materializer.errors import ViewError
from materializer.pipeline.expressions import operators, variables
from materializer.pipeline.kinds import KINDS
from materializer.pipeline.stages import Stage, collection_of, parts, subpipelines

MAX_STAGES = 1000
MAX_DEPTH = 100

ALLOWED_STAGES = frozenset(KINDS)
_ABOUT_THE_SERVER = frozenset(
    """$changeStream $changeStreamSplitLargeEvent $collStats $currentOp $indexStats $listCatalog
    $listClusterCatalog $listLocalSessions $listSampledQueries $listSearchIndexes $listSessions
    $planCacheStats $querySettings $queryStats $shardedDataDistribution""".split()
)
_JAVASCRIPT = frozenset({"$function", "$accumulator", "$where"})
_RESERVED_PREFIXES = ("system.", "materializer.", "storage.")
_MAX_NAME_BYTES = 200


def guard(pipeline: Any) -> None:
    if _is_deeper_than(pipeline, MAX_DEPTH):
        raise _refusal(
            f"The pipeline is nested more than {MAX_DEPTH} levels deep.", "Split it into two views."
        )
    _guard_pipeline(pipeline, "")


def guard_collection(name: str, role: str) -> None:
    if name.startswith(_RESERVED_PREFIXES):
        raise _refusal(
            f"{role} {name!r} is reserved: system.*, materializer.* and storage.* are not for views.",
            "Name a collection of your own.",
        )
    if not name or "$" in name or "\0" in name or name[0] == "." or len(name.encode()) > _MAX_NAME_BYTES:
        raise _refusal(
            f"{role} {name!r:.80} is not a collection name.",
            f"Use up to {_MAX_NAME_BYTES} bytes, with no $ and no leading dot.",
        )


def _guard_pipeline(pipeline: Any, inside: str) -> None:
    if not isinstance(pipeline, list):
        raise _refusal(f"The pipeline{inside} is not an array.", "Write it as [{stage}, {stage}].")
    if len(pipeline) > MAX_STAGES:
        raise _refusal(f"The pipeline{inside} has more than {MAX_STAGES} stages.", "Split it into two views.")
    for number, stage in enumerate(pipeline, 1):
        if not isinstance(stage, dict) or len(stage) != 1:
            raise _refusal(
                f"Stage {number}{inside} is not a document with exactly one field.",
                "Give each stage braces of its own, as in [{$match: …}, {$group: …}].",
            )
        where = f"{number} ({parts(stage)[0]}){inside}"
        _guard_stage(stage, f"Stage {where}")
        for inner in subpipelines(stage):
            _guard_pipeline(inner, f" inside stage {where}")


def _guard_stage(stage: Stage, where: str) -> None:
    name, spec = parts(stage)
    if name in ("$out", "$merge"):
        raise _refusal(f"{where} writes, which the daemon does for a view.", _instead_of_writing(name, spec))
    if name in _ABOUT_THE_SERVER:
        raise _refusal(f"{where} reads the server rather than documents.", "Remove it.")
    if name not in ALLOWED_STAGES:
        nearest = get_close_matches(name, ALLOWED_STAGES, 1)
        raise _refusal(
            f"{where} is not a stage that a view can use.",
            f"Did you mean {nearest[0]}?" if nearest else "Remove it.",
        )
    if expected := _misshapen(name, spec):
        raise _refusal(f"{where} is malformed.", f"It takes {expected}.")
    collection = collection_of(stage)
    if isinstance(collection, dict) or (name in ("$lookup", "$unionWith") and _names_database(spec)):
        raise _refusal(
            f"{where} reads another database.", "A view reads one: its own, or its `source_database`."
        )
    if collection is not None:
        guard_collection(collection if isinstance(collection, str) else "", f"{where}: the collection")
    for operator in sorted(operators(stage) & _JAVASCRIPT):
        raise _refusal(f"{where} runs JavaScript through {operator}.", "Use aggregation operators instead.")
    if name == "$lookup" and "CURRENT" in spec.get("let", {}):
        raise _refusal(
            f"{where} gives $$CURRENT another meaning for its whole pipeline.",
            "Give the variable another name in `let`, and read its fields through that.",
        )
    if "$$USER_ROLES" in variables(stage):
        raise _refusal(
            f"{where} uses $$USER_ROLES, which would be the daemon's roles and not the reader's.",
            "Filter by role when you read the view.",
        )


def _misshapen(name: str, spec: Any) -> str | None:
    """Describe the argument that the stage takes, if it was given something else."""
    if KINDS[name].takes_document and not isinstance(spec, dict):
        return "a document"
    if name == "$unwind" and not isinstance(spec.get("path") if isinstance(spec, dict) else spec, str):
        return 'a field path such as "$items"'
    if name == "$unset" and not all(
        isinstance(item, str) for item in (spec if isinstance(spec, list) else [spec])
    ):
        return "a field name or an array of them"
    if name == "$count" and not isinstance(spec, str):
        return "a field name"
    if name == "$unionWith" and not isinstance(spec, str | dict):
        return "a collection name or a document"
    if name == "$group" and "_id" not in spec:
        return "an _id, which may be null"
    if name in ("$lookup", "$graphLookup"):
        texts = [spec.get("as"), spec.get("localField", ""), spec.get("foreignField", "")]
        if not all(isinstance(text, str) for text in texts) or not isinstance(spec.get("let", {}), dict):
            return "field names as `as`, `localField` and `foreignField`, and a document as `let`"
    if name == "$graphLookup":
        texts = [spec.get("connectFromField"), spec.get("connectToField"), spec.get("depthField", "")]
        if "startWith" not in spec or not all(isinstance(text, str) for text in texts):
            return "`startWith`, and field names as `connectFromField`, `connectToField` and `depthField`"
    return None


def _names_database(spec: Any) -> bool:
    return isinstance(spec, dict) and "db" in spec


def _instead_of_writing(name: str, spec: Any) -> str:
    into = spec.get("into") if name == "$merge" and isinstance(spec, dict) else spec
    target = into.get("coll") if isinstance(into, dict) else into
    on = spec.get("on", "_id") if isinstance(spec, dict) else "_id"
    fields = {"target": target, "key_fields": on if isinstance(on, list) else [on]}
    return (
        f"Remove it and set these fields of the view: {json.dumps(fields, default=str, ensure_ascii=False)}."
    )


def _is_deeper_than(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper_than(item, levels - 1) for item in items)


def _refusal(cause: str, next_step: str) -> ViewError:
    return ViewError(cause, next_step, code="refused")
