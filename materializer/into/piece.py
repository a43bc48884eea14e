"""One piece of a keeper's work: some documents are compared with their rows, and made right."""

from collections.abc import Collection, Set
from contextlib import aclosing
from dataclasses import dataclass

from bson import Timestamp

from materializer.feed.feed import Cuts
from materializer.into.matching import Held
from materializer.into.pending import Pending
from materializer.into.reading import Documents, Reader
from materializer.into.record import Record
from materializer.into.refusals import Refusals
from materializer.into.writing import Edit, Writer
from materializer.records import LEASES
from materializer.records.leases import Lease, LeaseLost
from materializer.tasks import together
from storage.server.driver import Document
from storage.values import raw
from storage.values.raw import Wrapped


class NotWritten(Exception):
    """An update missed a document that had not changed: its permit ran out, or a chunk was moving."""


@dataclass(frozen=True)
class Piece:
    """It reads everything at one snapshot, which is no earlier than `cut`."""

    reader: Reader
    writer: Writer
    feed: Cuts
    cut: Timestamp
    lease: Lease
    fingerprint: str
    """That of the rows which the present definition gives."""
    record: Record
    refusals: Refusals
    changed: Pending
    """The application's documents that have changed, among which the piece's own writes will show."""

    async def make_right(
        self, documents: Documents, asked: Collection[Wrapped] = (), *, despite_refusals: bool = False
    ) -> bool:
        """Gives False if it has to be done again, as the rows had no `as_of` or too many documents refuse.

        `asked` are ids that are among the documents unless they were deleted.
        """
        refusals = self.refusals
        deleted = refusals.among(asked)
        async with aclosing(documents):
            stopped, batch = await together(self._stopped_tenants(), anext(documents, None))
            if stopped is None:
                await self.feed.fresh_cut()
                return False
            while batch is not None:
                mended = refusals.among(each.id for each in batch)
                deleted -= mended
                async with aclosing(self.reader.edits(batch)) as found:
                    async for edits in found:
                        mended -= await self._write(edits, stopped)
                        if refusals.stop_the_view and not despite_refusals:
                            return False
                refusals.forget(mended)
                batch = await anext(documents, None)
        refusals.forget(deleted)
        return True

    async def _stopped_tenants(self) -> set[str] | None:
        """Give the tenants whose rows have no `as_of` in the snapshot, or None if no rows have one."""
        whole = {"checkpoint.torn": False, "checkpoint.fingerprint": self.fingerprint}
        stages: list[Document] = [
            {"$match": {"_id": self.lease.view, **whole}},
            {"$project": {"term": 1, "checkpoint.stopped": 1}},
        ]
        for found in raw.all_loosely(await self.reader.of_rows.read(LEASES, stages)):
            if found["term"] > self.lease.term:
                raise LeaseLost(f"Lost the lease of {self.lease.view!r}.")
            return set(found["checkpoint"]["stopped"])
        return None

    async def _write(self, edits: list[Edit], stopped: Set[str]) -> set[Wrapped]:
        """Write the edits, except those of stopped tenants. Gives the documents that are left to differ."""
        record, refusing = self.record, self.refusals.stopped_tenants

        def is_left(document: Held) -> bool:
            return document.tenant in stopped or (
                document.tenant in refusing and document.id not in record.refused
            )

        left = [edit.document for edit in edits if is_left(edit.document)] if stopped or refusing else []
        if tenants := {each.tenant for each in left} - record.passed_over:
            record.passed_over |= tenants
            record.edition += 1
        edits = [edit for edit in edits if not is_left(edit.document)] if left else edits
        outcome = await self.writer.write(edits)
        self.refusals.note((edit.document for edit in edits), outcome.refused)
        if outcome.time is not None:
            await self.feed.reach(outcome.time)
        sent = outcome.sent
        if outcome.changed == len(sent):
            # Each of them has had an event of ours. If it has had no other, it is as we left it.
            self.changed.forget_single_events(sent, self.cut)
        elif outcome.matched < len(sent) and self.changed.heard_of(sent, self.cut) != sent:
            raise NotWritten("An update of the fields came too late, and is made again")
        return {*outcome.refused, *(each.id for each in left)}
