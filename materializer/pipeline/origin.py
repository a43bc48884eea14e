"""Where a field came from: following a path backwards through row-local stages."""

from dataclasses import dataclass, replace

from materializer.pipeline.expressions import field_path, flag, is_exclusion
from materializer.pipeline.stages import (
    SETTERS,
    Path,
    Pipeline,
    Stage,
    name_of,
    parts,
    path_of,
    subpipeline,
    unset_paths,
    unwound_path,
)


@dataclass(frozen=True)
class Origin:
    path: Path
    lookup: int | None = None
    """The index of the `$lookup` whose documents have `path`, or None for the pipeline's input."""
    below_unwind: int | None = None
    """If part of the path was unwound: how many of its last components lie below that part."""
    computed: bool = False
    """Whether an expression walked the path, which treats arrays otherwise than a query does."""

    @property
    def unwound(self) -> Path | None:
        return None if self.below_unwind is None else self.path[: len(self.path) - self.below_unwind]

    @property
    def is_direct(self) -> bool:
        """The value is that of a field of the input document."""
        return self.lookup is None and self.below_unwind is None


def origin(pipeline: Pipeline, path: Path) -> Origin | None:
    """What the output has at `path`, or None unless that is shown to be an unchanged field."""
    found: Origin | None = Origin(path) if _is_plain(path) else None
    for index in reversed(range(len(pipeline))):
        if found is None or found.lookup is not None:
            break
        found = _before(pipeline[index], index, found)
    return found


def keeps(pipeline: Pipeline, path: Path) -> bool:
    return origin(pipeline, path) == Origin(path)


def _before(stage: Stage, index: int, later: Origin) -> Origin | None:
    name, spec = parts(stage)
    root = later.path[0]
    if name in ("$match", "$sort", "$limit", "$skip"):
        return later
    if name == "$unset":
        return None if _touches(unset_paths(stage), root) else later
    if name == "$project" and is_exclusion(spec):
        return None if _touches([field for field in spec if not flag(spec[field])], root) else later
    if name == "$project" or name in SETTERS:
        if not _touches(list(spec), root):
            return later if name in SETTERS or root == "_id" else None
        if name == "$project" and flag(spec.get(root)):
            return later
        return _renamed(field_path(spec.get(root)), later)
    if name == "$unwind":
        return _before_unwind(stage, later)
    if name == "$lookup":
        return _joined(stage, index, later) if _touches([spec["as"]], root) else later
    return None


def _renamed(source: Path | None, later: Origin) -> Origin | None:
    if not source or not _is_plain(source):
        return None
    return replace(later, path=source + later.path[1:], computed=later.computed or len(source) > 1)


def _before_unwind(stage: Stage, later: Origin) -> Origin | None:
    spec, unwound, root = stage["$unwind"], unwound_path(stage), later.path[0]
    if isinstance(spec, dict) and _touches([str(spec.get("includeArrayIndex", ""))], root):
        return None
    if unwound[0] != root:
        return later
    if later.below_unwind is not None or later.path[: len(unwound)] != unwound:
        return None
    return replace(later, below_unwind=len(later.path) - len(unwound))


def _joined(stage: Stage, index: int, later: Origin) -> Origin | None:
    inside = later.path[1:]
    if stage["$lookup"]["as"] != later.path[0] or not inside or later.below_unwind not in (None, len(inside)):
        return None
    if any(name_of(inner) != "$match" for inner in subpipeline(stage)):
        return None
    return Origin(inside, lookup=index, computed=True)


def _touches(fields: list[str], root: str) -> bool:
    return any(path_of(field)[0] == root for field in fields)


def _is_plain(path: Path) -> bool:
    """A number may be a position in an array, which queries and expressions read differently."""
    return bool(path) and all(part and not part.isdigit() and part[0] != "$" for part in path)
