"""Keeping the owned fields of one view equal to its rows.

It rests on one rule. Every document is right as of the keeper's *position*, a cluster time, except those that
its record leaves to a pass or lists as refusing; and every row and document that has changed since is
pending. So a successor needs only the record and the oplog, and without the oplog it makes a pass.
"""

import math
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import NamedTuple, Protocol

import bson
import structlog
from bson import Timestamp
from pymongo.errors import NetworkTimeout, PyMongoError

from materializer.feed.cuts import Cut
from materializer.feed.feed import Cuts, is_beyond_reach
from materializer.feed.snapshots import Snapshot
from materializer.feed.touched import Deliver, Fields
from materializer.into.matching import Matcher
from materializer.into.pending import Arrival, Pending
from materializer.into.piece import Piece
from materializer.into.reading import Documents, Reader
from materializer.into.record import Pass, Record, read_latest, write_record
from materializer.into.refusals import Refusals
from materializer.into.rows import StoredRows, UnreadableKey
from materializer.into.suitability import refuse_shard_key, refuse_unsuitable
from materializer.into.writing import Permit, Writer
from materializer.logs import told
from materializer.plan import Owned
from materializer.records.leases import Lease, LeaseLost
from materializer.views.definition import Definition
from storage.log import collection_uuid
from storage.server.driver import Database, Document, list_collections
from storage.values.form import Form
from storage.values.raw import Wrapped

log = structlog.get_logger()

AT_ONCE = 2000
"""How many documents, or changed rows, one piece of work takes."""
_SAVE_A_PASS, _SAVE_THE_POSITION = 1.0, 60.0
"""Seconds between writes of the record while there is work. The heartbeat has the position in between."""
_NEVER = Timestamp(0, 0)


class Standing(NamedTuple):
    """What the daemon knows of an open view's rows at one moment."""

    lease: Lease
    form: Form
    right_at: Timestamp | None
    """The latest cut at which they are the pipeline's result, or None while they are not a whole one."""
    written_at: Timestamp | None
    """The time of the last commit that changed them."""


class Past(Protocol):
    async def __call__(
        self,
        reads: Mapping[str, Fields],
        since: Timestamp,
        until: Timestamp,
        deliver: Deliver,
    ) -> bool:
        """Deliver the ids that changed between two cuts, from the oplog. Gives whether those are all."""


@dataclass(frozen=True)
class Surroundings:
    """What a keeper needs of its daemon."""

    db: Database
    documents_db: Database
    feed: Cuts
    past: Past
    max_ids: int


class Keeper:
    """Is given every cut, and does one piece of work whenever it is asked to."""

    def __init__(self, view: Definition, owned: Owned, around: Surroundings) -> None:
        self.watches: dict[str, Fields] = {owned.qualified: owned.watched, view.target: None}
        """The collections whose changes it must be given, by qualified name, with the fields that matter."""
        self.lease: Lease | None = None
        """The claim under which it was last opened, or None if that did not finish."""
        self._view, self._owned, self._around, self._matcher = view, owned, around, Matcher(owned)
        self._record = Record(view.name, 0, owned, _NEVER)
        self.refusals = Refusals(view, self._record)
        self._documents, self._rows = Pending(around.max_ids), Pending(around.max_ids)
        self._not_before = _NEVER
        """The rows count only once the view has reached this cut."""
        self._needs_another_pass = self._has_catalog_news = False
        self._saved_edition: int | None = None
        self._saved_at, self._size = -math.inf, 0

    @property
    def position(self) -> Timestamp:
        """The time from which a successor that has the stored record has to go on."""
        if self.lease is None or not self.is_saved:
            return self._record.time
        return self._position_once_saved

    @property
    def is_saved(self) -> bool:
        """Whether the stored record has all that is left to do, and every document that refuses."""
        return self._record.edition == self._saved_edition

    @property
    def term(self) -> int:
        """The term of the stored record to which the position belongs."""
        return self._record.term

    @property
    def oldest(self) -> Arrival | None:
        """The first change that the fields may lack."""
        first = filter(None, (self._documents.oldest, self._rows.oldest))
        return min(first, key=lambda each: each.previous, default=None)

    @property
    def progress(self) -> float | None:
        """From 0 to 1, while a pass is under way or due, or until the record has told that none is."""
        passing = self._record.passing if self._record.signature else Pass()
        return passing and min(passing.seen / max(self._size, passing.seen, 1), 0.99)

    def is_busy(self, lease: Lease) -> bool:
        """Whether there is work that the position does not tell of, and that nothing has stopped."""
        if lease is not self.lease or not self.is_saved or self._has_catalog_news or self.refusals.are_due:
            return True
        has_pass = self._record.passing is not None or self._calls_for_a_pass(lease)
        return has_pass and not self.refusals.stop_the_view

    def saw_catalog_change(self, cut: Cut) -> None:
        """Take a cut that changes collections or indexes. It may be later than the view's own cuts."""
        collection, _ = self.watches
        is_lost = cut.gap or self._owned.database in cut.lost
        self._has_catalog_news |= bool(
            is_lost or cut.redefined & self.watches.keys() or collection in cut.reindexed
        )
        if is_lost or cut.removed & self.watches.keys():
            self._demand_pass("source_replaced", cut.time)

    def receive(self, cut: Cut) -> bool:
        """Take the writes of a cut at the moment that it becomes the view's. Gives whether any matters."""
        (collection, target), has_news = self.watches, False
        if target in cut.tampered:  # the view is about to be rebuilt
            self._not_before = cut.time
        for name, read in self.watches.items():
            if (touched := cut.written.get(name)) is None:
                continue
            if touched.rerun(read):
                self._demand_pass("too_many_changes", cut.time)
            ids = touched.ids(read)
            if name == collection and self._record.refused:  # any field may be why they refuse
                ids |= touched.ids() & self._record.refused.keys()
            if self.refusals.stop_the_view and (name == target or self.refusals.among(ids)):
                self.refusals.make_due()
            has_news |= bool(ids or touched.rerun(read))
            self._add(name, Arrival(cut.previous, cut.time, cut.first_wall, ids, touched.repeated & ids))
        return has_news

    async def prepare(self, standing: Standing) -> bool:
        """Take up the record under a new claim, and store what is new. Gives whether anything was."""
        has_news = self._has_catalog_news
        if standing.lease is not self.lease:
            await self._open(standing)
        elif self._has_catalog_news:
            await self._look_at_collections(standing.form)
        if self._calls_for_a_pass(standing.lease):
            self._record.request = standing.lease.request
            self._record.passed_over &= self._held(standing.lease.checkpoint)
            self._demand_pass("requested", self._around.feed.cut)
        if is_unsaved := not self.is_saved:
            await self.save()
        return has_news or is_unsaved

    def has_refusals_to_try(self, standing: Standing) -> bool:
        return self.refusals.are_due and self._usable_time(standing) is not None

    def has_changes(self, standing: Standing) -> bool:
        """A changed document waits until the view has reached its change, or its row could be an old one."""
        right_at = self._usable_time(standing)
        if right_at is None or self.refusals.stop_the_view or self._is_pass_new:
            return False
        return self._documents.has_any(right_at) or self._rows.has_any(self._around.feed.cut)

    def has_pass(self, standing: Standing) -> bool:
        is_due = self._record.passing is not None and not self.refusals.stop_the_view
        return is_due and self._usable_time(standing) is not None

    async def try_refusals(self, standing: Standing) -> None:
        """Write again to the documents that have refused."""
        piece = self._piece(standing)
        with self.refusals.trying_again() as ids:
            if await piece.make_right(piece.reader.by_id(ids), ids, despite_refusals=True):
                self.refusals.tried = piece.cut
            else:
                self.refusals.make_due()

    async def follow_changes(self, standing: Standing) -> None:
        """Compare some of the documents that have changed, or whose rows have."""
        assert standing.right_at is not None
        piece, ids = self._piece(standing), self._documents.take(standing.right_at, AT_ONCE)
        rows = self._rows.take(piece.cut, AT_ONCE)

        async def documents() -> Documents:
            async for batch in piece.reader.by_id(ids):
                yield batch
            async for batch in piece.reader.by_match(piece.reader.rows.matches_of(rows)):
                yield [each for each in batch if each.id not in ids]

        is_done = False
        try:
            is_done = await piece.make_right(documents(), ids)
        except UnreadableKey:
            self._demand_pass("untraced", piece.cut)
            is_done = True
        finally:
            for pending in (self._documents, self._rows):
                pending.settle(is_done=is_done)
        await self._save_after(_SAVE_THE_POSITION)

    async def go_on_with_pass(self, standing: Standing) -> None:
        """Compare the next documents of a pass over the whole collection."""
        if self._record.written != self._owned.fields:
            self._record.written = self._owned.fields
            self._record.edition += 1
            return await self.save()
        record, piece = self._record, self._piece(standing)
        assert record.passing is not None
        (after, seen), last = record.passing, None
        if after is None:  # the pass is about to read all that is pending
            self._needs_another_pass = False
            self._documents.clear()
            self._rows.clear()

        async def documents() -> Documents:
            nonlocal last, seen
            batch, last = await piece.reader.following(after, AT_ONCE)
            seen, changing = seen + len(batch), self._documents.ids()
            yield [each for each in batch if each.id not in changing]

        if after is None or not self._size:
            self._size = await self._around.documents_db[self._owned.collection].estimated_document_count()
        if await piece.make_right(documents()):
            record.passing = Pass(last, seen) if last else Pass() if self._needs_another_pass else None
            await self._save_after(_SAVE_A_PASS if last else 0)
        return None

    async def save(self) -> None:
        """Store the record with the present position, if it is open."""
        if self.lease is None:
            return
        record, edition, position = self._record, self._record.edition, self._position_once_saved
        passing = Pass() if self._needs_another_pass else record.passing
        await write_record(self._around.db, replace(record, time=position, passing=passing))
        record.time, self._saved_edition, self._saved_at = position, edition, time.monotonic()

    @property
    def _position_once_saved(self) -> Timestamp:
        return oldest.previous if (oldest := self.oldest) else self._around.feed.cut

    @property
    def _is_pass_new(self) -> bool:
        return self._record.passing == Pass()

    def _usable_time(self, standing: Standing) -> Timestamp | None:
        is_usable = standing.lease is self.lease and (standing.right_at or _NEVER) >= self._not_before
        return standing.right_at if is_usable and not self._has_catalog_news else None

    def _held(self, checkpoint: Document) -> set[str]:
        """The tenants whose documents stay as they are."""
        return {*checkpoint.get("stopped", ()), *self.refusals.stopped_tenants}

    def _calls_for_a_pass(self, lease: Lease) -> bool:
        """Whether the view was refreshed, or a tenant has gone on whose documents were passed over."""
        passed_over = self._record.passed_over
        has_gone_on = bool(passed_over) and not passed_over <= self._held(lease.checkpoint)
        return has_gone_on or lease.request != self._record.request

    def _demand_pass(self, reason: str, cut: Timestamp) -> None:
        """A pass that is under way ends first, so that one does end however often this happens."""
        if self._record.passing is None and self.lease is not None:
            log.info("comparing_all_documents", view=self._view.name, reason=reason)
        self._needs_another_pass = self._record.passing is not None
        self._record.passing = self._record.passing or Pass()
        self._not_before = max(self._not_before, cut)
        self._record.edition += 1

    def _add(self, collection: str, arrival: Arrival) -> None:
        if not (self._rows if collection == self._view.target else self._documents).add(arrival):
            self._demand_pass("too_many_changes", arrival.time)

    async def _save_after(self, seconds: float) -> None:
        if time.monotonic() - self._saved_at >= seconds:
            await self.save()

    async def _open(self, standing: Standing) -> None:
        lease, around = standing.lease, self._around
        try:
            await self.save()
        except LeaseLost:
            log.debug("fields_were_kept_elsewhere", view=self._view.name)
        self.lease = None
        stored = await read_latest(around.db, lease.view)
        cut = around.feed.cut
        has_later_loss, self._not_before = self._not_before > cut, max(self._not_before, cut)
        record = stored or Record(lease.view, 0, self._owned, cut, request=lease.request)
        # Until it is stored, the record goes by no term, so that no heartbeat is taken for its own.
        record = self._record = replace(record.owning(self._owned), term=0)
        self.refusals, self._needs_another_pass = Refusals(self._view, record), False
        self._documents.clear()
        self._rows.clear()
        await self._look_at_collections(standing.form)
        starts_anew = self._is_pass_new or self._needs_another_pass
        if has_later_loss or not (starts_anew or await self._replay(record.time, cut)):
            self._demand_pass("history_lost", cut)
        record.term, self.lease, self._permit = lease.term, lease, Permit(lease)
        self._saved_edition = None

    async def _look_at_collections(self, form: Form) -> None:
        around, record, target = self._around, self._record, self._view.target
        self._has_catalog_news = False
        try:
            if around.feed.sharded:
                await refuse_shard_key(around.documents_db, self._owned)
            uuid = await refuse_unsuitable(around.documents_db, self._owned)
            target_uuid = collection_uuid((await list_collections(around.db, [target])).get(target))
        except BaseException:
            self._has_catalog_news = True
            raise
        about = {**vars(self._owned), "uuids": [uuid, target_uuid], "stored_in": form.scope}
        signature = blake2b(bson.encode(about), digest_size=12).hexdigest()
        self.refusals.make_due()
        if signature != record.signature:
            record.signature, record.passing = signature, None
            record.refused.clear()
            self._demand_pass("redefined", around.feed.cut)

    async def _replay(self, since: Timestamp, until: Timestamp) -> bool:
        """Make pending what changed between two cuts. Gives False if the oplog cannot tell."""

        async def deliver(collection: str, ids: Collection[Wrapped]) -> None:
            self._add(collection, Arrival(since, until, since.as_datetime().replace(tzinfo=None), set(ids)))

        try:
            return since == until or (
                since < until and await self._around.past(self.watches, since, until, deliver)
            )
        except PyMongoError as error:
            if not (is_beyond_reach(error) or isinstance(error, NetworkTimeout)):
                raise
            log.warning("replay_failed", view=self._view.name, error=told(error))
            return False

    def _piece(self, standing: Standing) -> Piece:
        around, view, lease = self._around, self._view, standing.lease
        cut = around.feed.cut
        at = max(cut, standing.written_at or cut)
        rows = StoredRows(self._matcher, view.target, standing.form, view.partition_by is not None)
        return Piece(
            Reader(rows, Snapshot(around.documents_db, at), Snapshot(around.db, at)),
            Writer(around.documents_db, self._matcher, self._permit),
            around.feed,
            cut,
            lease,
            lease.checkpoint["fingerprint"],
            self._record,
            self.refusals,
            self._documents,
        )
