"""Comparing the application's documents with a view's rows, and checking a view with `into` beforehand."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from bson import Timestamp
from pymongo.errors import OperationFailure

from materializer.catalog.collections import Catalog
from materializer.client.compared_rows import Partitions, prefix_of_row
from materializer.client.reports import Report
from materializer.client.snapshots import documents_at, read_at
from materializer.client.verify import Verification, digest
from materializer.client.view_storage import form_of, rows_filter
from materializer.databases import sibling
from materializer.errors import ViewError
from materializer.into.matching import Held, Match, Matcher, Values
from materializer.into.record import read_record
from materializer.into.rows import StoredRows
from materializer.into.suitability import refuse_shard_key, refuse_unsuitable
from materializer.plan import Owned, Plan, Setting, make_plan
from materializer.plan.rivalry import Planned, owning_refusals
from materializer.records import LEASES, TARGETS
from materializer.views.declared import Declared
from materializer.views.definition import Definition
from storage.server.driver import Database, Document
from storage.server.faults import is_forbidden
from storage.values import raw
from storage.values.raw import Encoded, Tagged, Wrapped

_EXAMPLES, _LOOKS = 10, 3
_KEPT_WHOLE = 64
"""The most bytes of a value that memory holds. Of a longer one it holds only a digest."""


class _Difference(NamedTuple):
    held: Values
    wanted: Values


class Wanted:
    """The values that a view's rows ask for, by the documents that they match."""

    def __init__(self, owned: Owned) -> None:
        self.matcher = Matcher(owned)
        self._rows: dict[Match | None, Values] = {}
        self._default = _short(self.matcher.default)

    def add(self, match: Match | None, values: Values) -> None:
        if match is not None:
            self._rows[match] = _short(values)

    def add_row(self, row: Encoded) -> None:
        """Take a row as `compare` has it."""
        self.add(*self.matcher.row(row, prefix_of_row(row)))

    async def differences(
        self, db: Database, time: Timestamp, is_compared: Callable[[Held], bool] = lambda _: True
    ) -> dict[Wrapped, _Difference]:
        matcher, found = self.matcher, {}
        stages = [{"$match": matcher.scope}, matcher.projection]
        async for document in read_at(
            sibling(db, matcher.owned.database), matcher.owned.collection, stages, time
        ):
            if (each := matcher.document(document)) and is_compared(each):
                held, wanted = _short(each.values), self._rows.get(each.match, self._default)
                if held != wanted:
                    found[each.id] = _Difference(held, wanted)
        return found

    def added_to(self, verification: Verification, differences: dict[Wrapped, _Difference]) -> Verification:
        drifted = sum(
            any(old and old != new for old, new in zip(*each, strict=True)) for each in differences.values()
        )
        examples = [
            {"expected": self._shown(id_, each.wanted), "stored": self._shown(id_, each.held)}
            for id_, each in list(differences.items())[: _EXAMPLES - len(verification.examples)]
        ]
        return replace(
            verification,
            documents=len(differences),
            drifted=drifted,
            examples=(*verification.examples, *examples),
        )

    def _shown(self, id_: Wrapped, values: Values) -> Document:
        fields = zip(self.matcher.owned.fields, values, strict=True)
        return {"_id": raw.loosely(id_)["k"], **{path: raw.decoded(value) for path, value in fields if value}}


async def verify_fields(
    db: Database,
    owned: Owned,
    rows: Verification,
    partition: Any,
    settled: Callable[[], Awaitable[tuple[Report, Timestamp, Timestamp]]],
) -> Verification:
    """Add to the verification of a view's rows how its documents compare with those rows.

    The fields follow the rows by a moment. So a difference counts only if it is the same each time that the
    view has `settled`, which gives a snapshot with whole rows as its last value.
    """
    lasting: dict[Wrapped, _Difference] | None = None
    for _ in range(_LOOKS):
        report, _, time = await settled()
        wanted, found = await _compare_stored(db, owned, report.name, partition, time)
        lasting = {id_: each for id_, each in found.items() if lasting is None or lasting.get(id_) == each}
        if not lasting or report.is_abandoned:
            break
    record = await read_record(db, rows.name)
    skipped = rows.skipped + (len(record.refused) if record else 0)
    return wanted.added_to(replace(rows, skipped=skipped), lasting or {})


async def refuse_unfit_collection(db: Database, plan: Plan) -> None:
    """Raise if a daemon would refuse the collection that `into` names."""
    if plan.into is None:
        return
    documents_db = sibling(db, plan.into.database)
    await refuse_unsuitable(documents_db, plan.into)
    try:
        if plan.setting.sharded:
            await refuse_shard_key(documents_db, plan.into)
    except OperationFailure as error:
        if not is_forbidden(error):  # the daemon may read the shard key, and then reports it
            raise


async def refusals_among(
    db: Database, documents: Iterable[Document], partition_field: str
) -> dict[str, ViewError]:
    """Give the views with `into` that a daemon would refuse, if these were all the views."""
    views = [
        each for each in (Declared.of(each).definition for each in documents) if isinstance(each, Definition)
    ]
    catalog, planned = Catalog(db), {}
    for view in views if any(each.into for each in views) else ():
        try:
            facts = await catalog.facts_for(view)
            planned[view.name] = Planned(view, make_plan(view, facts, Setting(partition_field)), facts)
        except ViewError:  # it neither reads nor writes, and its own status says why
            continue
    return owning_refusals(planned, db.name)


async def _compare_stored(
    db: Database, owned: Owned, name: str, partition: Any, time: Timestamp
) -> tuple[Wanted, dict[Wrapped, _Difference]]:
    wanted, kept = Wanted(owned), await read_record(db, name)
    for record in await documents_at(db, TARGETS, {"owner": name}, time):
        has_tenants = bool(record.get("partition_by"))
        form = form_of({**record, "partition": ""} if has_tenants else record)
        rows = StoredRows(wanted.matcher, record["target"], form, has_tenants)
        async for stored in read_at(db, record["target"], [{"$match": rows_filter(record)}], time):
            wanted.add(*rows.load(stored))
    leases = await documents_at(db, LEASES, {"_id": name}, time)
    stopped = {tenant for each in leases for tenant in each["checkpoint"].get("stopped", ())}
    chosen = Partitions(partition, stopped | (kept.passed_over if kept else set()))

    def is_compared(document: Held) -> bool:
        is_chosen = chosen.has(document.tenant) if document.tenant else partition is None
        return is_chosen and not (kept and document.id in kept.refused)

    return wanted, await wanted.differences(db, time, is_compared)


def _short(values: Values) -> Values:
    return tuple(_digested(each) if each and len(each) > _KEPT_WHOLE else each or None for each in values)


def _digested(value: Tagged) -> Tagged:
    """A text that stands for a long value, with as much of its start as an example needs."""
    start = raw.text(value)[:_KEPT_WHOLE] if raw.kind_of(value) == raw.TEXT else ""
    return raw.tagged(f"{start}... ({len(value):,} bytes, digest {digest(Encoded(value)).hex()})")
