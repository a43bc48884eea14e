"""From a change in a joined collection back to the keys that it touches."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from pymongo.errors import OperationFailure

from materializer.batching import in_chunks
from materializer.operators.base.context import Context, gather_keys
from materializer.operators.base.keys import Keys
from materializer.operators.base.operator import Dirtied, Entry, Everything, Operator
from materializer.operators.base.queries import Query
from materializer.operators.base.tables import Collation, Table
from materializer.operators.lookup.probes import ANY_TEXT, ANY_VALUE, probe_of_found, probe_of_value
from materializer.pipeline.stages import Pipeline
from storage.server.faults import is_refusal
from storage.values import raw
from storage.values.raw import Encoded, Key, Wrapped

_NULL = raw.wrap(raw.tagged(None))
_ANY_VALUE, _ANY_TEXT = (raw.inner(raw.tagged(probe)) for probe in (ANY_VALUE, ANY_TEXT))


@dataclass(eq=False, kw_only=True)
class UntracedLookup(Operator):
    """Has no equality, so any change to its collection may touch any key."""

    async def copy_changed(self, context: Context, left: Sequence[Entry], came: Sequence[Entry]) -> Dirtied:
        return Everything("untraced")


@dataclass(eq=False, kw_only=True)
class IndexedLookup(Operator):
    """Joins a stored field of the source to an `_id`, or to entries. An index on the field finds the keys."""

    source: str
    path: str
    filters: Pipeline

    async def changed(self, context: Context, collection: str, ids: Collection[Wrapped]) -> Dirtied:
        try:
            return await self._joining(context, ids, self.filters)
        except OperationFailure as error:
            if not (self.filters and is_refusal(error)):
                raise
        return await self._joining(context, ids, ())  # the step deals with the documents that fail a filter

    async def _joining(self, context: Context, ids: Collection[Wrapped], filters: Pipeline) -> Dirtied:
        found: set[Key] = set()
        for chunk in in_chunks(ids, len):
            wanted = raw.sendable(raw.document({b"$in": raw.array(map(raw.unwrap, chunk))}))
            # An empty array joins as null, but no query for null finds it.
            empty = [{self.path: []}, {self.path: {"$exists": False}}] if _NULL in chunk else []
            stages = [{"$match": {"$or": [{self.path: wanted}, *empty]}}, *filters]
            if not await gather_keys(
                context, Query(self.source, [*stages, {"$replaceWith": {"k": "$_id"}}]), found
            ):
                return Everything("too_many_changes")
        return found

    async def copy_changed(self, context: Context, left: Sequence[Entry], came: Sequence[Entry]) -> Dirtied:
        values = {raw.wrap(raw.first_value(probe)) for probe in _probes_in([*left, *came])}
        return await self.changed(context, self.source, values)


@dataclass(eq=False, kw_only=True)
class ProbedLookup(Operator):
    """Stores, under each key, probes of the values that it looked up and of the documents that it found."""

    probes: Table
    filters: Pipeline
    """Stages that every joined document passes."""
    findable: Any
    """An expression for the probes of a joined document, or None if it is joined by its `_id`."""
    id_collation: Collation
    """The default collation of the joined collection."""
    takes_patterns: bool

    async def changed(self, context: Context, collection: str, ids: Collection[Wrapped]) -> Dirtied:
        if self.findable is None:
            of_ids = [probe_of_value(raw.unwrap(id_)) for id_ in ids]
            return await self._keys(context, [*of_ids, *[_ANY_TEXT] * self.takes_patterns])
        probes = set(map(probe_of_found, ids))
        later = [*self.filters, {"$replaceWith": {"probes": self.findable}}]
        for chunk in in_chunks(map(raw.canonical, ids), len):
            query = Query(collection, Keys(chunk).of_documents(), later, collation=self.id_collation)
            probes.update(_probes_in(map(raw.fields, await context.read(query))))
        return await self._keys(context, probes)

    async def copy_changed(self, context: Context, left: Sequence[Entry], came: Sequence[Entry]) -> Dirtied:
        return await self._keys(context, set(_probes_in([*left, *came])))

    async def _keys(self, context: Context, probes: Collection[Encoded]) -> Dirtied:
        """The keys that have one of these probes."""
        if _ANY_VALUE in probes:
            return Everything("untraced")
        found: set[Key] = set()
        for chunk in in_chunks([*probes, _ANY_VALUE], len):
            stages: Pipeline = [
                {"$match": {"probes": {"$in": list(map(raw.sendable, chunk))}}},
                {"$replaceWith": {"k": f"${self.probes.id_field}.k"}},
            ]
            if not await gather_keys(context, Query(self.probes.alias, stages), found):
                return Everything("too_many_changes")
        return found


def _probes_in(entries: Iterable[Entry]) -> Iterable[Encoded]:
    return (raw.inner(probe) for entry in entries for probe in raw.items(entry[b"probes"]))
