"""Finding the views that a cut concerns, at a cost that grows with the changes and not with the views."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple, Protocol

import structlog
from bson import Timestamp
from more_itertools import constrained_batches
from pymongo.errors import PyMongoError

from materializer.causes import Cause
from materializer.daemon.registry import Spec
from materializer.daemon.worker.status import ViewStatus
from materializer.databases import sibling, unqualified
from materializer.feed.cuts import Cut
from materializer.feed.touched import Touched
from materializer.logs import told
from materializer.records.table_names import owner_of_table, owner_of_view
from materializer.tasks import together
from storage.server.driver import RAW, Database, Document, bookkeeping
from storage.values import raw
from storage.values.raw import Key, Tagged, Wrapped

log = structlog.get_logger()

_Partitions = dict[Key, set[Wrapped]]
_NULL = raw.tagged(None)
_NO_PARTITION = (None, raw.key_of(_NULL))
_READ_BYTES, _READ_IDS = 2_000_000, 2000
"""Small enough that going through one answer does not hold up the other views."""


class Recipient(Protocol):
    spec: Spec
    status: ViewStatus

    def receive(self, cut: Cut, collection: str, ids: set[Wrapped], rerun: Cause | None) -> None: ...


class Listener(Protocol):
    """Takes the cuts whole, whatever partition a change is in."""

    collections: frozenset[str]

    def receive(self, cut: Cut) -> None: ...


class Delivery(NamedTuple):
    to: Recipient
    collection: str
    ids: set[Wrapped]
    rerun: Cause | None


class _Index:
    """Recipients by qualified collection, partition field and partition."""

    def __init__(self) -> None:
        self.entries: dict[str, dict[str | None, dict[Key, set[Recipient]]]] = {}

    def add(self, recipient: Recipient, collection: str, scope: Mapping[str, Any]) -> None:
        field, partition = _address(scope)
        self.entries.setdefault(collection, {}).setdefault(field, {}).setdefault(partition, set()).add(
            recipient
        )

    def remove(self, recipient: Recipient, collection: str, scope: Mapping[str, Any]) -> None:
        field, partition = _address(scope)
        fields = self.entries[collection]
        fields[field][partition].remove(recipient)
        if not fields[field][partition]:
            del fields[field][partition]
        if not fields[field]:
            del fields[field]
        if not fields:
            del self.entries[collection]


class Router:
    def __init__(self, db: Database, partition_field: str) -> None:
        self._db = db
        self._partition_field = partition_field
        self._readers, self._writers = _Index(), _Index()
        self._recipients: set[Recipient] = set()
        self._owners = _Index()
        self.listeners: set[Listener] = set()

    @property
    def collections(self) -> list[frozenset[str]]:
        """The sources, the targets and the owners of tables that the stream has to cover."""
        sources = frozenset(self._readers.entries).union(*(each.collections for each in self.listeners))
        return [sources, frozenset(self._writers.entries), frozenset(self._owners.entries)]

    def __contains__(self, recipient: Recipient) -> bool:
        return recipient in self._recipients

    def share_of(self, cut: Cut) -> tuple[dict[str, Touched], dict[str, Touched]]:
        """Give the cut's changes to sources, and its writes by hand, that have a recipient."""
        written = {
            name: touched
            for name, touched in cut.written.items()
            if name in self._readers.entries or any(name in each.collections for each in self.listeners)
        }
        return written, {
            name: touched
            for name, touched in cut.tampered.items()
            if name in self._writers.entries or owner_of_table(name) in self._owners.entries
        }

    def add(self, recipient: Recipient) -> None:
        self._recipients.add(recipient)
        for index, collection, scope in self._subscriptions(recipient.spec):
            index.add(recipient, collection, scope)

    def remove(self, recipient: Recipient) -> None:
        if recipient in self._recipients:
            self._recipients.remove(recipient)
            for index, collection, scope in self._subscriptions(recipient.spec):
                index.remove(recipient, collection, scope)

    def tell_listeners(self, cut: Cut) -> None:
        """Call this at the moment when the recipients get their deliveries."""
        for listener in self.listeners if cut.written or cut.tampered else ():
            listener.receive(cut)

    async def route(self, cut: Cut) -> list[Delivery]:
        deliveries = []
        for collection, touched in cut.written.items():
            relevant = cache(touched.ids)
            for recipient, among in await self._concerned(self._readers, cut, collection, touched):
                if delivery := _of_writes(recipient, collection, touched, relevant, among):
                    deliveries.append(delivery)
        for collection, touched in cut.tampered.items():
            for recipient, _ in await self._concerned(
                self._owners, cut, owner_of_table(collection) or "", touched
            ):
                deliveries.append(Delivery(recipient, collection, set(), "drift"))
            concerned = await self._concerned(self._writers, cut, collection, touched)
            for recipient in {*dict(concerned), *self._moved_within(collection)}:
                deliveries.append(Delivery(recipient, collection, set(), "target_changed"))
        return [delivery for delivery in deliveries if delivery.to in self._recipients]

    def _subscriptions(self, spec: Spec) -> Iterator[tuple[_Index, str, Mapping[str, Any]]]:
        assert spec.placement is not None
        scope = {spec.view.partition_field or self._partition_field: spec.view.partition}
        for collection, read in spec.plan.inputs.items():
            yield self._readers, spec.plan.qualified(collection), scope if read.confined else {}
        yield self._writers, spec.view.target, spec.placement.form.scope
        if spec.plan.reads_the_past and (source := spec.plan.source) in spec.follows:
            # It takes a snapshot of that target for what it has read, which a write by hand makes untrue.
            yield self._writers, source, {}
        yield self._owners, owner_of_view(spec.name), {}

    def _moved_within(self, target: str) -> Iterator[Recipient]:
        """Find the recipients that `storage_targets` has given another partition since they were added."""
        for by_partition in self._writers.entries.get(target, {}).values():
            for recipient in chain.from_iterable(by_partition.values()):
                planned, actual = recipient.spec.placement, recipient.status.placement
                if planned and actual and planned.form != actual.form:
                    yield recipient

    async def _concerned(
        self, index: _Index, cut: Cut, collection: str, touched: Touched
    ) -> list[tuple[Recipient, set[Wrapped] | None]]:
        """Each recipient with the changed documents of its partition, or None if all may be."""
        found: list[tuple[Recipient, set[Wrapped] | None]] = []
        for field, by_partition in list(index.entries.get(collection, {}).items()):
            partitions = None
            if field is not None and touched.is_complete:
                partitions = await self._partitions(cut, collection, field, touched, index is self._writers)
            if partitions is None:
                found += [
                    (recipient, None) for recipients in by_partition.values() for recipient in recipients
                ]
            else:
                found += [(to, ids) for name, ids in partitions.items() for to in by_partition.get(name, ())]
        return found

    async def _partitions(
        self, cut: Cut, collection: str, field: str, touched: Touched, in_target: bool
    ) -> _Partitions | None:
        """Where the documents were and are, read from snapshots; None if that cannot be told."""
        ids, seen = touched.ids(), set()
        may_have_moved = bool(touched.ids(frozenset([field])))
        partitions: defaultdict[Key, set[Wrapped]] = defaultdict(set)
        for some in constrained_batches(ids, _READ_BYTES, _READ_IDS, strict=False):
            read = partial(self._read, collection, field, some)
            try:
                if may_have_moved:
                    first, second = await together(read(cut.previous), read(cut.time))
                else:
                    first, second = [], await read(cut.time)
            except PyMongoError as error:  # each partition's view then finds out for itself
                log.warning("routing_failed", collection=collection, error=told(error))
                return None
            for document in first + second:
                seen.add(packed := raw.wrap(document[b"_id"]))
                value = document.get(field.encode(), _NULL)
                for partition in raw.items(value) if raw.kind_of(value) == raw.ARRAY else [value]:
                    partitions[raw.key_of(partition)].add(packed)
        if not in_target:
            return partitions
        # A row can be committed, and then deleted or moved by hand, within one cut. No snapshot has that.
        for packed in ids:
            stored_id = raw.unwrap(packed)
            parts = raw.fields(raw.inner(stored_id)) if raw.kind_of(stored_id) == raw.DOCUMENT else {}
            if b"_partition" in parts:
                partitions[raw.key_of(parts[b"_partition"])].add(packed)
            elif packed not in seen:
                return None
        return partitions

    async def _read(
        self, collection: str, field: str, ids: Sequence[Wrapped], time: Timestamp
    ) -> list[dict[bytes, Tagged]]:
        among = raw.sendable(raw.document({b"$in": raw.array(map(raw.unwrap, ids))}))
        stages: list[Document] = [{"$match": {"_id": among}}, {"$project": {field: 1}}]
        database, name = unqualified(collection)
        documents = bookkeeping(sibling(self._db, database), name).with_options(codec_options=RAW)
        concern = {"level": "snapshot", "atClusterTime": time}
        cursor = await documents.aggregate(stages, readConcern=concern, batchSize=len(ids) + 1)
        return [raw.fields(bytes(document.raw)) for document in await cursor.to_list()]


def _of_writes(
    recipient: Recipient,
    collection: str,
    touched: Touched,
    relevant: Callable[[frozenset[str] | None], set[Wrapped]],
    among: set[Wrapped] | None,
) -> Delivery | None:
    _, collection = unqualified(collection)
    read = recipient.spec.plan.inputs[collection].fields
    if rerun := touched.rerun(read):
        return Delivery(recipient, collection, set(), rerun)
    ids = relevant(read) if among is None else relevant(read) & among
    return Delivery(recipient, collection, ids, None) if ids else None


def _address(scope: Mapping[str, Any]) -> tuple[str | None, Key]:
    return next(
        ((field, raw.key_of(raw.tagged(partition))) for field, partition in scope.items()), _NO_PARTITION
    )
