"""Comparing a view's rows with a fresh run of its pipeline, both at one cluster time."""

import math
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Any, Protocol, TypeAlias

from bson import Decimal128, Timestamp
from more_itertools import map_reduce
from pymongo.errors import OperationFailure

from materializer.catalog.collections import Catalog
from materializer.client.compared_rows import PARTITION, Partitions, expected_rows, prefix_of_row, stored_rows
from materializer.client.leeway import Leeway
from materializer.client.overlay import NO_OVERLAY, InputUnsettled, Overlay
from materializer.client.reference import Reference
from materializer.client.sources import sources_at
from materializer.errors import ViewError
from materializer.pipeline.analysis.repeatable import RANDOM
from materializer.pipeline.expressions import operators
from materializer.pipeline.stages import Pipeline, all_stages, name_of
from materializer.plan import Plan
from materializer.targets.freeze_record import floors_under
from materializer.targets.freezing import Horizon
from materializer.targets.history.erased import Erased
from materializer.views.definition import Definition
from materializer.views.failure import Failure
from storage import default_row_key
from storage.server.driver import Database, Document
from storage.server.faults import Fault, fault_of
from storage.values import raw
from storage.values.form import is_row
from storage.values.raw import Encoded, Tagged

_EXAMPLES = 10


@dataclass(frozen=True)
class Verification:
    """How a view's stored rows compare with its pipeline's result at the cluster time `as_of`."""

    name: str
    as_of: Timestamp
    rows: int
    """How many rows the pipeline gives."""
    missing: int
    extra: int
    changed: int
    """Rows that are stored with another value under the same identity."""
    examples: tuple[Document, ...] = ()
    """A few differences, each with what was `expected` and what is `stored`; either may be None."""
    frozen: int = 0
    """Stored rows that are final, and so are not compared."""
    skipped: int = 0
    """How many documents, groups and rows the view skips. The comparison leaves them out too."""
    documents: int = 0
    """Under `into`, how many of the application's documents differ in a field that the view owns."""
    drifted: int = 0
    """Those of them that hold another value, and do not merely lack one."""

    @property
    def ok(self) -> bool:
        return not (self.missing or self.extra or self.changed or self.documents)

    def __bool__(self) -> bool:
        return self.ok


_ALL = Partitions()


Difference: TypeAlias = tuple[Encoded | None, Encoded | None]
"""An expected row and the stored one. Under `partition_by`, each ends with its partition."""


@dataclass(frozen=True)
class Comparison:
    verification: Verification
    differences: Sequence[Difference]
    stored_ids: Mapping[Encoded, Sequence[Tagged]]
    """For each stored row that differs, the `_id`s of the documents that hold it."""
    composed: Pipeline
    """The pipeline whose open answers the comparison allowed for. It is only to be analysed."""


class Selection(Protocol):
    """The rows to compare in place of those that are not frozen."""

    needed_from: float
    """None has an earlier date."""

    def selects(self, row: Encoded, horizon: Horizon, *, is_stored: bool) -> bool: ...


async def compare(
    db: Database,
    view: Definition,
    plan: Plan,
    record: Document | None,
    as_of: Timestamp,
    stored_at: Timestamp,
    skipped: Sequence[tuple[int, Failure]] = (),
    chosen: Partitions = _ALL,
    overlay: Overlay = NO_OVERLAY,
    selection: Selection | None = None,
    on_row: Callable[[Encoded], None] = lambda _: None,
    on_frozen: Callable[[Encoded], None] = lambda _: None,
) -> Comparison:
    """Compare the rows as of `stored_at` with the pipeline's result at `as_of`.

    Memory holds only a digest of each stored row, and the rows that differ. `on_row` gets the pipeline's,
    and `on_frozen` the stored rows that are final.
    """
    floors = floors_under(record or {}, view.freeze, as_of)
    horizon = Horizon.at(as_of, view.freeze, floors, plan.zone)
    can_freeze, frozen = bool(view.freeze or horizon.floors), 0

    def is_compared(row: Encoded, *, is_stored: bool) -> bool:
        if selection:
            return selection.selects(row, horizon, is_stored=is_stored)
        return not horizon.is_frozen(row, prefix_of_row(row))

    stored_digests: Counter[bytes] = Counter()
    has_rows, is_taken_over = False, view.freeze and view.overwrite_target and not (record or {}).get("owner")
    async for row, stored in stored_rows(db, plan, record, stored_at, chosen):
        # A document that no view wrote freezes only if `overwrite_target` is about to take it over.
        is_own = can_freeze and is_row(raw.loosely(stored))
        has_rows |= is_own
        if (is_own or is_taken_over) and not is_compared(row, is_stored=True):
            frozen += 1
            on_frozen(row)
        else:
            stored_digests[digest(row)] += 1
    is_first_build = not (has_rows or (record or {}).get("owner"))
    takes_all = (is_first_build and not frozen) or not can_freeze
    reference = Reference(view, await Catalog(db).facts_for(view), plan, as_of, skipped, overlay)
    erased = await Erased.read(db, view, record["_id"]) if selection and record else None

    def matched(reference: Reference) -> Awaitable[tuple[int, list[Encoded], Counter[bytes]]]:
        rows = expected_rows(sources, reference, chosen, erased)
        return _matched(
            (row async for row in rows if takes_all or is_compared(row, is_stored=False)),
            stored_digests,
            on_row,
        )

    async with sources_at(db, plan, as_of) as sources:
        try:
            total, unmatched, stored_digests = await matched(reference)
        except OperationFailure as error:
            # The first run is the user's own pipeline. What failed in it may be needed only by frozen rows.
            needed_from = min(horizon.final, selection.needed_from if selection else math.inf)
            is_filtered = plan.leaves_out_frozen and not takes_all and needed_from > -math.inf
            if not is_filtered or fault_of(error) is not Fault.OF_THE_VIEW:
                raise
            total, unmatched, stored_digests = await matched(replace(reference, needed_from=needed_from))
    left: list[Encoded] = []
    stored_ids: dict[Encoded, list[Tagged]] = {}
    if stored_digests.total():
        async for row, stored in stored_rows(db, plan, record, stored_at, chosen):
            if stored_digests[found := digest(row)]:
                stored_digests[found] -= 1
                left.append(row)
                stored_ids.setdefault(row, []).append(raw.stored_id(stored))
    composed = overlay.composed(plan.source, reference.as_written)
    leeway = Leeway.of(composed, reference.facts[plan.source])
    compared = await leeway.comparable(db, [*unmatched, *left], plan.collation)
    differences = _differences(plan, leeway, unmatched, left, compared.__getitem__)
    if differences and overlay.patches and (reordered := reference.reordered_input):
        raise InputUnsettled(
            f"The rows of {reordered!r} were not yet right at the time of {view.name!r}, whose result "
            "may depend on the order in which they are stored."
        )
    kinds = Counter((expected is None, stored is None) for expected, stored in differences)
    counts = kinds[False, True], kinds[True, False], kinds[False, False]
    examples = tuple(
        {"expected": expected and raw.loosely(expected), "stored": stored and raw.loosely(stored)}
        for expected, stored in differences[:_EXAMPLES]
    )
    verification = Verification(view.name, as_of, total, *counts, examples, frozen, len(skipped))
    return Comparison(verification, differences, stored_ids, composed)


async def _matched(
    expected: AsyncIterator[Encoded], stored: Counter[bytes], on_row: Callable[[Encoded], None]
) -> tuple[int, list[Encoded], Counter[bytes]]:
    """Give the number of expected rows, those that are not stored, and the digests that are left over."""
    total, unmatched, left = 0, [], stored.copy()
    async for row in expected:
        total += 1
        on_row(row)
        if left[found := digest(row)]:
            left[found] -= 1
        else:
            unmatched.append(row)
    return total, unmatched, left


def refuse_if_random(view: Definition, plan: Plan) -> None:
    if any(name_of(stage) == "$sample" or operators(stage) & RANDOM for stage in all_stages(plan.as_written)):
        raise ViewError(
            f"The view {view.name!r} cannot be verified: its pipeline gives another result each time.",
            "For a sample that stays the same, filter by a hash of _id, as `materializer explain` shows.",
            code="refused",
        )


def _differences(
    plan: Plan,
    leeway: Leeway,
    unmatched: list[Encoded],
    stored: list[Encoded],
    compared: Callable[[Encoded], Encoded],
) -> list[Difference]:
    left, unequal = map_reduce(stored, lambda row: _pairing(plan, compared(row))), []
    for row in unmatched:
        candidates = left.get(_pairing(plan, compared(row)), [])
        close = next((each for each in candidates if leeway.allows(compared(row), compared(each))), None)
        if close is None:
            unequal.append((row, candidates))
        else:
            candidates.remove(close)
    pairs = [(row, candidates.pop() if candidates else None) for row, candidates in unequal]
    return [*pairs, *((None, row) for rows in left.values() for row in rows)]


def digest(row: Encoded) -> bytes:
    return blake2b(row, digest_size=14).digest()


def _pairing(plan: Plan, row: Encoded) -> str:
    """Rows with no identity of their own are paired by everything but their numbers."""
    fields = raw.loosely(row)
    if plan.identity.fields or "_id" in fields:
        return (raw.canonical(plan.identity.of(row)[0] or b"") + raw.fields(row).get(PARTITION, b"")).hex()
    return default_row_key(_without_numbers(fields))


def _without_numbers(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _without_numbers(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_numbers(item) for item in value]
    return 0 if isinstance(value, int | float | Decimal128) else value
