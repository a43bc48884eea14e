"""A pipeline that gives, for every partition at once, what the original gives for each one alone.

The partition becomes part of each group's key, each window's partition and each join. What has no such form
runs on an array of one partition's documents.

>>> lifting = Lifting(Partitioning("tenant", is_collated=False), (), False, {"orders"})
>>> group = lifting.lift("orders", [{"$group": {"_id": None, "n": {"$sum": 1}}}])[2]["$group"]
>>> list(group["_id"]) == [PARTITION, "k"]
True
"""

from collections.abc import Collection, Container
from dataclasses import dataclass
from typing import Any

from materializer.operators.base.ranking import count_of
from materializer.operators.freeze import Unfrozen
from materializer.operators.group.keys import group_value
from materializer.pipeline.analysis.fields import fields_needed
from materializer.pipeline.expressions import map_expressions, references
from materializer.pipeline.partitions import (
    PARTITION,
    RESTORING,
    VARIABLE,
    Gathering,
    InPartition,
    Partitioning,
)
from materializer.pipeline.stages import (
    ROW_LOCAL,
    Pipeline,
    Stage,
    at_start,
    collection_of,
    collections_in,
    fills_fixed_bounds,
    kind_of,
    map_subpipelines,
    must_be_first,
    name_of,
    parts,
    reading,
    subpipeline,
)
from materializer.pipeline.tags import carrying, untagged, with_tag

_OWN, _OUT = f"${PARTITION}", f"{PARTITION}_out"


@dataclass(frozen=True)
class Lifting:
    partitioning: Partitioning
    whole: Container[str]
    """The collections that are the same for all partitions."""
    densifies_nothing: bool
    entering: Collection[str]
    """The source and the collections of unions. A partition exists if one of them has a document in it."""

    def lift(self, source: str, pipeline: Pipeline) -> Pipeline:
        first = list(filter(must_be_first, pipeline[:1]))
        stages, done = [*first, *self.partitioning.spreading], len(first)
        sorted_at: tuple[int, int] | None = None
        while done < len(pipeline):
            name = name_of(pipeline[done])
            if name == "$sort" and sorted_at is None:
                sorted_at = done, len(stages)
            lifted, taken = self._lifted(source, pipeline[done:])
            if not taken:
                # Sorting inside the array spares the stages before it from having to keep an order.
                start, kept = sorted_at or (done, len(stages))
                may_be_empty = len(self.entering) > 1 or any(kind_of(each).drops for each in pipeline[:start])
                of_nothing = (
                    self._each_partition(source) if may_be_empty and name in ("$facet", "$densify") else []
                )
                stages[kept:], taken = self._on_array(pipeline[start : done + 1], of_nothing, source), 1
            stages += lifted
            done += taken
            sorted_at = sorted_at if name in ROW_LOCAL | {"$sort"} else None
        return stages

    def _lifted(self, source: str, stages: Pipeline) -> tuple[Pipeline, int]:
        """Give the leading stages' form for all partitions, and how many it replaces (0 if it has none)."""
        stage = stages[0]
        name, spec = parts(stage)
        if name == "$sort" or isinstance(stage, Unfrozen):
            return [stage], 1
        if name in ("$lookup", "$graphLookup"):
            return self._joined(map_expressions(stage, _without_partition)), 1
        if name in ROW_LOCAL:
            return carrying(stage, PARTITION), 1
        if name == "$group":
            return _grouped(stages)
        if name in ("$limit", "$skip"):
            return _limited(stages)
        if name == "$unionWith":
            return [self._united(source, stage)], 1
        if self.densifies_nothing and fills_fixed_bounds(stage):
            return [], 0
        window = (
            _windowed(name, _without_partition(spec))
            if name in ("$setWindowFields", "$fill", "$densify")
            else None
        )
        return ([{name: window}], 1) if window else ([], 0)

    def _joined(self, stage: Stage) -> Pipeline:
        name, spec = parts(stage)
        if all(collection in self.whole for collection in collections_in([stage])):
            return [stage]
        if name == "$lookup":
            confined = self._confined([stage])[0][name]
            return [{name: {**confined, "let": {**spec.get("let", {}), VARIABLE: _OWN}}}]
        # Only inside a `$lookup` can the search's filter refer to the document.
        search = self._confined([{name: {**spec, "startWith": "$start", "as": "found"}}])
        given = {"$documents": [{"start": "$$start"}]}
        around = {
            "let": {"start": spec["startWith"], VARIABLE: _OWN},
            "pipeline": [given, *search, {"$unwind": "$found"}, {"$replaceWith": "$found"}],
            "as": spec["as"],
        }
        return [{"$lookup": around}]

    def _confined(self, pipeline: Pipeline) -> Pipeline:
        """Confine stages to the one partition that is in the variable."""
        stages, own = [], InPartition(self.partitioning)
        for stage in pipeline:
            stage, collection = map_subpipelines(stage, self._confined), collection_of(stage)
            name, spec = parts(stage)
            if (
                collection is None
                or collection in self.whole
                or "$documents" in map(name_of, subpipeline(stage)[:1])
            ):
                stages.append(stage)
            elif name == "$graphLookup":
                restriction = {"$and": [own["$match"], spec.get("restrictSearchWithMatch", {})]}
                stages.append({name: {**spec, "restrictSearchWithMatch": restriction}})
            else:
                stages.append(reading(stage, collection, at_start([own], subpipeline(stage))))
        return stages

    def _united(self, source: str, stage: Stage) -> Stage:
        collection, inner = collection_of(stage), subpipeline(stage)
        if (
            collection is not None
            and collection not in self.whole
            and "$documents" not in map(name_of, inner[:1])
        ):
            return reading(stage, collection, self.lift(collection, inner))
        joining = {
            "$lookup": {**({"from": collection} if collection else {}), "pipeline": list(inner), "as": _OUT}
        }
        return reading(stage, source, [*self._each_partition(source), *self._joined(joining), *_unwound()])

    def _each_partition(self, source: str) -> Pipeline:
        """Stages on the source that give one document for each partition, with no other field."""
        spreading = self.partitioning.spreading
        others = sorted(name for name in self.entering if name != source and name not in self.whole)
        unions = [{"$unionWith": {"coll": name, "pipeline": spreading}} for name in others]
        return [*spreading, *unions, _gathering({}), {"$replaceWith": {PARTITION: f"$_id.{PARTITION}"}}]

    def _on_array(self, stages: Pipeline, of_nothing: Pipeline, source: str) -> Pipeline:
        """`of_nothing` gives each partition, for stages that have an output even with no input."""
        blank = {"$unionWith": {"coll": source, "pipeline": [*of_nothing, {"$set": {_OUT: True}}]}}
        document = {"$cond": [f"${_OUT}", "$$REMOVE", _without_partition("$$ROOT")]}
        inner = [{"$documents": "$$all"}, *self._confined(stages)]
        around = {"let": {"all": "$all", VARIABLE: _OWN}, "pipeline": inner, "as": _OUT}
        return [
            *([blank] if of_nothing else []),
            _gathering({"all": {"$push": document}}),
            {"$set": {PARTITION: f"$_id.{PARTITION}"}},
            {"$lookup": around},
            *_unwound(),
        ]


def _grouped(stages: Pipeline) -> tuple[Pipeline, int]:
    spec = _without_partition(stages[0]["$group"])
    group = {"$group": {**spec, "_id": {PARTITION: _OWN, "k": group_value(spec["_id"])}}}
    # A `$set` that only works on the accumulated fields is lowered together with its `$group`.
    fields = stages[1].get("$set", {}) if len(stages) > 1 else {}
    is_own = bool(fields) and all(
        name != "_id" and name in spec and references(value) == {(name,)} for name, value in fields.items()
    )
    return [group, *stages[1 : 1 + is_own], RESTORING], 1 + is_own


def _limited(stages: Pipeline) -> tuple[Pipeline, int]:
    own = stages[: 2 if name_of(stages[0]) == "$skip" else 1]
    counts = [count_of(parts(stage)[1]) for stage in own]
    if name_of(own[-1]) != "$limit" or not counts[-1] or any(n is None or n < 0 for n in counts):
        return [], 0
    *skipped, count = filter(None, counts)
    needed = fields_needed(stages[len(own) :])
    is_narrow = needed is not None and all(name and name[0] != "$" for name in needed)
    narrowing = {"$project": {"_id": 0, **dict.fromkeys([*sorted(needed or ()), PARTITION], 1)}}
    first = {"$firstN": {"input": _without_partition("$$ROOT"), "n": sum(skipped) + count}}
    kept = {"$slice": [f"${_OUT}", sum(skipped), count]}
    return [
        *([narrowing] if is_narrow else []),
        _gathering({_OUT: first}),
        {"$set": {PARTITION: f"$_id.{PARTITION}", _OUT: kept}},
        *_unwound(),
    ], len(own)


def _windowed(name: str, spec: dict[str, Any]) -> dict[str, Any] | None:
    fields = spec.get("partitionByFields")
    if name == "$densify":
        bounds = spec["range"].get("bounds")
        if bounds == "full" and not fields:
            return {
                **spec,
                "partitionByFields": [PARTITION],
                "range": {**spec["range"], "bounds": "partition"},
            }
        return {**spec, "partitionByFields": [*fields, PARTITION]} if fields and bounds != "full" else None
    own = {f"f{n}": f"${field}" for n, field in enumerate(fields)} if fields else spec.get("partitionBy")
    if own is not None and not fields:  # the server refuses an array there, but not one inside our document
        # No branch may fail by itself, since the server can evaluate both ahead if the value is constant.
        check = {"$toInt": {"$cond": [{"$isArray": "$$it"}, "A window's partition cannot be an array", 1]}}
        own = {"$let": {"vars": {"it": own}, "in": {"$cond": [check, "$$it", None]}}}
    rest = {field: value for field, value in spec.items() if field != "partitionByFields"}
    return {**rest, "partitionBy": {PARTITION: _OWN, "k": {"$ifNull": [own, None]}}}


def _gathering(accumulators: dict[str, Any]) -> Stage:
    return Gathering({"$group": {"_id": {PARTITION: _OWN, "k": None}, **accumulators}})


def _unwound() -> Pipeline:
    return [{"$unwind": f"${_OUT}"}, with_tag(f"${_OUT}", hidden=PARTITION)]


def _without_partition(expression: Any) -> Any:
    return untagged(expression, PARTITION)
