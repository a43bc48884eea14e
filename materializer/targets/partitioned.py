"""The target of a view with `partition_by`: rows in the `versioned` form, with a log for each partition.

In the engine, a row's key starts with the *prefix* of its partition.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import lru_cache, partial

import structlog
from more_itertools import chunked, map_reduce
from pymongo.errors import DuplicateKeyError

from materializer.batching import in_chunks
from materializer.feed.snapshots import collect
from materializer.targets.naming import partition_in, prefix_of, split_key
from materializer.targets.swaps import allowing_swaps
from materializer.targets.target import RANGES_A_QUERY, Commit, Target
from materializer.targets.versioned import TALLY_OF_ROW, VersionedTarget
from storage.log import LogState
from storage.server.driver import Document
from storage.server.statements import Write
from storage.server.transaction import Transact
from storage.values import raw
from storage.values.form import NUMBERED, Form
from storage.values.keys import clash_range
from storage.values.raw import Encoded
from storage.writing.change import Change
from storage.writing.partition_logs import AT_ONCE, Census, PartitionLogs

log = structlog.get_logger()


class PartitionedTarget(VersionedTarget):
    """Its own `form` serves for what is alike in all partitions, and `at` gives that of one."""

    async def open(self) -> None:
        placement, field = self.placement, self.form.partition_field
        self.form = Form("", field)
        order = {"sort": self.order, "collation": self.plan.collation} if self.order else None
        logs = self._logs = PartitionLogs(
            self.db, placement.collection, field, self.view.name, order, placement.max_tombstones
        )
        await logs.open()
        self.epoch, self.finished, self.row_count = (
            logs.head["epoch"],
            not logs.mark["unfinished"],
            logs.mark["rows"],
        )
        self.holds_old_rows = bool(self.row_count)
        self._unfinished = await logs.unfinished()
        self._at = lru_cache(maxsize=256)(
            partial(_part_of, VersionedTarget(self.db, self.view, self.plan, placement))
        )

    async def restore_own_indexes(self) -> None:
        await self._logs.log("").restore_indexes()

    def at(self, key: str) -> tuple[Target, str, str]:
        prefix, own = split_key(key)
        return self._at(prefix), prefix, own

    def prefix_of(self, stored: Encoded) -> str:
        stored_id = raw.id_of(stored)
        is_made_of_a_key = stored_id is not None and raw.kind_of(stored_id) == raw.DOCUMENT
        value = (
            raw.fields(raw.inner(stored_id)).get(b"_partition") if stored_id and is_made_of_a_key else None
        )
        value = value or raw.fields(stored).get(self.form.partition_field.encode())
        return prefix_of(value or raw.tagged(None))

    def clashing(self, changes: Sequence[Change], error: DuplicateKeyError) -> Change | None:
        prefix = prefix_of(
            raw.tagged((error.details or {}).get("keyValue", {}).get(self.form.partition_field))
        )
        return next(
            (each for each in changes if each.body and each.prefix == prefix and self._takes(prefix)), None
        )

    def growth(self, changes: Iterable[Change]) -> int:
        return super().growth(change for change in changes if self._takes(change.prefix))

    @allowing_swaps
    async def write(self, one: Commit) -> None:
        logs, by_prefix = self._logs, map_reduce(one.changes, lambda change: change.prefix)
        own = [(logs.log(partition_in(p)), changes) for p, changes in by_prefix.items() if self._takes(p)]
        strays = [c.old for c in one.changes if c.old and partition_in(c.prefix) is None]
        rows = self.row_count + self.growth(one.changes)
        shared: Document = {"as_of": one.as_of, "unfinished": one.unfinished, "rows": rows}
        shared["together"] = self.view.together is not None
        written = {each.id for each, _ in own}
        stopped = {each.id: each for each in (logs.log(partition_in(p)) for p in one.stopped)}
        if one.as_of is not None:
            await logs.finish(self._unfinished - written - stopped.keys(), one.as_of, one.prepare)
        if one.as_of is not None and logs.mark["is_rebuilt"]:
            shared |= {"is_rebuilt": False, "built": one.as_of}
            # A partition with no log counts as empty, so one that is stopped needs a log with no `as_of`.
            known = await logs.states(stopped)
            own += [(each, []) for log_id, each in stopped.items() if log_id not in known]
            self._unfinished |= stopped.keys() - known.keys()
        tidying = Write.delete(self.placement.collection, list(map(raw.sendable, strays)))
        options: Document = {
            "replace": self.replaces_in_place,
            "withheld": stopped.keys(),
            "unlogged": [tidying],
            "find_shared": one.find_shared,
        }
        await logs.commit(own, shared, one.along, one.transact, **options)
        if one.unfinished:
            self._unfinished |= written
        else:
            self._unfinished &= stopped.keys()
        self.finished, self.row_count = not one.unfinished, rows
        self.holds_old_rows |= self.finished

    async def begin_rebuild(self, transact: Transact, *, in_steps: bool) -> None:
        if await self._logs.is_reset():
            await self.open()
        await self._logs.begin_rebuild()
        self._unfinished, rows, renumbers = await self._logs.unfinished(), 0, False
        async with self._logs.heads() as cursor:
            while heads := await cursor.to_list(AT_ONCE):
                counted, has_unusable_numbers = await self._count(heads, transact)
                rows, renumbers = rows + counted, renumbers or has_unusable_numbers
        of_partitions = {
            **replace(self.form, partition=None).rows(),
            self.form.partition_field: {"$exists": True},
        }
        self.row_count = await self.count(of_partitions)
        self.holds_old_rows = self.row_count > 0
        self.needs_new_numbers = renumbers or rows != self.row_count

    async def is_unwritten(self) -> bool:
        async with self._logs.heads() as cursor:
            return not await cursor.to_list(1)

    async def adopt(self, uuid: str, rows: int, transact: Transact) -> bool:
        await self.open()
        if self._logs.head["uuids"][0] != uuid:
            return False
        sums = {"last": {"$max": "$_seq"}, "rows": {"$sum": 1}, "tally": {"$sum": TALLY_OF_ROW}}
        async with aclosing(
            self.scan({}, {"$group": {"_id": f"${self.form.partition_field}", **sums}})
        ) as found:
            async for batch in found:
                logs = [
                    (self._logs.log(partition_in(prefix_of(raw.stored_id(each)))), raw.loosely(each))
                    for each in batch
                ]
                adopted = [(log, own["last"], Census(own["rows"], own["tally"])) for log, own in logs]
                await self._logs.adopt(adopted, transact)
        self._unfinished, self.row_count = await self._logs.unfinished(), rows
        return True

    @property
    def documents(self) -> Document:
        return {}

    @property
    def rows(self) -> Document:
        return dict(NUMBERED)

    def _around_keys(self, keys: Iterable[str]) -> Iterator[tuple[Document, int]]:
        located = [(partition_in(prefix), own) for prefix, own in map(split_key, keys)]
        for chunk in in_chunks(
            (pair for pair in located if pair[0] is not None), lambda pair: len(pair[1]) + 100
        ):
            queries: list[Document] = [{"_id": {"$in": [Form(value).id_of_key(own) for value, own in chunk]}}]
            for some in chunked(chunk if self.has_clashes else (), RANGES_A_QUERY):
                field = self.form.partition_field
                queries.append(
                    {"$or": [{field: value, **NUMBERED, "_key": clash_range(own)} for value, own in some]}
                )
            yield from ((query, len(chunk)) for query in queries)

    async def names_in(self, prefix: str) -> list[Encoded]:
        """The stored rows of one partition, with only the fields that tell their keys and identities."""
        fields = dict.fromkeys(("_key", "_seq", "_kid", "_json", self.form.partition_field), 1)
        return await collect(self.scan(self._at(prefix).form.rows(), {"$project": fields}))

    def _takes(self, prefix: str) -> bool:
        return partition_in(prefix) is not None

    async def _count(self, heads: Sequence[Document], transact: Transact) -> tuple[int, bool]:
        """The rows of these logs, and whether any has a number at which a reader would miss it."""
        field, states = (
            self.form.partition_field,
            await self._logs.states(h["_id"].partition("/")[0] for h in heads),
        )
        rows = {**Form().rows(), field: {"$in": [head["partition"] for head in heads]}}
        by_number = {
            "_id": {"of": f"${field}", "n": "$_seq"},
            "rows": {"$sum": 1},
            "tally": {"$sum": TALLY_OF_ROW},
        }
        sums = {name: {"$sum": f"${name}"} for name in ("rows", "tally")}
        ends = {"low": {"$min": "$_id.n"}, "high": {"$max": "$_id.n"}, "alike": {"$max": "$rows"}}
        stages: list[Document] = [{"$group": by_number}, {"$group": {"_id": "$_id.of", **sums, **ends}}]
        found = {
            prefix_of(raw.stored_id(each)): raw.loosely(each)
            for each in await collect(self.scan(rows, *stages))
        }
        wrong: list[tuple[LogState, Census]] = []
        total, is_unusable = 0, False
        for state in states.values():
            head, mark = state.head or {}, state.mark or {}
            counted = found.get(prefix_of(raw.tagged(head["partition"])), {"rows": 0, "tally": 0})
            census, total = Census(counted["rows"], counted["tally"]), total + counted["rows"]
            if (mark.get("epoch"), mark.get("rows"), mark.get("tally")) != (head["epoch"], *census):
                wrong.append((state, census))
                is_unusable |= bool(census.rows) and (
                    counted["alike"] > 1 or counted["low"] < 1 or counted["high"] > head["counter"]
                )
        if wrong:
            log.warning("readers_reset", view=self.view.name, partitions=len(wrong))
            await self._logs.correct(wrong, transact)
        return total, is_unusable


def _part_of(whole: VersionedTarget, prefix: str) -> Target:
    """It only spells rows, and is never opened. What is in no partition has one that no document matches."""
    partition = partition_in(prefix)
    form = replace(whole.form, partition=prefix if partition is None else partition)
    return VersionedTarget(whole.db, whole.view, whole.plan, replace(whole.placement, form=form))
