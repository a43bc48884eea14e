"""Reading documents and their rows at one snapshot, to find those that differ."""

from collections.abc import AsyncGenerator, Collection, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

from more_itertools import map_reduce, partition
from pymongo.errors import OperationFailure

from materializer.batching import in_chunks
from materializer.feed.snapshots import Snapshot
from materializer.into.matching import Held, Match, among
from materializer.into.rows import StoredRows, UnreadableKey
from materializer.into.writing import Edit
from materializer.targets.naming import value_in
from storage.server.driver import Document
from storage.server.faults import is_refusal
from storage.values import raw
from storage.values.raw import Tagged, Wrapped

Documents = AsyncGenerator[list[Held], None]


@dataclass(frozen=True)
class Reader:
    """Reads the application's collection and the target, each in its own database and at the same time.

    Its queries take the collection's own collation, which its indexes have. They may therefore find more
    documents than they were asked for, and each of those is compared with its own row like any other.
    """

    rows: StoredRows
    of_documents: Snapshot
    of_rows: Snapshot

    async def by_id(self, ids: Collection[Wrapped]) -> Documents:
        for some in in_chunks(ids, len):
            async for batch in self._documents([_match({b"_id": among(list(map(raw.unwrap, some)))})]):
                yield batch

    async def by_match(self, matches: Collection[Match]) -> Documents:
        """Yield the documents of these rows, of which one may have any number."""
        matcher = self.rows.matcher
        names = [path.encode() for path in matcher.owned.on]
        scope = {name.encode(): raw.tagged(value) for name, value in matcher.scope.items()}
        for some in in_chunks(matches, lambda match: len(match.identity) + len(match.tenant)):
            branches = []
            for tenant, own in map_reduce(some, lambda match: match.tenant).items():
                of_tenant = {(matcher.owned.tenant_field or "").encode(): value_in(tenant)} if tenant else {}
                identities = [raw.unwrap(match.identity) for match in own]
                conditions = _one_of(names[0], identities) if len(names) == 1 else map(_equal, identities)
                branches += [raw.nested(scope | of_tenant | each) for each in conditions]
            try:
                async for batch in self._documents([_match({b"$or": raw.array(branches)})]):
                    yield batch
            except OperationFailure as error:
                if not is_refusal(error):
                    raise
                raise UnreadableKey from error  # a text has been read as a value that the server refuses

    async def following(self, last: Wrapped | None, count: int) -> tuple[list[Held], Wrapped | None]:
        """Give at most so many documents in the order of `_id`, and the last `_id` that was looked at."""
        matcher = self.rows.matcher
        stages: list[Document] = [{"$match": matcher.scope}, {"$sort": {"_id": 1}}, {"$limit": count}]
        if last is not None:  # unlike a plain $gt, this passes from one type of `_id` to the next
            bound = raw.sendable(raw.document({b"$literal": raw.unwrap(last)}))
            stages.insert(0, {"$match": {"$expr": {"$gt": ["$_id", bound]}}})
        in_one_reply = replace(self.of_documents, options={"batchSize": count + 1})
        found = in_one_reply.batches(matcher.owned.collection, [*stages, matcher.projection], many=True)
        async with aclosing(found):
            async for batch in found:
                return list(filter(None, map(matcher.document, batch))), raw.wrap(raw.stored_id(batch[-1]))
        return [], None

    async def edits(self, documents: Sequence[Held]) -> AsyncGenerator[list[Edit], None]:
        """Yield the edits that these documents need, with no more rows at once than one reply has."""
        rows, default = self.rows, self.rows.matcher.default
        waiting = dict(map_reduce(documents, lambda each: each.match))
        ids = [each for match in waiting if match for each in rows.ids_of(match)]
        edits: list[Edit] = []
        for some in in_chunks(ids, len):
            found = self.of_rows.batches(rows.target, [_match({b"_id": among(some)})], many=len(some) > 200)
            async with aclosing(found):
                async for batch in found:
                    if edits:
                        yield edits
                    edits = [
                        Edit(each, wanted)
                        for match, wanted in map(rows.load, batch)
                        for each in (waiting.pop(match, ()) if match else ())
                        if each.differs_from(wanted)
                    ]
        edits += [
            Edit(each, default) for rest in waiting.values() for each in rest if each.differs_from(default)
        ]
        if edits:
            yield edits

    async def _documents(self, stages: list[Document]) -> Documents:
        matcher = self.rows.matcher
        found = self.of_documents.batches(matcher.owned.collection, [*stages, matcher.projection])
        async with aclosing(found):
            async for batch in found:
                yield list(filter(None, map(matcher.document, batch)))


def _match(conditions: dict[bytes, Tagged]) -> Document:
    return {"$match": raw.sendable(raw.document(conditions))}


def _one_of(name: bytes, values: Sequence[Tagged]) -> list[dict[bytes, Tagged]]:
    """Conditions of which a field has to meet one. `$in` refuses a document that starts like an operator."""
    plain, like_operators = partition(_is_like_an_operator, values)
    return [{name: among(list(plain))}, *({name: raw.nested({b"$eq": each})} for each in like_operators)]


def _is_like_an_operator(value: Tagged) -> bool:
    names = raw.fields(raw.inner(value)) if raw.kind_of(value) == raw.DOCUMENT else {}
    return next(iter(names), b"").startswith(b"$")


def _equal(identity: Tagged) -> dict[bytes, Tagged]:
    return {name: raw.nested({b"$eq": value}) for name, value in raw.elements(raw.inner(identity))}
