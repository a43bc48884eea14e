"""Reading the views that a view follows, as they are right for its cut.

A followed view commits its rows for a cut some time after that cut. So its target is read in the snapshot of
that commit, while ordinary collections are read at the cut. If both views are in one round, the commit is
still to come. The target is then read as it was before, with the changes to its rows laid over it.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Self

from bson import Timestamp
from pymongo.errors import OperationFailure
from pymongo.read_concern import ReadConcern

from materializer.operators.base.context import Overlay
from materializer.operators.base.queries import Query, literal_documents
from materializer.pipeline.stages import Pipeline, Stage, name_of
from storage.server.driver import Database, Document, bookkeeping
from storage.server.faults import Fault, fault_of
from storage.server.statements import Write
from storage.values import raw
from storage.values.raw import Encoded, Tagged, Wrapped

Changed = Mapping[str, Collection[Wrapped] | None]


@dataclass
class InputRows:
    """Where one step finds the rows of the views that it follows. Both fields are by collection."""

    times: Mapping[str, Timestamp] = field(default_factory=dict)
    """The snapshots to read, where they are later than the cut."""
    overlays: Mapping[str, Overlay] = field(default_factory=dict)
    """The changes that those snapshots lack."""
    was_approximate: bool = False
    """Whether the search for an error's cause has read some collections at a time that is not theirs."""

    @property
    def differ_from_the_cut(self) -> bool:
        return bool(self.times or self.overlays)

    def ids_in(self, collection: str) -> list[Wrapped]:
        return list(map(raw.wrap, self.overlays[collection].ids))

    def laid_over(self, query: Query, *, is_collated: bool) -> Query:
        """The query, with the changes to its collection added after the stages that can use an index."""
        if (overlay := self.overlays.get(query.collection or "")) is None:
            return query
        filters = list(takewhile(lambda stage: name_of(stage) == "$match", query.stages))
        rest = query.stages[len(filters) :]
        added = {"$unionWith": {"pipeline": [literal_documents(overlay.documents), *filters]}}
        stored = [*filters, _without(overlay, is_collated), *_first_in_order(rest)]
        return query._replace(stages=[*stored, *[added] * bool(overlay.documents), *rest])


@dataclass
class InputTimes:
    """What a view's state keeps of the `InputRows` of its last step. All fields are by collection.

    Only a first node with no table needs the times, to read again what it gave before.
    """

    at: dict[str, Timestamp] = field(default_factory=dict)
    before: dict[str, Timestamp] = field(default_factory=dict)
    """The same, for the step before."""
    overlaid: dict[str, list[Wrapped]] = field(default_factory=dict)
    """The rows that were read before they had committed. They may never have, so the next step reads them."""

    def move_on(self, rows: InputRows, changed: Changed, *, keeps_times: bool) -> Changed:
        """Take the inputs of a new cut. Gives the changed ids with those that no event has told of."""
        laid_over = {name: rows.ids_in(name) for name in rows.overlays}
        all_changed = dict(changed)
        for name, ids in [*self.overlaid.items(), *laid_over.items()]:
            if ids and (known := all_changed.get(name, ())) is not None:
                all_changed[name] = dict.fromkeys([*known, *ids])
        self.before, self.at, self.overlaid = self.at, dict(rows.times) if keeps_times else {}, laid_over
        return all_changed

    def committed(self, times: Mapping[str, Timestamp], *, keeps_times: bool) -> None:
        """Note that the overlaid rows of some collections are in these snapshots."""
        for name in self.overlaid.keys() & times.keys():
            del self.overlaid[name]
            if keeps_times:
                self.at[name] = times[name]

    async def find_commits(self, db: Database, cut: Timestamp) -> bool:
        """Look up when the overlaid rows committed, which a state that committed with them could not know.

        False if the oplog no longer tells.
        """
        try:
            for name in self.overlaid:
                self.at[name] = await _first_write(db, name, max(cut, self.at.get(name, cut)))
        except OperationFailure as error:
            if fault_of(error) is not Fault.HISTORY_LOST:
                raise
            return False
        self.overlaid = {}
        return True

    def document(self, *, is_whole: bool) -> Document:
        """A whole state commits no sooner than the overlaid rows, so it needs none of their ids."""
        overlaid = [[name, b"" if is_whole else b"".join(ids)] for name, ids in self.overlaid.items()]
        return {"at": _pairs(self.at), "before": _pairs(self.before), "overlaid": overlaid}

    @classmethod
    def of(cls, document: Document) -> Self:
        overlaid = {name: list(map(raw.as_wrapped, raw.split(ids))) for name, ids in document["overlaid"]}
        return cls(dict(document["at"]), dict(document["before"]), overlaid)


def overlay_of(writes: Iterable[Write], collection: str) -> Overlay:
    """What a commit's writes change in a collection of rows."""
    ids: dict[Tagged, None] = {}
    documents: list[Encoded] = []
    for write in (each for each in writes if each.collection == collection and not each.must_miss):
        for item in write.items:
            if write.kind == "delete":
                ids[raw.stored_id(item["q"].raw)] = None
            else:
                sent: Any = item["u"] if write.kind == "update" else item
                documents.append(Encoded(sent.raw))
                ids[raw.stored_id(documents[-1])] = None
    return Overlay(list(ids), documents)


async def _first_write(db: Database, collection: str, after: Timestamp) -> Timestamp:
    start, only_time = Timestamp(after.time, after.inc + 1), [{"$project": {"clusterTime": 1}}]
    rows = bookkeeping(db, collection).with_options(read_concern=ReadConcern("majority"))
    async with await rows.watch(only_time, start_at_operation_time=start) as events:
        time: Timestamp = (await events.next())["clusterTime"]
        return time


def _without(overlay: Overlay, is_collated: bool) -> Stage:
    """A stage that leaves out the stored rows which have changed."""
    ids = raw.array(overlay.ids)
    others = {"_id": raw.sendable(raw.document({b"$nin": ids}))}
    if not is_collated:
        return {"$match": others}

    def exactly(value: str) -> list[object]:
        return [value, {"$toHashedIndexKey": value}]  # a hash tells apart what the collation holds equal

    changed = {"$map": {"input": raw.sendable(raw.document({b"$literal": ids})), "in": exactly("$$this")}}
    return {"$match": {"$or": [others, {"$expr": {"$not": {"$in": [exactly("$_id"), changed]}}}]}}


def _first_in_order(stages: Pipeline) -> Pipeline:
    """If the stages take only the first documents in some order, stages that keep just those."""
    names = list(map(name_of, stages[:3]))
    if names[:2] == ["$sort", "$limit"]:
        return stages[:2]
    if names == ["$sort", "$skip", "$limit"]:
        return [stages[0], {"$limit": stages[1]["$skip"] + stages[2]["$limit"]}]
    return []


def _pairs(times: Mapping[str, Timestamp]) -> list[list[object]]:
    """The name of a collection may have dots, so it is not used as the name of a field."""
    return [[name, time] for name, time in times.items()]
