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
from collections.abc import Callable, Coroutine, Sequence
from itertools import chain, zip_longest
from typing import Any, NamedTuple, TypeAlias

import bson
import structlog
from bson import Timestamp
from bson.errors import BSONError
from more_itertools import map_reduce
from pymongo.errors import PyMongoError

from materializer.databases import sibling
from materializer.feed.snapshots import MANY, Snapshot, collect
from materializer.logs import crash, told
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


Answer: TypeAlias = "asyncio.Future[list[Encoded] | None]"
Share: TypeAlias = Callable[[str | None, Pipeline, Place], Answer]
"""`SharedReads.read` for one view."""
Spawn: TypeAlias = Callable[[Coroutine[Any, Any, None], str], None]
"""Runs work in a task with this name, which ends with the daemon."""


class _Read(NamedTuple):
    view: str
    collection: str | None
    stages: Pipeline
    answer: Answer


class SharedReads:
    """Gathers the reads of one round. A read is on its way as soon as it is asked for."""

    def __init__(self, db_for: Callable[[Sequence[str]], Database], spawn: Spawn) -> None:
        """`db_for` gives a database whose commands name these views."""
        self._db_for, self._spawn = db_for, spawn
        self._gathering: dict[Place, list[_Read]] = {}

    def read(self, view: str, collection: str | None, stages: Pipeline, place: Place) -> Answer:
        """The output of stages that need no collation, or None if the view has to run them by itself."""
        reads = self._gathering.get(place)
        if reads is None or len(reads) == _IN_A_COMMAND - 1:
            reads = self._gathering[place] = []
            self._spawn(self._answer(reads, place), "materializer shared read")
        reads.append(_Read(view, collection, stages, asyncio.Future()))
        return reads[-1].answer

    async def _answer(self, reads: Sequence[_Read], place: Place) -> None:
        answers: list[list[Encoded]] = []
        try:
            await until_quiet(reads.__len__)
            if self._gathering.get(place) is reads:
                del self._gathering[place]
            if len(reads) == 1:
                _end_if_cancelled(reads[0].answer)
            answers = await self._send(reads, place)
        except (PyMongoError, BSONError) as error:  # the view that it concerns meets it again
            log.debug("reading_apart", error=told(error))
        except Exception as error:
            log.warning("reading_apart", **crash(error))
        finally:
            for read, found in zip_longest(reads, answers):
                if not read.answer.done():
                    read.answer.set_result(None if found is None or len(found) > MANY else found)

    async def _send(self, reads: Sequence[_Read], place: Place) -> list[list[Encoded]]:
        db = sibling(self._db_for([each.view for each in reads]), place.database)
        snapshot = Snapshot(db, place.time, {"maxTimeMS": _PATIENCE_MS} if len(reads) > 1 else {})
        alike = map_reduce(enumerate(reads), lambda pair: _start_of(pair[1]) or pair[0])
        found = await collect(snapshot.batches(None, [{"$documents": []}, *map(_part, alike.values())]))
        answers: list[list[Encoded]] = [[] for _ in reads]
        for name, value in chain.from_iterable(map(raw.elements, found)):
            of_facet = raw.kind_of(value) == raw.ARRAY
            answers[int(name)] += map(raw.inner, raw.items(value) if of_facet else [value])
        return answers


def _end_if_cancelled(answer: Answer) -> None:
    """A read that holds up no other has no time limit, so its task ends when its view stops waiting."""
    task = asyncio.current_task()
    assert task is not None
    answer.add_done_callback(lambda _: answer.cancelled() and task.cancel())


def _start_of(read: _Read) -> tuple[str, bytes] | None:
    """What is the same for reads that can go on from one filter, if this read can."""
    if read.collection is None or len(read.stages) < 2 or name_of(read.stages[0]) != "$match":
        return None
    # A whole new document has its fields in one order, whatever else is read along with it.
    is_plain = _ONE_FOR_ONE.issuperset(chain.from_iterable(read.stages))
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
