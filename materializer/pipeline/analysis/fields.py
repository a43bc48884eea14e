"""Which top-level fields of each collection a pipeline can read. When in doubt, all of them."""

from collections import defaultdict
from itertools import takewhile

from materializer.pipeline.analysis.given import leaves
from materializer.pipeline.effects import SHAPE, fields_included, fields_set, is_nested, paths_read
from materializer.pipeline.expressions import WHOLE, flag, is_exclusion
from materializer.pipeline.stages import (
    SETTERS,
    Path,
    Pipeline,
    Stage,
    collection_of,
    map_subpipelines,
    name_of,
    path_of,
    subpipeline,
    subpipelines,
)


def fields_read(source: str, pipeline: Pipeline) -> dict[str, frozenset[str] | None]:
    """By collection; None stands for every field."""
    found: defaultdict[str, set[Path]] = defaultdict(set)
    needs = _needs(pipeline, {WHOLE}, found)
    found[source] |= needs
    return {
        name: None if WHOLE in paths else frozenset(path[0] for path in paths) - {SHAPE}
        for name, paths in found.items()
    }


def fields_needed(pipeline: Pipeline) -> frozenset[str] | None:
    """The top-level fields of its input that can affect the result; None stands for every field."""
    return fields_read("", pipeline)[""]


def paths_needed(source: str, pipeline: Pipeline) -> dict[str, frozenset[str] | None]:
    """The dotted paths that a pipeline needs of each collection, leaving aside the order of fields."""
    found: defaultdict[str, set[Path]] = defaultdict(set)
    needs = _needs(_with_spelled_projections(pipeline), {WHOLE}, found)
    found[source] |= needs
    return {
        name: None if WHOLE in paths else frozenset(".".join(takewhile(_is_a_name, path)) for path in paths)
        for name, paths in found.items()
    }


def _is_a_name(part: str) -> bool:
    """A number may be a place in an array, so what follows it may be a field of any element."""
    return part != SHAPE and not part.isdigit()


def _with_spelled_projections(pipeline: Pipeline) -> Pipeline:
    """Put in place of each inclusion a stage that reads the same values, and no parent of theirs whole."""

    def spelled(stage: Stage) -> Stage:
        if name_of(stage) != "$project" or is_exclusion(spec := stage["$project"]):
            return map_subpipelines(stage, _with_spelled_projections)
        read = [f"${path}" if flag(value) else value for path, value in leaves({"_id": 1, **spec})]
        return {"$replaceWith": {"read": read}}

    return list(map(spelled, pipeline))


def _needs(pipeline: Pipeline, needs: set[Path], found: defaultdict[str, set[Path]]) -> set[Path]:
    """Going backwards: the paths of the input that can affect `needs` of the output."""
    for stage in reversed(pipeline):
        if name_of(stage) == "$facet":
            needs = set().union(*(_needs(inner, {WHOLE}, found) for inner in subpipelines(stage)))
        else:
            _note_other_collections(stage, needs, found)
            needs = _passed_on(stage, needs) | paths_read(stage)
    return needs


def _passed_on(stage: Stage, needs: set[Path]) -> set[Path]:
    if (included := fields_included(stage)) is not None:
        return {path for field in included for path in ((field,), (field, SHAPE))}
    if name_of(stage) in SETTERS:
        replaced = {field for field, value in fields_set(stage).items() if not is_nested(field, value)}
        # A field that is replaced keeps its place among the others.
        return {path for path in needs if path == WHOLE or path[0] not in replaced or path[1:] == (SHAPE,)}
    return needs


def _note_other_collections(stage: Stage, needs: set[Path], found: defaultdict[str, set[Path]]) -> None:
    name, collection = name_of(stage), collection_of(stage)
    if name == "$lookup":
        spec = stage[name]
        read = _needs(subpipeline(stage), _inside(path_of(spec["as"]), needs), found)
        read = read | {path_of(spec.get("foreignField", "_id"))}
    elif name == "$unionWith":
        read = _needs(subpipeline(stage), needs, found)
    else:
        read = {WHOLE}
    if collection is not None:
        found[collection] |= read


def _inside(joined: Path, needs: set[Path]) -> set[Path]:
    """What `needs` asks of the documents that a `$lookup` puts at `joined`."""
    inside = {path[1:] for path in needs if path == WHOLE or path[0] == joined[0]}
    if len(joined) > 1 or any(path and path[0].isdigit() for path in inside):
        return {WHOLE}
    return inside
