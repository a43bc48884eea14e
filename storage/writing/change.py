"""A change to one stored row: found by comparing, and turned into writes."""

from collections.abc import Sequence
from typing import NamedTuple

from storage.errors import Overtaken
from storage.server.statements import Write
from storage.values import raw
from storage.values.numbered import as_read, compare, identifiers, without_number
from storage.values.raw import Encoded, Wrapped

_CHECKED_ONE_BY_ONE = 50


class Change(NamedTuple):
    """Plain bytes and numbers, so that a large run can keep its changes on disk."""

    key: str | None
    body: Encoded | None
    """The new stored document without its numbers, or None to remove the row."""
    old: Encoded | None = None
    """A filter that matches the stored document only as it was read, or None if there was none."""
    place: int | None = None
    """The `_ord` that the row keeps."""
    in_place: bool = False
    """Whether the `_id` stays, so that the document can be replaced."""
    number: int | None = None
    """The `_seq` of the row that it replaces or removes."""
    prefix: str = ""
    """Tells its log, where one writer has those of many partitions."""
    identity: Wrapped | None = None
    """That of the row which it removes, for the tombstone."""

    @property
    def size(self) -> int:
        return len(self.body or b"") + len(self.old or b"") + len(self.identity or b"")


def put(key: str, document: Encoded, stored: Encoded | None, *, renumber: bool = False) -> Change | None:
    """The change that stores `document`, or None if `stored` is that document with its numbers.

    With `renumber` there is always a change, and the row does not keep its place.
    """
    if stored is None:
        return Change(key, document)
    is_same, number, place = compare(stored, document)
    if renumber:
        place = None
    if is_same and number is not None and place is not None:
        return None
    stored_id = raw.stored_id(stored)
    return Change(
        key, document, as_read(stored_id, number), place, stored_id == raw.stored_id(document), number
    )


def removal(stored: Encoded, identity: Wrapped | None = None) -> Change:
    """The change that removes a stored document, of which `_id`, `_key` and `_seq` are enough."""
    stored_id, key, number = identifiers(stored)
    return Change(key, None, as_read(stored_id, number), number=number, identity=identity)


def row_writes(collection: str, changes: Sequence[Change], *, replace: bool = True) -> Sequence[Write]:
    """Without `replace`, changed rows are deleted and inserted, so they can swap values in a unique index."""
    overtaken = Overtaken(f"A row of {collection!r} changed between reading and writing it.")
    filters = [change.old for change in changes if change.old]
    checks: list[Encoded] = []
    if len(filters) > _CHECKED_ONE_BY_ONE:
        filters, checks = _one_check_for_all(filters)
    olds = map(raw.sendable, filters)
    deletes, updates, inserts = [], [], []
    for change in changes:
        if change.old and change.body and change.in_place and replace:
            updates.append((next(olds), raw.sendable(change.body)))
            continue
        if change.old:
            deletes.append(next(olds))
        if change.body:
            inserts.append(raw.sendable(change.body))
    return [
        *([Write.absent(collection, list(map(raw.sendable, checks)), or_else=overtaken)] if checks else ()),
        *Write.all_of(collection, deletes, updates, inserts, or_else=overtaken),
    ]


def _one_check_for_all(filters: list[Encoded]) -> tuple[list[Encoded], list[Encoded]]:
    """The filters without their numbers, and one that finds any of their rows that has a new number.

    A statement with nothing but an `_id` needs no query plan, and takes the server less than half the time.
    """
    plain, ids, numbers = [], [], []
    for query in filters:
        stored_id = raw.stored_id(query)
        by_id, number = without_number(query, stored_id)
        plain.append(by_id)
        if number is not None:
            ids.append(stored_id)
            numbers.append(number)
    check = {b"_id": raw.nested({b"$in": raw.array(ids)}), b"_seq": raw.nested({b"$nin": raw.array(numbers)})}
    return plain, [raw.document(check)] if ids else []
