"""Under `partition_by`, each document carries its partition through the pipeline in a hidden field."""

from dataclasses import dataclass
from typing import Any

from materializer.pipeline.stages import Pipeline
from materializer.pipeline.tags import TAG

PARTITION = f"{TAG}_partition"
"""It holds `{v: value}`, and under a collation a hash `h` that keeps "T1" apart from "t1"."""
VARIABLE = "materializer_partition"
"""The variable that holds the same value inside a join."""

RESTORING = {"$set": {PARTITION: f"$_id.{PARTITION}", "_id": "$_id.k"}}
"""Follows a `$group` whose `_id` is the partition and, in `k`, the key that the user wrote."""

_TYPES = ["string", "int", "long", "double", "decimal", "objectId", "binData"]


@dataclass(frozen=True)
class Partitioning:
    field: str
    is_collated: bool

    @property
    def of_document(self) -> Any:
        """An expression for the partitions that a stored document is in: one for each element of an array."""
        values = {"$cond": [{"$isArray": f"${self.field}"}, f"${self.field}", [f"${self.field}"]]}
        valid = {"$filter": {"input": values, "cond": {"$in": [{"$type": "$$this"}, _TYPES]}}}
        is_text = {"$eq": [{"$type": "$$this"}, "string"]}
        exact = {"h": {"$cond": [is_text, {"$toHashedIndexKey": "$$this"}, None]}} if self.is_collated else {}
        return {"$map": {"input": valid, "in": {"v": "$$this", **exact}}}

    @property
    def spreading(self) -> Pipeline:
        """Stages that give each stored document once for each of its partitions."""
        return [{"$set": {PARTITION: {"$setUnion": [self.of_document]}}}, {"$unwind": f"${PARTITION}"}]


class Gathering(dict[str, Any]):
    """A `$group` of the plan's own, which gathers a partition's documents for a stage that needs all."""


class InPartition(dict[str, Any]):
    """The `$match` that confines a join to the partition of the document that it is for."""

    def __init__(self, partitioning: Partitioning) -> None:
        self.partitioning = partitioning
        super().__init__({"$match": {"$expr": {"$in": [f"$${VARIABLE}", partitioning.of_document]}}})
