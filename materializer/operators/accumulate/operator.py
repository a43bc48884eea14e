"""Adjusting the stored state of groups, and reading it back as what `$group` gives.

An entry has the group's value `v`, the terms of its sums `t`, and the values of its sets `u`. A group's state
has a tally of its value's spellings `v`, its sums `t`, and the sizes of its sets `u`.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal, NamedTuple

import bson

from materializer.errors import Drift
from materializer.operators.accumulate.sums import Sum, total_of
from materializer.operators.base.groups import Grouping, binary, group_keys
from materializer.operators.base.members import DOCUMENTS, members, with_changed
from materializer.operators.base.operator import Batches, Dirtied, Entry, Queries, Step, documents_in
from materializer.operators.base.queries import Keys, Query, Selection, Table, id_of, literal_documents
from materializer.operators.base.ranking import Ranking
from materializer.operators.base.tally import Tally
from materializer.pipeline.stages import Pipeline, Stage
from materializer.pipeline.tags import TAGGED_KEY, tagged_document
from storage.server.driver import Document
from storage.values import raw

_NO_SETS: dict[int, list[bytes]] = {}


class Field(NamedTuple):
    """One accumulator, and where its value comes from."""

    name: bytes
    kind: Literal["total", "average", "set", "size", "ranked"]
    slot: int = 0
    """The place of its sum or its set."""
    if_none: bytes | None = None
    """The value for a group of which no member has a place in the ranking, if there can be such a group."""


class Wanted(NamedTuple):
    """The members that an accumulator needs: the first `number` of a ranking, or if negative the last."""

    field: str
    ranking: Ranking
    number: int


@dataclass(eq=False, kw_only=True)
class Accumulate(Grouping):
    title: str = "Accumulate"
    cost: str = "the changed documents, whatever the size of their groups"
    strategy: str = "delta"
    reason: str = "$group is adjusted by the changed documents alone"
    keyed_by: str = "_id"
    fields: Sequence[Field]
    constants: Sequence[int | None]
    """For each sum, its term if that is the same for every document."""
    sets: int
    values: Table | None
    members: Table | None
    wanted: Sequence[Wanted]
    of_candidates: Pipeline
    """Turns members into groups that have the `ranked` fields."""

    async def shape(self, step: Step, entries: Sequence[Entry]) -> None:
        keys = await group_keys(step, {entry[b"v"][1:] for entry in entries}) if self.wanted else {}
        for entry in entries if keys else ():
            entry[b"g"] = b"\x03" + keys[entry[b"v"][1:]]

    async def absorb(self, step: Step, left: Sequence[Entry], came: Sequence[Entry]) -> Dirtied:
        shares: defaultdict[bytes, list[_Share]] = defaultdict(list)
        for sign, entries in ((-1, left), (1, came)):
            by_spelling: dict[bytes, _Share] = {}
            for entry, terms in zip(
                entries, raw.all_loosely([entry[b"t"][1:] for entry in entries]), strict=True
            ):
                spelling = entry[b"v"][1:]
                if (share := by_spelling.get(spelling)) is None:
                    share = by_spelling[spelling] = _Share(sign, spelling, [], [])
                share.entries.append(entry)
                share.terms.append(terms.values())
            for spelling, key in (await group_keys(step, by_spelling)).items():
                shares[key].append(by_spelling[spelling])
        stored = await step.get(self.table, shares)
        states = dict(zip(stored, raw.all_loosely(list(stored.values())), strict=True))
        growth = await self._adjust_sets(step, shares) if self.values else {}
        for key, of_group in shares.items():
            step.put(self.table, key, self._adjusted(key, states.get(key), of_group, growth), stored.get(key))
        return shares.keys()

    async def read(self, step: Step, selection: Selection) -> Queries:
        async with aclosing(self._states(step, selection)) as batches:
            async for batch in batches:
                states = dict(zip(map(id_of, batch), raw.all_loosely(batch), strict=True))
                ranked = await self._ranked(step, Keys(list(states))) if self.wanted else {}
                sets = await self._sets(step, Keys(list(states)))
                groups = [
                    self._group(state, ranked.get(key, {}), sets.get(key, _NO_SETS))
                    for key, state in states.items()
                ]
                if self.key_expression == TAGGED_KEY:
                    groups = list(map(tagged_document, groups, states))
                yield Query(None, documents=groups)

    async def _states(self, step: Step, selection: Selection) -> Batches:
        if isinstance(selection, Keys):
            if found := await step.get(self.table, selection.keys):
                yield list(found.values())
            return
        async with aclosing(
            step.batches(Query(self.table.alias, [{"$match": self.of(selection)}], is_exact=True))
        ) as batches:
            async for batch in batches:
                yield batch

    def _adjusted(
        self, key: bytes, state: Document | None, shares: list["_Share"], growth: dict[tuple[bytes, int], int]
    ) -> bytes | None:
        state = state or {"v": (), "t": [{}] * len(self.constants), "u": [0] * self.sets}
        spellings, sums = dict(state["v"]), list(map(Sum, state["t"]))
        for share in shares:
            sign, (count, columns) = share.sign, share.by_sum()
            spellings[share.spelling] = spellings.get(share.spelling, 0) + sign * count
            for total, constant, terms in zip(sums, self.constants, columns, strict=True):
                if constant is None:
                    total.add(terms, sign)
                else:
                    total.add_ints(count, count * constant, sign)
        if min(spellings.values()) < 0:
            raise Drift("more documents left than had been counted")
        if not (remaining := [pair for pair in spellings.items() if pair[1]]):
            return None
        sizes = [size + growth.get((key, slot), 0) for slot, size in enumerate(state["u"])]
        new = bson.encode({"v": remaining, "t": [total.stored() for total in sums], "u": sizes})
        return raw.framed(b"\x03_id\0" + key + new[4:-1])

    def _group(self, state: Document, ranked: Entry, sets: dict[int, list[bytes]]) -> bytes:
        group = [raw.element(b"_id", raw.unwrap(state["v"][0][0]))]
        for name, kind, slot, if_none in self.fields:
            if kind == "total":
                value: bytes | None = raw.tagged(total_of(state["t"][slot]))
            elif kind == "average":
                value = raw.tagged(Sum(state["t"][slot]).average())
            elif kind == "size":
                value = raw.tagged(state["u"][slot])
            else:
                value = raw.array(sets.get(slot, ())) if kind == "set" else ranked.get(name, if_none)
            if value is None:
                raise Drift("a group has no members")
            group.append(raw.element(name, value))
        return raw.framed(b"".join(group))

    async def _adjust_sets(
        self, step: Step, shares: dict[bytes, list["_Share"]]
    ) -> dict[tuple[bytes, int], int]:
        """Count the documents that have each value of each set. Gives by how much each set grew."""
        assert self.values is not None
        moves: defaultdict[tuple[bytes, int, bytes], Counter[bytes]] = defaultdict(Counter)
        found = [
            (key, int(slot), raw.wrap(value), share.sign)
            for key, of_group in shares.items()
            for share in of_group
            for entry in share.entries
            for slot, value in raw.elements(entry[b"u"][1:])
        ]
        same = await step.comparable({value for _, _, value, _ in found}, step.collation)
        for key, slot, value, sign in found:
            moves[key, slot, same[value]][raw.unwrap(value)] += sign
        ids = {place: _id_of_value(*place) for place in moves}
        stored, growth = await step.get(self.values, ids.values()), Counter[tuple[bytes, int]]()
        for (key, slot, _), move, id_ in zip(moves, moves.values(), ids.values(), strict=True):
            old = stored.get(id_)
            tally = Tally.of(raw.fields(old)[b"n"] if old else None).plus(move)
            new = {b"_id": b"\x03" + id_, b"g": b"\x03" + key, b"s": raw.tagged(slot), b"n": tally.tagged()}
            step.put(self.values, id_, raw.document(new) if tally else None, old)
            growth[key, slot] += bool(tally) - bool(old)
        return growth

    async def _sets(self, step: Step, groups: Keys) -> dict[bytes, dict[int, list[bytes]]]:
        found: defaultdict[bytes, dict[int, list[bytes]]] = defaultdict(lambda: defaultdict(list))
        slots = [field.slot for field in self.fields if field.kind == "set"]
        if self.values is not None and slots:
            for value in await step.read(
                await members(step, self.values, {**groups.on("g"), "s": {"$in": slots}})
            ):
                fields = raw.fields(value)
                slot = int.from_bytes(fields[b"s"][1:], "little")
                found[fields[b"g"][1:]][slot].append(Tally.of(fields[b"n"]).first)
        return found

    async def _ranked(self, step: Step, groups: Keys) -> dict[bytes, Entry]:
        assert self.members is not None
        overlay = await step.overlay(self.members)
        finding = [
            inner
            for field, ranking, number in self.wanted
            for inner in ranking.candidates(field, number, overlay)
        ]
        on = {"from": self.members.alias, "localField": "g", "foreignField": "g"}
        stages: list[Stage] = [
            literal_documents([raw.document({b"g": b"\x03" + key}) for key in groups.keys]),
            *(
                {"$lookup": {**on, "pipeline": inner, "as": f"c{index}"}}
                for index, inner in enumerate(finding)
            ),
            {"$project": {"d": {"$setUnion": [f"$c{index}" for index in range(len(finding))]}}},
            {"$unwind": "$d"},
            DOCUMENTS,
            *with_changed(overlay, groups.on("g")),
            *self.of_candidates,
        ]
        found = map(raw.fields, await step.read(Query(None, stages, overlaid=True)))
        by_value = {raw.wrap(group[b"_id"]): group for group in found}
        return {key: by_value[value] for value, key in (await group_keys(step, by_value)).items()}


class _Share(NamedTuple):
    """The entries with one spelling of a group's value that left it (-1) or came to it (1)."""

    sign: int
    spelling: bytes
    entries: list[Entry]
    terms: list[Iterable[Any]]
    """Each entry's `t`."""

    def by_sum(self) -> tuple[int, Iterable[Sequence[Any]]]:
        """How many documents the entries stand for, and the terms of each sum."""
        entries, terms = self.entries, self.terms
        if b"n" not in entries[0]:
            return len(entries), zip(*terms, strict=True)
        if len(entries) == 1:
            return documents_in(entries[0]), terms[0]
        return sum(map(documents_in, entries)), [list(chain(*parts)) for parts in zip(*terms, strict=True)]


def _id_of_value(key: bytes, slot: int, value: bytes) -> bytes:
    return raw.wrap(binary(b"%b%d/%b" % (key, slot, value)))
