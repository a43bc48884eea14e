"""Estimating what a view will store, and how much oplog its build will write. Nothing here writes."""

from dataclasses import dataclass

from materializer.client.estimating.sizes import EMPTY_TOMBSTONES, Sample, on_disk, oplog_of
from materializer.client.estimating.tables import TableSampler
from materializer.client.verify import Verification
from materializer.operators.base.tables import SIMPLE, Index
from materializer.plan import Plan
from materializer.views.definition import Definition
from storage import default_row_key
from storage.server.driver import Database
from storage.values import raw
from storage.values.form import Form
from storage.values.numbered import numbered
from storage.values.raw import Encoded

_ROWS_KEPT = 2000


@dataclass(frozen=True)
class Estimate:
    """What declaring a view would do to its rows, and about what it would then take."""

    changes: Verification
    """As `Views.preview` gives them. These are counted, not estimated."""
    target_bytes: int
    table_bytes: int
    """Both are on disk, with the indexes."""
    oplog_bytes: int
    """That a first build writes."""


class RowSampler:
    """Sees all rows of a pipeline's result, and keeps the first."""

    def __init__(self) -> None:
        self.first: list[Encoded] = []
        self.count = self.bytes = 0

    def add(self, row: Encoded) -> None:
        self.count, self.bytes = self.count + 1, self.bytes + len(row)
        if len(self.first) < _ROWS_KEPT and self.bytes < 4_000_000:
            self.first.append(row)


async def estimate(
    db: Database, view: Definition, plan: Plan, rows: RowSampler, changes: Verification
) -> Estimate:
    target = _stored(view, plan, rows)
    keys = [["_seq"], ["_key"], *(list(index.keys) for index in view.indexes)]
    indexes = [Index(tuple((name, 1) for name in each), SIMPLE) for each in keys]
    tables = await TableSampler(db, plan, changes.as_of, rows.count).sample()
    return Estimate(
        changes,
        round(on_disk(target, indexes) + EMPTY_TOMBSTONES),
        round(sum(on_disk(tables.get(table.alias, Sample([], 0)), table.indexes) for table in plan.tables)),
        round(oplog_of([target, *tables.values()])),
    )


def _stored(view: Definition, plan: Plan, rows: RowSampler) -> Sample:
    """The rows as the target has them. `weight` makes up for first rows that are not of the usual size."""
    form = Form(view.partition, view.partition_field or plan.setting.partition_field)
    stored = []
    for number, row in enumerate(rows.first, 1):
        identity = raw.wrap(raw.id_of(row) or raw.tagged(number))
        key = default_row_key(raw.loosely(identity)["k"])
        stored.append(numbered(form.store_raw(key, form.stored_id_raw(key, identity), row), number, None))
    seen = sum(map(len, rows.first))
    return Sample(stored, rows.count, rows.bytes / rows.count / (seen / len(stored)) if stored else 1)
