"""Comparing rows of a result with stored documents. Both sides are sorted by key, on disk if need be."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, groupby
from operator import itemgetter
from typing import Any, NamedTuple

from more_itertools import map_reduce

from materializer.batching import in_chunks
from materializer.errors import ViewError
from materializer.feed.snapshots import collect
from materializer.pipeline.analysis.identity import NoIdentity, Row, content_of
from materializer.targets.changes import Changes
from materializer.targets.freezing import Horizon
from materializer.targets.frozen_numbers import numbers_for
from materializer.targets.naming import Naming
from materializer.targets.pairs import Findings, Pair, Policy
from materializer.targets.spool import Spool
from materializer.targets.target import Target
from storage.values import raw
from storage.values.keys import (
    clash_key,
    clash_rank,
    default_row_key,
    first_key,
    is_clash_key,
    key_of_wrapped,
    number_in,
    plain_key,
)
from storage.values.raw import Encoded, Key, Wrapped
from storage.writing.change import Change, removal

_BETWEEN_PAUSES = 1000


class _Given(NamedTuple):
    key: str
    place: int
    identity: Wrapped
    value: Encoded
    number: int = 1
    """Among the rows with its identity."""


class Diff:
    """Finds the changes that turn the stored documents that it is shown into the rows that it is given.

    `colliding` gives the identity of a stored row that has the key of a given one, but is no part of what is
    being compared. Such a row stays, though it may get another key.
    """

    def __init__(
        self,
        target: Target,
        naming: Naming,
        colliding: Callable[[Encoded], Wrapped | None] | None,
        policies: Sequence[Policy],
        horizon: Horizon | None,
        *,
        renumber: bool,
    ) -> None:
        self.changes, self.findings = Changes(), Findings()
        self._target, self._naming, self._colliding = target, naming, colliding
        self._policies, self._horizon, self._renumber = policies, horizon, renumber
        self._given = 0
        self._both, self._contents = Spool(), Spool()
        """In `_both`, a given row is `(key, place, identity, value)`, and a stored one has place 0."""

    def give(self, rows: Iterable[Row | Encoded]) -> None:
        for row in rows:
            self._given += 1
            if isinstance(row, Row):
                self._both.add((row.key, self._given, row.identity, row.value), len(row.value))
            else:
                self._contents.add((content_of(row), row, self._given), len(row))

    def show(self, documents: Sequence[Encoded]) -> None:
        add, has_partitions = self._both.add, self._naming.has_partitions
        for document, stored in zip(documents, raw.all_loosely(documents), strict=True):
            target, prefix = self._holding(document) if has_partitions else (self._target, "")
            if target.is_row(stored):
                add((prefix + plain_key(stored["_key"]), 0, (stored["_key"],), document), len(document))
            else:  # it can be replaced where it is, so that a plain `find` never misses it
                add((prefix + plain_key(target.key_of_id(document) or ""), 0, (), document), len(document))

    async def compare(self) -> None:
        for _, same in groupby(self._contents, itemgetter(0)):
            for number, (_, value, place) in enumerate(same, 1):
                row = self._naming.occurrence(value, number)
                self._both.add((row.key, place, row.identity, row.value), len(value))
        for done, (key, both) in zip(count(1), groupby(self._both, itemgetter(0)), strict=False):
            if not done % _BETWEEN_PAUSES:
                await asyncio.sleep(0)
            sides = list(both)
            if self._policies or not self._settled_simply(key, sides):
                self._settle(self._paired(key, sides))

    async def make_room(self, *, outside_only: bool) -> None:
        """Remove what has an `_id` that a new row needs. `outside_only` if all of the view's were shown."""
        target, query = self._target, self._target.displaceable
        if outside_only and not target.documents:
            return
        if outside_only:
            query = {"$and": [query, {"$nor": [target.documents]}]}
        removed = {_id_of(change.old) for change in (() if outside_only else self.changes) if change.old}
        needed = (raw.stored_id(change.body) for change in self.changes if change.body and not change.old)
        in_the_way = []
        for ids in in_chunks(needed, len):
            wanted = {"_id": raw.sendable(raw.document({b"$in": raw.array(ids)}))}
            found = await collect(target.scan({"$and": [query, wanted]}))
            in_the_way += [each for each in found if _id_of(each) not in removed]
        for document in in_the_way:
            is_row = self._holding(document)[0].is_row(raw.loosely(document))
            self._settle([self._removing(document, is_row=is_row)])

    def close(self) -> None:
        for spool in (self._both, self._contents, self.changes):
            spool.close()

    def _settled_simply(self, key: str, sides: list[Any]) -> bool:
        """Settle what nearly every key has: one row of the result, and at most its own stored row."""
        (_, place, identity, value), stored = sides[-1], sides[0] if len(sides) > 1 else None
        if not place or len(sides) > 2 or (stored and stored[1]):
            return False
        target, prefix, key = self._target.at(key)
        if is_clash_key(key):
            return False
        stored_id, old = target.stored_id(key, identity), stored and stored[3]
        change = target.change(key, target.document(key, stored_id, value), old, renumber=self._renumber)
        if change and stored:
            # Where the `_id` is made of the key, the stored row may be that of another identity.
            is_same_identity = (
                self._colliding is None or stored_id == identity or not self._colliding(stored[3])
            )
            if not (change.in_place and stored[2] == (key,) and is_same_identity):
                return False
        if change:
            self._add(change, prefix, place)
        return True

    def _paired(self, key: str, sides: list[Any]) -> list[Pair]:
        """Give each row of one key its own key and `_id`, and the stored document that has those."""
        stored: dict[Encoded, str | None] = {
            document: next(iter(own_key), None) for _, place, own_key, document in sides if not place
        }
        rows = self._rows_under(key, [_Given(*side) for side in sides if side[1]], stored)
        target, prefix, key = self._target.at(key)
        if len(rows) > 1 or is_clash_key(key):
            rows.sort(key=lambda row: (clash_rank(row.identity), row.number))
            self._target.has_clashes = True
        pairs = []
        for row in rows:
            own_key = first_key(key, row.identity)
            if row is not rows[0] or row.number > 1:
                is_same = raw.canonical(row.identity) == raw.canonical(rows[0].identity)
                own_key = clash_key(key, None if is_same else row.identity, row.number)
            stored_id = target.stored_id(own_key, row.identity if row.number == 1 else None)
            old = next(
                (each for each in stored if _is_in_place(each, stored[each], own_key, stored_id)), None
            )
            was_row = old is not None and stored.pop(old) is not None
            pairs.append(Pair(target, prefix, own_key, stored_id, row.value, old, was_row, row.place))
        return [
            *pairs,
            *(self._removing(each, is_row=own_key is not None) for each, own_key in stored.items()),
        ]

    def _rows_under(self, key: str, given: list[_Given], stored: dict[Encoded, str | None]) -> list[_Given]:
        """The given rows, numbered within each identity, and the stored ones that collide with them."""
        rows: dict[tuple[Key, int], _Given] = {}
        counts: dict[Key, int] = {}
        for row in given:
            identity = raw.canonical(row.identity)
            number = counts[identity] = counts.get(identity, 0) + 1
            if number > 1 and not self._naming.identity.repeats:
                self._duplicate(key)
            rows[identity, number] = row._replace(number=number)
        if self._horizon and self._naming.identity.repeats and self._naming.identity.kind == "own":
            rows = dict(self._around_frozen(self._horizon, key, given, stored))
        for document, own_key in stored.items():
            if own_key is not None and self._colliding and (other := self._colliding(document)):
                number, value = number_in(own_key), self._target.at(key)[0].form.load_raw(document)
                rows.setdefault((raw.canonical(other), number), _Given(key, 0, other, value, number))
        return list(rows.values())

    def _around_frozen(
        self, horizon: Horizon, key: str, given: list[_Given], stored: dict[Encoded, str | None]
    ) -> Iterator[tuple[tuple[Key, int], _Given]]:
        """Number the given rows of each identity so that the frozen ones keep their numbers."""
        target, prefix, _ = self._target.at(key)
        held: defaultdict[Key, dict[int, Encoded]] = defaultdict(dict)
        for document, own_key in stored.items():
            row = target.form.load_raw(document)
            if own_key is not None and (id_ := raw.id_of(row)):
                held[raw.key_of(id_)][number_in(own_key)] = row
        for identity, same in map_reduce(given, lambda each: raw.canonical(each.identity)).items():
            numbers = numbers_for([each.value for each in same], held[identity], horizon, prefix)
            for each, number in zip(same, numbers, strict=True):
                yield (identity, number), each._replace(number=number)

    def _removing(self, stored: Encoded, *, is_row: bool) -> Pair:
        target, prefix = self._holding(stored)
        return Pair(
            target, prefix, removal(stored).key or "", raw.wrap(raw.stored_id(stored)), None, stored, is_row
        )

    def _settle(self, pairs: list[Pair]) -> None:
        if is_erased := self._target.is_erased:
            pairs = list(_without_erased(pairs, is_erased))
        for policy in self._policies:
            pairs = policy(pairs, self.findings)
        for pair in pairs:
            if pair.row is None:
                self._remove(pair)
            elif change := pair.change(renumber=self._renumber):
                self._add(change, pair.prefix, pair.place)

    def _remove(self, pair: Pair) -> None:
        assert pair.stored is not None
        if not pair.is_stored_row:
            self._add(removal(raw.document({b"_id": raw.stored_id(pair.stored)})), pair.prefix)
            return
        self._add(removal(pair.stored, self._identity_in(pair, pair.stored)), pair.prefix)
        # A raw write may have changed its `_key`. Readers know it by the one that its `_id` tells.
        former = pair.target.key_of_id(pair.stored)
        if former is not None and plain_key(former) != plain_key(pair.key):
            self._add(Change(former, None), pair.prefix)

    def _identity_in(self, pair: Pair, stored: Encoded) -> Wrapped | None:
        """The identity of a stored row. A partition keeps none that the pipeline has dropped."""
        form, naming = pair.target.form, self._naming
        if (identity := form.identity_in(stored, pair.key)) or naming.identity.kind != "fields":
            return identity
        identity, _ = naming.identity.of(form.load_raw(stored))
        # The row may be of an earlier definition, with other `key_fields`.
        return (
            identity
            if identity and key_of_wrapped(identity, default_row_key) == plain_key(pair.key)
            else None
        )

    def _duplicate(self, key: str) -> None:
        if self._naming.identity.kind == "former":
            raise NoIdentity
        _, prefix, own = self._target.at(key)
        error = ViewError(
            f"Two rows have the key {own:.300}.",
            "Set key_fields to fields that tell the rows apart.",
            code="duplicate_key",
        )
        self.findings.refuse(prefix, own, error)

    def _holding(self, stored: Encoded) -> tuple[Target, str]:
        """What encodes the rows of a stored document's partition, and the prefix of that."""
        return self._target.at(self._target.prefix_of(stored))[:2]

    def _add(self, change: Change, prefix: str, place: int = 0) -> None:
        self.changes.add(change._replace(prefix=prefix) if prefix else change, place)


def _without_erased(pairs: list[Pair], is_erased: Callable[[str, str, Encoded], bool]) -> Iterator[Pair]:
    """A stored row with the key and the date of an erased one is another row, which stays."""
    for pair in pairs:
        if not (pair.row and is_erased(pair.prefix, pair.key, pair.row)):
            yield pair
        elif pair.stored:
            is_its_twin = is_erased(pair.prefix, pair.key, pair.target.form.load_raw(pair.stored))
            yield pair if is_its_twin else pair._replace(row=None)


def _is_in_place(document: Encoded, stored_key: str | None, key: str, stored_id: Wrapped) -> bool:
    """Whether a row can replace the document. One that has a place in the log under another key must go."""
    if _id_of(document) != raw.canonical(stored_id):
        return False
    return b"_ord" not in raw.fields(document) if stored_key is None else stored_key == key


def _id_of(document: bytes) -> Key:
    return raw.key_of(raw.stored_id(document))
