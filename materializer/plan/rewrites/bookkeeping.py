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

from materializer.pipeline.analysis.given import leaves
from materializer.pipeline.analysis.marked_paths import ANYWHERE, paths_in
from materializer.pipeline.effects import discarded, fields_included, fields_set, paths_read
from materializer.pipeline.expressions import is_object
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
    nested: set[Path] = field(default_factory=set)
    """The paths of the bookkeeping inside other fields, as of joined documents."""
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
        new = {
            (*path_of(name), *path) for name, value in fields.items() for path in brought | self._in(value)
        }
        if name_of(stage) != "$redact":
            gone: set[Path] = {(name,) for name in discarded(stage, {path[0] for path in self.nested})}
            gone |= {path_of(name) for name, value in leaves(fields) if not is_object(value)}
            self.nested = {path for path in self.nested if not any(path[: len(at)] == at for at in gone)}
            self.hidden &= self.hidden if included is None else included
        self.hidden -= fields.keys()
        self.nested |= new
        self.stages.append(stage)

    def _brought_by(self, stage: Stage) -> set[Path]:
        """The paths of the bookkeeping in the output of a join or of a `$facet`'s branch."""
        joins_one = any(name in self.storages for name in collections_in([stage]))
        if name_of(stage) == "$facet":
            return {(ANYWHERE,)} if joins_one or self.hidden or self.nested else set()
        if not joins_one:
            return set()
        if self._in(stage.get("$lookup", {}).get("let")):
            return {(ANYWHERE,)}
        inner = _flow_of(collection_of(stage), subpipeline(stage), self.storages)
        # A join's own stages run as they were written, so they remove nothing.
        hidden = inner.hidden if inner.stages == list(subpipeline(stage)) else PASSED_THROUGH
        return inner.nested | {(name,) for name in hidden}

    def _unite(self, stage: Stage, later: Pipeline) -> None:
        other = _flow_of(collection_of(stage), subpipeline(stage), self.storages)
        inner, hidden = other.stages, other.hidden
        kept = (self.hidden & hidden) | ((self.hidden | hidden) & _read_by(later))
        if hidden - kept or inner != list(subpipeline(stage)):
            stage = reading(stage, collection_of(stage) or "", [*inner, *_unset(hidden - kept)])
        self.stages += [*_unset(self.hidden - kept), stage]
        self.hidden = kept
        self.nested |= other.nested

    def _replace(self, stage: Stage, later: Pipeline) -> None:
        root = new_root(stage)
        merged = root.get("$mergeObjects") if isinstance(root, dict) else None
        parts = merged if isinstance(merged, list) else []
        paths, own = self._in(root), [_at_the_top(self._in(part)) for part in parts]
        hidden = _at_the_top(paths)
        if not all(names for part, names in zip(parts, own, strict=True) if _may_be_stored(part)):
            hidden &= _read_by(later)
            stripped = [_stripped(part, names - hidden) for part, names in zip(parts, own, strict=True)]
            stage = {"$replaceWith": {"$mergeObjects": stripped}}
        self.hidden = hidden.difference(*filter(is_object, parts))
        self.nested = {path for path in paths if len(path) > 1 or path == (ANYWHERE,)}
        self.stages.append(stage)

    def _in(self, expression: Any) -> set[Path]:
        """The paths of the bookkeeping in an expression's value."""
        document = self.nested | {(name,) for name in self.hidden}
        return paths_in(expression, {"ROOT": document, "CURRENT": document})


def _at_the_top(paths: set[Path]) -> set[str]:
    return set(PASSED_THROUGH) if (ANYWHERE,) in paths else {path[0] for path in paths if len(path) == 1}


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
