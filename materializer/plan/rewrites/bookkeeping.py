"""Telling a storage's bookkeeping fields, such as `_seq`, from fields of the user's that have those names.

A pipeline may read a storage's bookkeeping, but where it only passes through, it is no part of a row. Where
a storage's documents mix with others, they lose it before they do:

>>> pipeline, hidden = without_bookkeeping("orders", [{"$unionWith": "totals"}], {"totals"})
>>> pipeline[0]["$unionWith"]["pipeline"], hidden
([{'$unset': ['_json', '_key', '_kid', '_kpf', '_ord', '_seq']}], frozenset())
"""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

from materializer.pipeline.effects import discarded, fields_included, fields_set, paths_read
from materializer.pipeline.expressions import WHOLE, field_path, is_object, references
from materializer.pipeline.stages import (
    REPLACERS,
    Path,
    Pipeline,
    Stage,
    collection_of,
    collections_in,
    name_of,
    new_root,
    path_of,
    reading,
    subpipeline,
)
from storage.values.form import PASSED_THROUGH

_ANYWHERE = "\0"
"""Ends a path below which a stored document may lie at any depth. No field has this name."""
_CHOOSING = frozenset(
    "$first $last $arrayElemAt $slice $concatArrays $ifNull $cond $mergeObjects $push $addToSet".split()
)
"""Operators whose result has what its operands have, at the same paths."""


def without_bookkeeping(
    source: str | None, pipeline: Pipeline, storages: Container[str]
) -> tuple[Pipeline, frozenset[str]]:
    """Give the pipeline to run, and the top-level fields of its output that are bookkeeping."""
    flow = _flow_of(source, pipeline, storages)
    return flow.stages, frozenset(flow.hidden)


def _flow_of(source: str | None, pipeline: Pipeline, storages: Container[str]) -> "_Flow":
    flow = _Flow(storages, set(PASSED_THROUGH) if source in storages else set())
    for index, stage in enumerate(pipeline):
        flow.add(stage, pipeline[index + 1 :])
    return flow


@dataclass
class _Flow:
    """Where the bookkeeping is after the stages so far."""

    storages: Container[str]
    hidden: set[str]
    """The top-level fields that are bookkeeping."""
    holders: set[Path] = field(default_factory=set)
    """The paths that may hold a document of a storage, or an array of them."""
    stages: list[Stage] = field(default_factory=list)

    def add(self, stage: Stage, later: Pipeline) -> None:
        if name_of(stage) == "$unionWith":
            self._unite(stage, later)
        elif name_of(stage) in REPLACERS and not is_object(new_root(stage)):
            self._replace(stage, later)
        else:
            self._assign(stage)

    def _assign(self, stage: Stage) -> None:
        fields, included, brought = fields_set(stage), fields_included(stage), self._brought_by(stage)
        holders = {
            (*path_of(name), *place)
            for name, value in fields.items()
            for place in brought | self._places(value)
        }
        if name_of(stage) != "$redact":
            gone = discarded(stage, {path[0] for path in self.holders})
            self.holders = {path for path in self.holders if path[0] not in gone}
            self.hidden &= self.hidden if included is None else included
        self.hidden -= fields.keys()
        self.holders |= holders
        self.stages.append(stage)

    def _brought_by(self, stage: Stage) -> set[Path]:
        """Where stored documents may lie in the output of a join or of a `$facet`'s branch."""
        joins_one = any(name in self.storages for name in collections_in([stage]))
        if name_of(stage) == "$facet":
            return {(_ANYWHERE,)} if joins_one or self.hidden or self.holders else set()
        if not joins_one:
            return set()
        if self._places(stage.get("$lookup", {}).get("let")):
            return {(_ANYWHERE,)}
        return {WHOLE, *_flow_of(collection_of(stage), subpipeline(stage), self.storages).holders}

    def _unite(self, stage: Stage, later: Pipeline) -> None:
        other = _flow_of(collection_of(stage), subpipeline(stage), self.storages)
        inner, hidden = other.stages, other.hidden
        kept = (self.hidden & hidden) | ((self.hidden | hidden) & _read_by(later))
        if hidden - kept or inner != list(subpipeline(stage)):
            stage = reading(stage, collection_of(stage) or "", [*inner, *_unset(hidden - kept)])
        self.stages += [*_unset(self.hidden - kept), stage]
        self.hidden = kept
        self.holders |= other.holders

    def _replace(self, stage: Stage, later: Pipeline) -> None:
        root = new_root(stage)
        merged = root.get("$mergeObjects") if isinstance(root, dict) else None
        parts = merged if isinstance(merged, list) else []
        hidden = set(PASSED_THROUGH) if self._is_stored(root) else set()
        if not all(map(self._is_stored, filter(_may_be_stored, parts))):
            hidden &= _read_by(later)
            gone = set(PASSED_THROUGH) - hidden
            stripped = [_stripped(part, gone) if self._is_stored(part) else part for part in parts]
            stage = {"$replaceWith": {"$mergeObjects": stripped}}
        self.hidden, self.holders = hidden.difference(*filter(is_object, parts)), self._places(root) - {WHOLE}
        self.stages.append(stage)

    def _is_stored(self, expression: Any) -> bool:
        """Whether the expression's value may itself be a document of a storage."""
        return not self._places(expression).isdisjoint({WHOLE, (_ANYWHERE,)})

    def _places(self, expression: Any) -> set[Path]:
        """The paths in the expression's value at which a document of a storage may lie."""
        if (path := field_path(expression)) is not None:
            return self._below(path)
        if isinstance(expression, list):
            return set().union(*map(self._places, expression))
        if is_object(expression):
            return {(*path_of(name), *at) for name, item in expression.items() for at in self._places(item)}
        if isinstance(expression, dict) and len(expression) == 1 and expression.keys() <= _CHOOSING:
            [(name, operands)] = expression.items()
            is_spelled_out = name == "$cond" and isinstance(operands, dict)
            return self._places(list(operands.values()) if is_spelled_out else operands)
        return {(_ANYWHERE,)} if any(map(self._below, references(expression))) else set()

    def _below(self, path: Path) -> set[Path]:
        places = self.holders | ({WHOLE} if self.hidden else set())
        if any(place[-1:] == (_ANYWHERE,) and path[: len(place) - 1] == place[:-1] for place in places):
            return {(_ANYWHERE,)}
        return {place[len(path) :] for place in places if place[: len(path)] == path}


def _may_be_stored(expression: Any) -> bool:
    return not is_object(expression)


def _read_by(stages: Pipeline) -> set[str]:
    return {path[0] for stage in stages for path in paths_read(stage) if path}


def _stripped(document: Any, fields: set[str]) -> Any:
    for name in sorted(fields):
        document = {"$unsetField": {"field": name, "input": document}}
    return document


def _unset(fields: set[str] | frozenset[str]) -> Pipeline:
    return [{"$unset": sorted(fields)}] if fields else []
