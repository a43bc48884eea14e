"""Making a pipeline read an input's rows as they are right for a time, though they were stored later.

A command reads every collection at one snapshot, and at the time T an input still has the rows for an earlier
time. So each read of it leaves out the documents that are stale, and adds the fresh ones from the command:

>>> patch = Patch(stale=[raw.tagged(1)], fresh=[raw.document({b"_id": raw.tagged(2)})])
>>> [name_of(stage) for stage in Overlay({"totals": patch}).applied("totals", [{"$count": "n"}])]
['$match', '$unionWith', '$count']

A join still finds all other rows through the input's indexes.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from materializer.errors import ViewError
from materializer.pipeline.analysis.order import order_shows
from materializer.pipeline.effects import top_of
from materializer.pipeline.stages import (
    Pipeline,
    Stage,
    all_stages,
    collection_of,
    map_subpipelines,
    must_be_first,
    name_of,
    reading,
    subpipeline,
)
from storage.values import raw
from storage.values.raw import Encoded, Tagged

MOST_BYTES = 8_000_000
"""Of patches in one command, which also has to hold the pipeline."""
_MOST_JOINED = 1000
"""A join goes through all of a patch for each of its own documents."""
_LOCAL = "materializer_local"


class InputUnsettled(ViewError):
    """An input's rows for a view's time cannot be had. Those for a later time may."""

    def __init__(self, cause: str, next_step: str = "Verify again while its sources are quiet.") -> None:
        super().__init__(cause, next_step, code="not_verifiable")


@dataclass(frozen=True)
class Patch:
    """What turns a collection at a snapshot into the rows that are right for that time."""

    stale: Sequence[Tagged] = ()
    """The `_id`s of the documents to leave out."""
    fresh: Sequence[Encoded] = ()
    """The documents to add, in the stored form."""
    computed_by: Pipeline | None = None
    """The input's pipeline, if some documents are its own result and were never stored."""

    def __add__(self, other: "Patch") -> "Patch":
        stale, fresh = [*self.stale, *other.stale], [*self.fresh, *other.fresh]
        return Patch(stale, fresh, self.computed_by or other.computed_by)

    def __bool__(self) -> bool:
        return bool(self.stale or self.fresh)

    @property
    def rows(self) -> int:
        return max(len(self.stale), len(self.fresh))

    @property
    def size(self) -> int:
        """About how many bytes it takes in a command."""
        return sum(len(each) + 10 for each in (*self.stale, *self.fresh))

    @property
    def stale_documents(self) -> Stage:
        """The query for the documents to leave out."""
        return {"_id": raw.sendable(raw.document({b"$in": raw.array(self.stale)}))}

    def stages(self, join: Stage | None) -> list[Stage]:
        """The stages to begin a read with. `join` is the argument of the `$lookup`, if it is one."""
        fresh: list[Stage] = [{"$documents": {"$literal": list(map(raw.sendable, self.fresh))}}]
        if join and "foreignField" in join:
            # The server matches `foreignField` before the sub-pipeline, so the same join is made again here.
            fields = {name: join[name] for name in ("localField", "foreignField")}
            fresh = [
                {"$documents": [f"$${_LOCAL}"]},
                {"$lookup": {**fields, "pipeline": fresh, "as": _LOCAL}},
                {"$unwind": f"${_LOCAL}"},
                {"$replaceWith": f"${_LOCAL}"},
            ]
        adding: list[Stage] = [{"$unionWith": {"pipeline": fresh}}] if self.fresh else []
        return [{"$match": {"$nor": [self.stale_documents]}}, *adding]


@dataclass(frozen=True)
class Overlay:
    """The patches of the collections that need one."""

    patches: Mapping[str, Patch]

    def applied(self, source: str, pipeline: Pipeline) -> list[Stage]:
        """Give the pipeline with every read of those collections patched."""
        sizes: dict[str, int] = {}

        def prefix(collection: str, stage: Stage | None, inner: Pipeline) -> Pipeline:
            patch, name = self.patches[collection], stage and name_of(stage)
            if name == "$graphLookup" or any(map(must_be_first, inner[:1])):
                raise InputUnsettled(
                    f"The rows of {collection!r} were not yet right at the view's time, and $graphLookup, "
                    "$geoNear and $text can read only stored rows."
                )
            sizes[collection] = sizes.get(collection, 0) + patch.size
            join = stage and stage.get("$lookup")
            if sum(sizes.values()) > MOST_BYTES or (join and patch.rows > _MOST_JOINED):
                raise too_far_behind(collection)
            return patch.stages(join)

        return self._prefixed(source, pipeline, prefix)

    def composed(self, source: str, pipeline: Pipeline) -> list[Stage]:
        """Give the pipeline, for analysis only, with the stages that computed a patch before its reads."""
        return self._prefixed(
            source, pipeline, lambda collection, *_: self.patches[collection].computed_by or ()
        )

    def reordered_join(self, pipeline: Pipeline) -> str | None:
        """Name a patched collection whose order a join leaves open and shows. Fresh documents come last."""
        for stage in all_stages(pipeline):
            collection, inner = collection_of(stage), subpipeline(stage)
            with_ties = [each for each in inner if "_id" in each.get("$sort", {"_id": 1})]
            is_patched = name_of(stage) == "$lookup" and collection in self.patches
            if is_patched and inner and order_shows(with_ties, at_end=True):
                return collection
        return None

    def _prefixed(
        self, source: str, pipeline: Pipeline, prefix: Callable[[str, Stage | None, Pipeline], Pipeline]
    ) -> list[Stage]:
        def inside(stage: Stage) -> Stage:
            stage = map_subpipelines(stage, lambda inner: list(map(inside, inner)))
            collection, inner = collection_of(stage), subpipeline(stage)
            if collection is None or collection not in self.patches:
                return stage
            return reading(_naming_local(stage), collection, [*prefix(collection, stage, inner), *inner])

        first = prefix(source, None, pipeline) if source in self.patches else ()
        return [*first, *map(inside, pipeline)]


NO_OVERLAY = Overlay({})


def too_far_behind(collection: str) -> InputUnsettled:
    return InputUnsettled(f"Too many rows of {collection!r} were not yet right at the view's time.")


def _naming_local(stage: Stage) -> Stage:
    """Give a join a variable for the part of its own document that has the `localField`."""
    join = stage.get("$lookup", {})
    if "localField" not in join:
        return stage
    top = top_of(join["localField"])
    return {"$lookup": {**join, "let": {**join.get("let", {}), _LOCAL: {top: f"${top}"}}}}
