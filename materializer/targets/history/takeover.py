"""Making rows of the documents that a target has from a job, or from a copy of a view's target.

All of them become rows, whatever their date. The build that follows keeps those that are frozen by then, and
computes the rest, so no delay in between can cost a document that is old enough.
"""

from collections.abc import Iterator, Set
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from operator import itemgetter

from bson import Timestamp

from materializer.errors import ViewError
from materializer.pipeline.analysis.given import is_within
from materializer.pipeline.analysis.lineage import MISSING, Value, row_of
from materializer.pipeline.stages import path_of
from materializer.plan import Plan
from materializer.targets.freezing import Horizon
from materializer.targets.history.stored import Stored, StoredRows, position_of
from materializer.targets.history.writer import HistoryWriter
from materializer.targets.naming import Naming
from materializer.targets.placement import Placement
from materializer.targets.row_dates import unlike, value_at
from materializer.targets.spool import Spool
from materializer.views.definition import Definition
from storage.log import LOGS, Log
from storage.server.driver import Database, Document, bookkeeping
from storage.values import raw
from storage.values.form import Form, is_row
from storage.values.keys import first_key, plain_key
from storage.values.raw import Encoded
from storage.writing.change import Change, removal

BEGINNING = {"copied": True, "after": None}
"""The `takeover` of a history in which no document has become a row yet."""

_NAMED = 10


class _Unfit(Exception):
    """Says why a document cannot become a row."""


@dataclass
class Survey:
    """What the documents to take over are like."""

    wanted: Set[str]
    """The top-level fields that the view's rows have."""
    frozen: int = 0
    _lacked: dict[bool, set[str]] = field(default_factory=lambda: {False: set(), True: set()})
    """What some document of a job lacks, by whether that would freeze."""
    _copied: set[str] | None = None
    """What some copied row has. The others may lack a field because the pipeline gave them none."""

    @property
    def lacking(self) -> set[str]:
        return self._lacked[False] | self._lacked[True] | self._lacked_by_copies

    @property
    def frozen_lacking(self) -> set[str]:
        return self._lacked[True] | self._lacked_by_copies if self.frozen else set()

    def add(self, stored: Stored, *, is_frozen: bool) -> None:
        self.frozen += is_frozen
        fields = {*raw.loosely(stored.row), *stored.form.scope}
        if is_row(raw.loosely(stored.document)):
            self._copied = fields.union(self._copied or ())
        else:
            self._lacked[is_frozen] |= self.wanted - fields

    @property
    def _lacked_by_copies(self) -> set[str]:
        return set() if self._copied is None else set(self.wanted - self._copied)


@dataclass(frozen=True)
class Takeover:
    db: Database
    view: Definition
    plan: Plan
    placement: Placement

    async def is_due(self) -> bool:
        """Whether the target has documents that are in no view's change log."""
        form = self.placement.form
        logs = {"collection": self.view.target} if self.view.partition_by else {"_id": self._log().head_id}
        has_rows = await bookkeeping(self.db, LOGS).find_one({**logs, "derived": True}, {"_id": 1})
        query = self._plain if has_rows else form.scope
        return await bookkeeping(self.db, self.view.target).find_one(query, {"_id": 1}) is not None

    async def survey(self, query: Document, now: Timestamp, wanted: Set[str] = frozenset()) -> Survey:
        """Look through the documents that match. Raises if any cannot become a row."""
        horizon, survey = Horizon.at(now, self.view.freeze, (), self.plan.zone), Survey(wanted)
        unseen = self._parts_of_key
        faults: list[str] = []
        count = 0
        with closing(Spool()) as claims:
            async for page in self._rows.pages(query):
                for stored in page:
                    try:
                        change = self._change(stored, horizon)
                    except _Unfit as unfit:
                        faults, count = [*faults, f"{stored.name} {unfit}"][:_NAMED], count + 1
                        continue
                    for claim in _claims(stored, change):
                        claims.add((claim, stored.name), len(claim) + len(stored.name))
                    survey.add(stored, is_frozen=horizon.is_frozen(stored.row, stored.prefix))
                    is_copied = is_row(raw.loosely(stored.document))
                    unseen = [path for path in unseen if not (is_copied or value_at(stored.row, path))]
            for claim, same in groupby(claims, itemgetter(0)):
                if claim.startswith("key") or not faults:  # two with one key also need one `_id`
                    first, *others = (name for _, name in same)
                    what = "has the key of" if claim.startswith("key") else "would share its _id with"
                    faults = [*faults, *(f"{name} {what} {first}" for name in others)][:_NAMED]
                    count += len(others)
        if faults:
            more = f"; and {count - len(faults):,} more" if count > len(faults) else ""
            raise self._refusal("; ".join(faults) + more)
        if unseen and survey.frozen:  # a $group leaves out a missing part, so single documents may lack one
            raise self._refusal(f"none has {unseen[0]!r}, which is a part of the key")
        return survey

    async def begin_logs(self) -> None:
        """Under `partition_by`, have each copied partition's numbers go on from its highest."""
        if not self.view.partition_by:
            return
        await self._log("").prepare()
        seen = set()
        async for page in self._rows.pages():
            for stored in page:
                if stored.prefix not in seen and stored.form.partition is not None:
                    seen.add(stored.prefix)
                    await self._log(stored.form.partition).begin_epoch(None)

    async def finish(self, writer: HistoryWriter, page_rows: int, now: Timestamp) -> None:
        """Go on from where the history says. The copied rows come first, as the others then look alike."""
        rows, horizon = (
            replace(self._rows, page_rows=page_rows),
            Horizon.at(now, self.view.freeze, (), self.plan.zone),
        )
        while (progress := writer.history.takeover) is not None:
            async for page in rows.pages(None if progress["copied"] else self._plain, progress["after"]):
                changes = []
                for stored in page:
                    try:
                        changes.append(self._change(stored, horizon))
                    except _Unfit as unfit:
                        raise self._refusal(f"{stored.name} {unfit}") from None
                moved_on = {**progress, "after": position_of(page)} if progress["copied"] else progress
                await writer.commit(changes, replace(writer.history, takeover=moved_on))
            following = {"copied": False, "after": None} if progress["copied"] else None
            await writer.commit([], replace(writer.history, takeover=following))

    def _change(self, stored: Stored, horizon: Horizon) -> Change:
        """The change that adds a document to the log as a new row."""
        form, row, fields = stored.form, stored.row, raw.loosely(stored.document)
        if (self.view.partition_by and form.partition is None) or not form.holds(fields):
            raise _Unfit(f"has no partition in {form.partition_field!r}")
        is_copied = is_row(fields)
        if form.scope and not is_copied and self._row.at((form.partition_field,)) is not MISSING:
            name = form.partition_field.encode()
            row = raw.with_last(row, name, raw.fields(stored.document)[name])
        if horizon.fault_in("", row):
            raise _Unfit(f"has no date in {horizon.field!r}")
        key, stored_id = stored.key, stored.id
        if self.plan.identity.kind in ("own", "fields") and (raw.id_of(row) or self.view.key_fields):
            identity = self.plan.identity.of(row)[0]
            assert identity is not None
            own_key = Naming(self.plan.identity, self.placement.row_key).key(identity)
            if not is_copied:
                self._check_key(raw.loosely(row))
                self._check_date(row)
                key = first_key(own_key, identity)
                stored_id = form.stored_id_raw(key, identity)
            elif plain_key(key) != plain_key(own_key):
                raise _Unfit(f"has the key {key:.200}, where this view would give it {own_key:.200}")
            elif not self.view.key_fields:
                self._check_key(raw.loosely(row))
        elif not is_copied:
            raise _Unfit(
                "does not tell which row it is, as the rows have no _id and the view no `key_fields`"
            )
        body, old = form.store_raw(key, stored_id, row), removal(stored.document).old
        return Change(key, body, old, in_place=stored_id == stored.id, prefix=stored.prefix)

    def _check_key(self, row: Document) -> None:
        """Refuse a key of another form than the pipeline's, as its total would be there twice."""
        for path in self.view.key_fields or ["_id"]:
            value: object = row
            for name in path_of(path):
                if isinstance(value, dict) and name not in value:
                    raise _Unfit(f"has no {path!r}")
                value = value[name] if isinstance(value, dict) else value
            expected = self._row.at(path_of(path))
            if expected.origin is None and expected.fields:
                parts = list(value) if isinstance(value, dict) else None
                if parts is None or parts != [name for name in expected.fields if name in parts]:
                    raise _Unfit(f"does not have {', '.join(expected.fields)} in {path!r}, in that order")

    def _check_date(self, row: Encoded) -> None:
        """Refuse a date in the key that the pipeline would give otherwise, as it would be there twice."""
        rule, dating = self.view.freeze, self.plan.dating
        if rule and dating and any(is_within(rule.field, each) for each in self.view.key_fields or ["_id"]):
            date = value_at(row, rule.field)
            if fault := date and unlike(date, dating):
                raise _Unfit(f"has in {rule.field!r} {fault}")

    @property
    def _parts_of_key(self) -> list[str]:
        keys = ((path, self._row.at(path_of(path))) for path in self.view.key_fields or ["_id"])
        return [f"{path}.{name}" for path, key in keys if key.origin is None for name in key.fields]

    def _refusal(self, faults: str) -> ViewError:
        return ViewError(
            f"The target {self.view.target!r} has documents that cannot become rows. By _id: {faults}.",
            "Correct them or move them to another collection, or choose another target.",
            code="target_occupied",
        )

    def _log(self, partition: object = None) -> Log:
        form = self.placement.form
        own = form.partition if partition is None else partition
        return Log(self.db, self.view.target, own, partition_field=form.partition_field)

    @property
    def _plain(self) -> Document:
        """The filter for the documents that lack a row's bookkeeping."""
        return {**self.placement.form.scope, "$nor": [Form().rows()]}

    @property
    def _rows(self) -> StoredRows:
        return StoredRows(self.db, self.view.target, self.placement.form, self.view.partition_by)

    @cached_property
    def _row(self) -> Value:
        return row_of(self.view.pipeline)


def _claims(stored: Stored, change: Change) -> Iterator[str]:
    """What a document needs for itself alone: its key, its `_id`, and the `_id` that it will get."""
    assert change.body is not None
    yield f"key {change.prefix}{change.key}"
    for each in {raw.canonical(stored.id), raw.key_of(raw.stored_id(change.body))}:
        yield f"place {each.hex()}"
