"""Adopting: numbering the documents that raw writes left, and writing tombstones for those they removed.

Only bookkeeping fields are ever set, so a user's write that lands meanwhile is not undone.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from bson import Int64

from storage.errors import Overtaken
from storage.log import Log
from storage.server.driver import Document, find
from storage.server.statements import Write
from storage.values.form import NUMBERED, is_row
from storage.writing.attempts import backoff, committed, new_session
from storage.writing.commit import commit_numbered, tombstone
from storage.writing.writer import claim_keys

_logger = logging.getLogger("storage")


class Orphan(NamedTuple):
    """A document to be numbered, as it was read."""

    key: str
    stored: Document


def fields_to_read(log: Log) -> Document:
    has_kid = {"$ne": [{"$type": "$_kid"}, "missing"]}
    return {"_key": 1, "_seq": 1, "_ord": 1, "_kid": has_kid, **dict.fromkeys(log.form.scope, 1)}


def key_of_id(stored_id: Any, row_key: Callable[[Any], str]) -> str:
    """Derive the key from `_id`, the one field that no raw write can change."""
    is_stand_in = isinstance(stored_id, Mapping) and set(stored_id) - {"_partition"} == {"_key"}
    return stored_id["_key"] if is_stand_in and isinstance(stored_id["_key"], str) else row_key(stored_id)


async def adopt(log: Log, head: Document, orphans: Sequence[Orphan], gone: Sequence[str]) -> None:
    """Number the orphans, and write tombstones for the keys in `gone` that have no row or tombstone."""
    orphans = await _without_duplicates(log, orphans)
    renamed = [stored["_key"] for key, stored in orphans if is_row(stored) and stored["_key"] != key]
    keys = [orphan.key for orphan in orphans]
    unburied = await _unburied(log, gone) - set(keys)
    buried = sorted({*unburied, *renamed} - set(keys))
    if not (orphans or buried):
        return
    overtaken = Overtaken(f"A document of {log.collection!r} changed while it was being adopted.")

    def writes(moved: Document) -> list[Write]:
        first = moved["counter"] - len(orphans) - len(buried) + 1
        numbered = [_numbering(log, orphan, number) for number, orphan in enumerate(orphans, first)]
        stones = [tombstone(log, key, number) for number, key in enumerate(buried, first + len(orphans))]
        return [
            Write.absent(
                log.tombstones, [{"_id": log.form.id_of_key(key)} for key in unburied], or_else=overtaken
            ),
            claim_keys(log, head, [*keys, *buried]),
            Write.update(log.collection, numbered, or_else=overtaken),
            Write.absent(
                log.collection, [log.form.rows(key={"$eq": key}) for key in buried], or_else=overtaken
            ),
            Write.update(log.tombstones, [({"_id": stone["_id"]}, stone) for stone in stones]),
            Write.delete(log.tombstones, [{"_id": log.form.id_of_key(key)} for key in keys]),
        ]

    async with new_session(log) as session:
        count = len(orphans) + len(buried)
        await commit_numbered(
            log, head, writes, count=count, buried=len(buried), session=session, backoff=backoff(log)
        )


def _numbering(log: Log, orphan: Orphan, number: int) -> tuple[Document, Document]:
    key, stored = orphan
    keeps_place = is_row(stored) and stored["_key"] == key and type(stored["_ord"]) in (int, Int64)
    fields = {"_key": key, "_ord": Int64(stored["_ord"] if keeps_place else number), "_seq": Int64(number)}
    if log.form.partition is not None and not stored["_kid"] and stored["_id"] != log.form.id_of_key(key):
        fields["_kid"] = stored["_id"]  # where `find` looks for it
    as_found = {"_id": stored["_id"], "_seq": {"$eq": stored.get("_seq")}}
    return {**as_found, **log.form.scope}, {"$set": fields}


async def _without_duplicates(log: Log, orphans: Sequence[Orphan]) -> list[Orphan]:
    if not orphans:
        return []
    query = {**log.form.scope, "_key": {"$in": [orphan.key for orphan in orphans]}, **NUMBERED}
    found = await find(committed(log, log.collection), query, projection={"_key": 1})
    holders = {row["_key"]: repr(row["_id"]) for row in found if isinstance(row["_key"], str)}
    unique = []
    for orphan in orphans:
        stored_id = repr(orphan.stored["_id"])
        if holders.setdefault(orphan.key, stored_id) == stored_id:
            unique.append(orphan)
        else:
            _logger.warning(
                "The document %.80s of %r is not adopted: another has its key, %.80r. Give it another _id.",
                *(stored_id, log.collection, orphan.key),
            )
    return unique


async def _unburied(log: Log, keys: Sequence[str]) -> set[str]:
    if not keys:
        return set()
    stones = {"_id": {"$in": [log.form.id_of_key(key) for key in keys]}}
    known = [
        *await find(committed(log, log.collection), log.form.rows(key={"$in": keys}), projection={"_key": 1}),
        *await find(committed(log, log.tombstones), stones),
    ]
    return set(keys) - {document["_key"] for document in known}
