"""Sending the small reads of several views as one command.

The steps of a round run side by side, and ask at the same moment. Their reads of one snapshot become one
pipeline, in which each answer is marked with its place:

    [{$documents: []},
     {$unionWith: {coll: "orders", pipeline: [..., {$limit: 201}, {$replaceWith: {0: "$$ROOT"}}]}},
     {$unionWith: {coll: "groups", pipeline: [..., {$limit: 201}, {$replaceWith: {1: "$$ROOT"}}]}}]

Reads that start with the same filter, as those of changed documents do, share it through a `$facet`.
Whatever is large, is slow or fails is read again by its own view, in a command of its own.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple, TypeAlias

import bson
import structlog
from bson import Timestamp
from more_itertools import map_reduce
from pymongo.errors import DocumentTooLarge, OperationFailure

from materializer.databases import sibling
from materializer.feed.snapshots import MANY, Snapshot, collect
from materializer.logs import told
from materializer.pipeline.stages import Pipeline, Stage, name_of
from materializer.tasks import until_quiet
from storage.server.driver import Database
from storage.values import raw
from storage.values.raw import Encoded

log = structlog.get_logger()

_IN_A_COMMAND = 50
"""Atlas's smallest clusters allow 50 stages in a pipeline."""
_PATIENCE_MS = 250
_ONE_FOR_ONE = frozenset(["$match", "$set", "$addFields", "$unset", "$project", "$replaceWith"])


class Place(NamedTuple):
    """What all reads of one command have in common."""

    database: str | None
    """None is the daemon's own."""
    time: Timestamp | None
    """None is the present."""


Share: TypeAlias = Callable[[str | None, Pipeline, Place], Awaitable[list[Encoded] | None]]
"""`SharedReads.read` for one view."""


@dataclass(eq=False)
class _Read:
    view: str
    collection: str | None
    stages: Pipeline
    answer: "asyncio.Future[list[Encoded] | None]" = field(default_factory=asyncio.Future)

    def give(self, documents: list[Encoded] | None) -> None:
        if not self.answer.done():
            self.answer.set_result(documents)


class SharedReads:
    """Gathers the reads of one round. The first view to ask sends the command for all."""

    def __init__(self, db_for: Callable[[Sequence[str]], Database]) -> None:
        """`db_for` gives a database whose commands name these views."""
        self._db_for = db_for
        self._gathering: dict[Place, list[_Read]] = {}

    async def read(
        self, view: str, collection: str | None, stages: Pipeline, place: Place
    ) -> list[Encoded] | None:
        """The output of stages that need no collation, or None if the view has to run them by itself."""
        own, reads = _Read(view, collection, stages), self._gathering.get(place)
        if reads is not None and len(reads) < _IN_A_COMMAND - 1:
            reads.append(own)
            return await own.answer
        reads = self._gathering[place] = [own]
        try:
            try:
                await until_quiet(reads.__len__)
            finally:
                if self._gathering.get(place) is reads:
                    del self._gathering[place]
            if len(reads) > 1:
                await self._send(reads, place)
        finally:
            for each in reads:
                each.give(None)
        return own.answer.result()

    async def _send(self, reads: Sequence[_Read], place: Place) -> None:
        db = sibling(self._db_for([each.view for each in reads]), place.database)
        snapshot = Snapshot(db, place.time, {"maxTimeMS": _PATIENCE_MS})
        alike = map_reduce(enumerate(reads), lambda pair: _start_of(pair[1]) or pair[0])
        pipeline = [{"$documents": []}, *map(_part, alike.values())]
        try:
            found = await collect(snapshot.batches(None, pipeline))
        except (OperationFailure, DocumentTooLarge) as error:
            log.debug("reading_apart", error=told(error))
            return
        answers: list[list[Encoded]] = [[] for _ in reads]
        for name, value in chain.from_iterable(map(raw.elements, found)):
            of_facet = raw.kind_of(value) == raw.ARRAY
            answers[int(name)] += map(raw.inner, raw.items(value) if of_facet else [value])
        for each, documents in zip(reads, answers, strict=True):
            each.give(documents if len(documents) <= MANY else None)


def _start_of(read: _Read) -> tuple[str, bytes] | None:
    """What is the same for reads that can go on from one filter, if this read can."""
    if read.collection is None or len(read.stages) < 2 or name_of(read.stages[0]) != "$match":
        return None
    # A whole new document has its fields in one order, whatever else is read along with it.
    is_plain = all(name_of(stage) in _ONE_FOR_ONE for stage in read.stages[1:])
    is_new = name_of(read.stages[-1]) == "$replaceWith"
    return (read.collection, bson.encode(read.stages[0])) if is_plain and is_new else None


def _part(reads: Sequence[tuple[int, _Read]]) -> Stage:
    """A stage that adds the answers of some reads, each under its place. They all have one first stage."""
    (place, first), limit = reads[0], {"$limit": MANY + 1}
    if len(reads) == 1:
        stages = [*first.stages, limit, {"$replaceWith": {str(place): "$$ROOT"}}]
    else:
        branches = {str(place): [*read.stages[1:], limit] for place, read in reads}
        stages = [first.stages[0], {"$facet": branches}]
    return {"$unionWith": {**({"coll": first.collection} if first.collection else {}), "pipeline": stages}}
