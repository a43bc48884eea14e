"""An application's writes: compare with the stored rows, and commit what differs."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from bson import Int64
from pymongo.errors import OperationFailure

from storage.errors import StorageError, VersionConflict
from storage.log import Log
from storage.server.driver import RAW, Document, find
from storage.server.faults import calls_for_less
from storage.server.statements import Write
from storage.values import raw
from storage.values.form import NUMBERED, Form, is_row
from storage.values.numbered import as_found
from storage.values.raw import Encoded, Wrapped
from storage.writing.attempts import backoff, committed, new_session, persist, writable_head
from storage.writing.change import Change, put, removal
from storage.writing.commit import commit
from storage.writing.edits import GROUP_ROWS, Edit, groups

_BOOKKEEPING_ONLY = {"_key": 1, "_seq": 1, "_ord": 1, "_kid": 1}


class Numbers(NamedTuple):
    epoch: str
    seqs: range


class _Stored(NamedTuple):
    data: Encoded
    fields: Document
    """Only to look at: decoding is not exact."""

    @property
    def id(self) -> Wrapped:
        return raw.wrap(raw.stored_id(self.data))


class Family:
    """What a handle shares with those made from it by `for_partition`."""

    def __init__(self) -> None:
        self.listeners: defaultdict[str, list[Callable[[Numbers], None]]] = defaultdict(list)
        """By log id: told of the numbers that the family takes."""
        self._turns: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()

    def turn(self, log: Log, key: str) -> asyncio.Lock:
        """Tasks that write one key queue here, since on the server all but one would have to start again."""
        return self._turns.setdefault((log.id, key), asyncio.Lock())


class Writer:
    def __init__(self, log: Log, family: Family, *, purges: bool = False) -> None:
        """A writer that `purges` clears only a view's rows, and those that are left remain a view's."""
        self._purges = purges
        self._log = log
        self._family = family

    async def write(self, edits: Sequence[Edit]) -> dict[str, int]:
        """The `seq` of each row that was set, and of the tombstone of each that was deleted."""
        seqs: dict[str, int] = {}
        if not edits:
            await persist(self._log, partial(writable_head, self._log))
        async with self._family.turn(self._log, edits[0].key) if len(edits) == 1 else nullcontext():
            for group in groups(edits):
                seqs |= await self._write_group(group)
        return seqs

    async def clear(self) -> int:
        """Rows that are written meanwhile may stay, so that busy writers cannot keep this from ending."""
        last = (await persist(self._log, partial(writable_head, self._log)))["counter"]
        total = 0
        while True:
            removed = await persist(self._log, partial(self._remove_some, last))
            total += removed
            if removed < GROUP_ROWS:
                return total

    async def _write_group(self, edits: list[Edit]) -> dict[str, int]:
        def is_too_much(error: BaseException) -> bool:
            return len(edits) > 1 and calls_for_less(error, sum(edit.size for edit in edits))

        try:
            return await persist(self._log, partial(self._attempt, edits), unless=is_too_much)
        except OperationFailure as error:
            if not is_too_much(error):
                raise
        half = len(edits) // 2
        return await self._write_group(edits[:half]) | await self._write_group(edits[half:])

    async def _attempt(self, edits: list[Edit]) -> dict[str, int]:
        head = await writable_head(self._log)
        form = self._log.form
        seqs, changes = {}, {}
        for edit, stored in zip(edits, await self._stored(edits), strict=True):
            seq = int(stored.fields["_seq"]) if stored and is_row(stored.fields) else 0
            if edit.expected_seq not in (None, seq):
                raise _conflict(edit, seq)
            if change := _change(form, edit, stored):
                changes[edit.key] = change
            elif seq:
                seqs[edit.key] = seq
        return seqs | dict(zip(changes, await self._commit(head, list(changes.values())), strict=True))

    async def _stored(self, edits: list[Edit]) -> list[_Stored | None]:
        """Each edit's row, else the document that a raw write put in its place."""
        form = self._log.form
        ids = [form.stored_id_raw(edit.key, edit.identity) for edit in edits]
        by_key = {**form.scope, "_key": {"$in": [edit.key for edit in edits]}, **NUMBERED}
        by_id = {"_id": raw.sendable(raw.document({b"$in": raw.array(map(raw.unwrap, ids))}))}
        needs_values = any(edit.value is not None for edit in edits)
        projection = None if needs_values else {**_BOOKKEEPING_ONLY, form.partition_field: 1}
        found = await self._find({"$or": [by_key, by_id]}, projection=projection)
        of_id = {raw.canonical(stored.id): stored for stored in found}
        of_key = {
            key: stored
            for stored in found
            if isinstance(key := stored.fields.get("_key"), str)
            and "_ord" in stored.fields
            and form.holds(stored.fields)
        }
        return [
            of_key.get(edit.key) or self._unless_taken(edit, of_id.get(raw.canonical(stored_id)))
            for edit, stored_id in zip(edits, ids, strict=True)
        ]

    async def _find(self, query: Document, **options: Any) -> list[_Stored]:
        rows = committed(self._log, self._log.collection).with_options(codec_options=RAW)
        found: list[Any] = await find(rows, query, **options)
        return [
            _Stored(data, raw.loosely(data)) for data in (Encoded(bytes(document.raw)) for document in found)
        ]

    def _unless_taken(self, edit: Edit, stored: _Stored | None) -> _Stored | None:
        if stored is None or (self._log.form.holds(stored.fields) and not is_row(stored.fields)):
            return stored
        if edit.value is None:
            return None
        needed = stored.fields["_id"]
        raise StorageError(
            f"The key {edit.key!r:.80} needs the `_id` {needed!r:.80} in {self._log.collection!r}, "
            "which a document of another key or partition has. Use one `row_key`, or delete that document."
        )

    async def _remove_some(self, last: int) -> int:
        head = await writable_head(self._log)
        which = {**self._log.form.scope, **(NUMBERED if self._purges else {})}
        old = {**which, "_seq": {"$not": {"$gt": last, "$lte": head["counter"]}}}
        found = await self._find(old, projection=_BOOKKEEPING_ONLY, limit=GROUP_ROWS)
        changes = [
            removal(data, self._log.form.identity_in(data, fields["_key"]))
            if is_row(fields)
            else Change(None, None, as_found(data))
            for data, fields in found
        ]
        return len(await self._commit(head, changes))

    async def _commit(self, head: Document, changes: list[Change]) -> range:
        if not changes:
            return range(0)

        def numbers(moved: Document) -> Numbers:
            return Numbers(moved["epoch"], range(moved["counter"] - len(changes) + 1, moved["counter"] + 1))

        def tell(moved: Document) -> None:
            for listener in self._family.listeners.get(self._log.id, ()):
                listener(numbers(moved))

        new = [change.key for change in changes if change.key is not None and change.body and not change.old]
        along = [claim_keys(self._log, head, new)]
        async with new_session(self._log) as session:
            moved = await commit(
                self._log,
                head,
                changes,
                session=session,
                backoff=backoff(self._log),
                along=along,
                taken=tell,
                purges=self._purges,
            )
        return numbers(moved).seqs


def claim_keys(log: Log, head: Document, keys: Sequence[str]) -> Write:
    """Write the tombstones of keys that were read as absent, in a transaction that goes on to delete them.

    A tombstone newer than `head` makes this a duplicate key: the row came and went meanwhile, perhaps with
    higher numbers than the writer's. It also conflicts with a tombstone that is being written.
    """
    older = {"$lte": head["counter"]}
    claims = [({"_id": log.form.id_of_key(key), "_seq": older}, {"$set": {"_seq": Int64(0)}}) for key in keys]
    return Write.update(log.tombstones, claims, upsert=True)


def _change(form: Form, edit: Edit, stored: _Stored | None) -> Change | None:
    if edit.value is None:
        if stored is None:
            return None
        return Change(edit.key, None, as_found(stored.data), identity=form.identity_in(stored.data, edit.key))
    stored_id = stored.id if stored else form.stored_id_raw(edit.key, edit.identity)
    document = form.store_raw(edit.key, stored_id, edit.value)
    if form.partition is not None and b"_kid" not in (fields := raw.fields(document)):
        # This is where `find` looks for an adopted document's `_id`.
        document = raw.document({**fields, b"_kid": raw.unwrap(stored_id)})
    if stored is None or is_row(stored.fields):
        return put(edit.key, document, stored.data if stored else None)
    return Change(edit.key, document, as_found(stored.data), in_place=True)


def _conflict(edit: Edit, seq: int) -> VersionConflict:
    found = f"has seq {seq}" if seq else "does not exist"
    expected = f"seq {edit.expected_seq}" if edit.expected_seq else "no row"
    return VersionConflict(
        f"The row {edit.key!r:.80} {found}, and the write expected {expected}. Read it again, and retry.", seq
    )
