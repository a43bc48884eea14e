"""The nodes of a plan, and the edges that carry one's output to another."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Literal

from materializer.operators.base.operator import Head, Inlet, Operator
from materializer.operators.base.tables import Index
from materializer.pipeline.analysis.origin import keeps
from materializer.pipeline.stages import Path, Pipeline, Stage, kind_of, name_of, path_of
from materializer.pipeline.tags import TAG, TAGGED_KEY, carrying


@dataclass(frozen=True)
class Edge:
    """The stages that turn what a node's head reads into the entries of an inlet."""

    stages: Pipeline
    inlet: Inlet
    reader: Operator
    """Its node is the one in which the inlet makes keys dirty."""
    places: Literal["counted", "given"] | None = None
    """If a key can have several entries: whether the engine counts their places, or `stages` give them."""

    @property
    def for_many(self) -> Pipeline:
        """As `stages`, for so many documents that combining them is worth a stage."""
        return [*self.stages, *self.inlet.combining]


@dataclass(eq=False)
class Node:
    """An operator with the row-local stages that follow it."""

    head: Head
    stages: list[Stage] = field(default_factory=list)
    joins: list[Operator] = field(default_factory=list)
    """The operators that follow what those stages read besides the document: a collection, or the clock."""
    edges: list[Edge] = field(default_factory=list)
    later: Pipeline = ()
    """The stages that its output goes on to, as far as the end of its own pipeline or sub-pipeline."""
    holds: Pipeline = ()
    """The stages of the pipeline that it stands for, its head's included. Only a status uses them."""

    @property
    def operators(self) -> list[Operator]:
        return [self.head, *self.joins]

    @property
    def order(self) -> Mapping[str, Any]:
        """The last `$sort` that its documents went through."""
        sorts = (stage["$sort"] for stage in reversed(self.stages) if name_of(stage) == "$sort")
        return next(sorts, self.head.order)

    def feed(self, reader: Operator, inlet: Inlet, stages: Pipeline | None = None) -> None:
        """Pass the node's output, or what other `stages` make of its head's, to an operator."""
        stages = self.stages if stages is None else stages
        table, plain = inlet.table, [stage for stage in stages if name_of(stage) != "$sort"]
        if table is None:
            self.edges.append(Edge([*plain, {"$replaceWith": inlet.entry}], inlet, reader))
            return
        needs_sort = inlet.is_ordered and len(plain) < len(stages)
        if self.head.key_expression == "$_id" and keeps(stages, ("_id",)) and not needs_sort:
            key, stages = "$_id", plain
        else:
            key, stages = TAGGED_KEY, with_tags(self.head, stages, is_ordered=inlet.is_ordered)
        entry, places = {table.id_field: {"k": key}}, self._places(inlet, plain)
        if places:
            table.indexes.append(Index((("of", 1),), table.id_collation, is_sparse=True))
        if places == "given":
            entry = {table.id_field: {"k": key, "place": self.head.place_expression}, "of": {"k": key}}
        entry |= inlet.entry
        if (
            inlet.reads is not None
            and "document" in entry
            and all(name[:1] not in "$" for name in inlet.reads)
        ):
            kept = {*inlet.reads, "_id" if key == "$_id" else TAG}
            stages = [*stages, {"$project": {"_id": 0, **dict.fromkeys(sorted(kept), 1)}}]
        self.edges.append(Edge([*stages, {"$replaceWith": entry}], inlet, reader, places))

    def _places(self, inlet: Inlet, stages: Pipeline) -> Literal["counted", "given"] | None:
        """Counted places keep the order. Given ones cost a build less, and do not shift when entries come."""
        if any(kind_of(stage).multiplies for stage in stages):
            return "counted"
        if self.head.place_expression and inlet.holds == "named rows" and not inlet.is_ordered:
            return "given"
        return "counted" if self.head.repeats_keys else None

    def feeds(self, operator: Operator) -> bool:
        return any(edge.reader is operator for edge in self.edges)


def with_tags(head: Head, stages: Pipeline, *, is_ordered: bool = False) -> list[Stage]:
    """The stages, for what the head reads. Each document that they give is tagged with its key."""
    filters, tagged = 0, []
    if head.key_expression != TAGGED_KEY:
        filters = len(list(takewhile(lambda stage: name_of(stage) == "$match", stages)))
        tagged = [*stages[:filters], {"$set": {TAG: {"$mergeObjects": [{"k": head.key_expression}]}}}]
    sorts = [index for index, stage in enumerate(stages) if name_of(stage) == "$sort"]
    for index, stage in enumerate(stages[filters:], filters):
        if index not in sorts:
            tagged += carrying(stage)
        elif is_ordered and index == sorts[-1]:
            paths = list(map(path_of, stage["$sort"]))
            fields = {
                f"field{place}": _sorted_part((top,), paths)
                for place, top in enumerate(_tops(stage["$sort"]))
            }
            tagged.append({"$set": {f"{TAG}.sort": fields}})
    return tagged


def sorted_path(sort: Mapping[str, Any], path: str) -> str:
    """Where the tag, and the field `sort` of an ordered entry, have a path of the `$sort`."""
    top, *below = path_of(path)
    return ".".join(["sort", f"field{list(_tops(sort)).index(top)}", *below])


def feeders_first(nodes: Sequence[Node]) -> list[Node]:
    """In the given order, but each node after those that it reads."""
    placed: dict[Node, None] = {}

    def place(node: Node) -> None:
        for other in nodes:
            if other is not node and other not in placed and any(map(other.feeds, node.operators)):
                place(other)
        placed[node] = None

    for each in nodes:
        place(each)
    return list(placed)


def _tops(sort: Mapping[str, Any]) -> Iterable[str]:
    return dict.fromkeys(path_of(path)[0] for path in sort)


def _sorted_part(field: Path, paths: Sequence[Path]) -> Any:
    """An expression for as much of a field as a `$sort` by these paths looks at. An array stays whole."""
    value = "$" + ".".join(field)
    if field in paths:
        return value
    inside = dict.fromkeys(path[len(field)] for path in paths if path[: len(field)] == field)
    if any(name.startswith("$") for name in inside):
        return value  # an expression would take a DBRef's `$id` for an operator
    part = {name: _sorted_part((*field, name), paths) for name in inside}
    return {"$cond": [{"$eq": [{"$type": value}, "object"]}, part, value]}
