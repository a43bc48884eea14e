"""The two sides of a verification, in one form: the rows of a fresh run, and the stored ones."""

from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from bson import Timestamp

from materializer.client.reference import Reference
from materializer.client.snapshots import read_at
from materializer.client.sources import Sources
from materializer.client.view_storage import form_of, rows_filter
from materializer.errors import ViewError
from materializer.plan import Plan
from materializer.targets.history.erased import Erased
from materializer.targets.naming import Naming, partition_in, prefix_of, value_in
from materializer.views.partition_text import spelled_partition
from storage import default_row_key
from storage.log import checked_partition
from storage.server.driver import Database, Document
from storage.values import raw
from storage.values.form import Form
from storage.values.keys import plain_key
from storage.values.raw import Encoded

PARTITION = b"__partition"
"""The field in which a compared row names its partition."""


@dataclass(frozen=True)
class Partitions:
    """The partitions to compare: one or all, except those whose prefix is in `stopped`."""

    only: Any = None
    stopped: Collection[str] = ()

    def has(self, prefix: str) -> bool:
        return (
            prefix not in self.stopped and partition_in(prefix) is not None and self._prefix in (None, prefix)
        )

    @property
    def is_stopped(self) -> bool:
        """Whether the one partition is stopped."""
        return self._prefix in self.stopped

    def matching(self, name: str, field: str | None) -> list[Document]:
        if self.is_stopped:
            cause = f"The partition {spelled_partition(self.only)} of {name!r} is stopped."
            raise ViewError(cause, "`materializer failures` lists what fails.", code="partitions_stopped")
        return [{"$match": {field: checked_partition(self.only)}}] if field and self.only is not None else []

    @cached_property
    def _prefix(self) -> str | None:
        return None if self.only is None else prefix_of(raw.tagged(checked_partition(self.only)))


def prefix_of_row(row: Encoded) -> str:
    """The prefix of a compared row's partition. It is empty without `partition_by`."""
    partition = raw.fields(row).get(PARTITION)
    return "" if partition is None else prefix_of(partition)


def without_partition(row: Encoded, record: Document) -> tuple[Encoded, Form]:
    """Give a compared row as the view has it, and the form in which it is stored."""
    if not record.get("partition_by"):
        return row, form_of(record)
    *own, (_, partition) = raw.elements(row)
    return raw.joined(own), form_of({**record, "partition": partition_in(prefix_of(partition))})


async def expected_rows(
    sources: Sources, reference: Reference, chosen: Partitions, erased: Erased | None
) -> AsyncIterator[Encoded]:
    """The rows of a fresh run, as a view stores them: with `_id` first, and no storage's bookkeeping."""
    view, plan = reference.view, reference.plan
    refused = {_prefix(f.partition) + plain_key(f.key) for _, f in reference.skipped if f.kind == "row"}
    keeps_id = plan.identity.kind == "former" and (bool(refused or erased) or reference.breaks_ties)
    dropped = {name.encode() for name in (*plan.identity.bookkeeping, *["_id"] * keeps_id)}
    options = {
        name: value for name, value in (("collation", plan.collation), ("let", reference.variables)) if value
    }
    naming = Naming(plan.identity, default_row_key)
    prefixes = [""]
    if view.partition_by:
        prefixes = [_prefix(chosen.only)] if chosen.only is not None else await reference.partitions(sources)
    for prefix in (prefix for prefix in prefixes if not prefix or chosen.has(prefix)):
        pipeline = reference.pipeline(partition_in(prefix) if prefix else view.partition, keeps_id=keeps_id)
        async for row in sources.read(plan.source, pipeline, **options):
            if refused or erased:
                key, _, value = naming.occurrence(row, 1)
                if prefix + key in refused or (erased and erased.has(prefix, key, value)):
                    continue
            if dropped or not raw.has_id_first(row):
                row = raw.id_first(
                    raw.joined(field for field in raw.elements(row) if field[0] not in dropped)
                )
            yield _with_partition(row, prefix)


def _prefix(partition: Any) -> str:
    return "" if partition is None else prefix_of(raw.tagged(partition))


def _with_partition(row: Encoded, prefix: str) -> Encoded:
    """Add the partition to a row, so that equal rows of two partitions differ and an example names it."""
    return raw.with_last(row, PARTITION, value_in(prefix)) if prefix else row


async def stored_rows(
    db: Database, plan: Plan, record: Document | None, time: Timestamp, chosen: Partitions
) -> AsyncIterator[tuple[Encoded, Encoded]]:
    """Yield each document of the target as a row to compare, and as it is stored."""
    if record is None:
        return
    field, stamp = record.get("partition_by"), plan.stamp and plan.stamp.encode()
    form = form_of({**record, "partition": ""} if field else record)
    stages = [{"$match": rows_filter(record)}, *chosen.matching(record.get("owner", ""), field)]
    async for stored in read_at(db, record["target"], stages, time):
        row = form.load_raw(stored)
        row = raw.joined(each for each in raw.elements(row) if each[0] != stamp) if stamp else row
        prefix = prefix_of(raw.fields(stored).get(field.encode(), raw.tagged(None))) if field else ""
        if not prefix or chosen.has(prefix):
            yield _with_partition(row, prefix), stored
