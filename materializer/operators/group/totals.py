"""Keeping the table `groups`: adjusting it in a step, and the stages by which a build makes it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from materializer.operators.base.context import Batches, Context
from materializer.operators.base.operator import Entry, Summary
from materializer.operators.base.tables import Table
from materializer.operators.group.distinct import Distinct
from materializer.operators.group.keys import has_one_type
from materializer.operators.group.stored import Adding, Group, decoded
from materializer.operators.group.sums import (
    failing_for,
    integer_accumulators,
)
from materializer.pipeline.expressions import is_object
from materializer.pipeline.stages import Pipeline
from storage.values import raw
from storage.values.raw import Encoded, Key

_TERMS_IN_A_PART = 400_000
"""Each takes at most 24 bytes."""


@dataclass(frozen=True)
class Totals:
    """Keeps the table in a step, and says how a build makes it."""

    table: Table
    members: Table | None
    adding: Adding
    key: Any
    """The `_id` of the `$group`, whose shape tells how its values can be encoded."""
    is_collated: bool

    async def absorb(self, context: Context, left: Sequence[Entry], came: Sequence[Entry]) -> list[Key]:
        """Adjust the groups of these members or parts, and give their keys."""
        signed = [
            (raw.inner_wrapped(entry[b"group"]), entry, sign)
            for sign, side in ((-1, left), (1, came))
            for entry in side
        ]
        values = {value for value, _, _ in signed}
        found = await context.get(self.table, set(map(raw.canonical, values)))
        classes = await context.classes({*values, *found})
        stored = {classes[id_]: document for id_, document in found.items()}
        changed = [(classes[value], entry, sign) for value, entry, sign in signed]
        groups = self._groups(dict.fromkeys(key for key, _, _ in changed), stored)
        for (key, entry, sign), terms in zip(changed, decoded((*left, *came), b"terms"), strict=True):
            groups[key].add(entry, terms, sign)
        for each in self._sets:
            assert self.members is not None
            name = each.field.encode()
            before = {key: group.row[name] for key, group in groups.items() if group.row.get(name)}
            for key, value in (await each.adjusted(context, self.members, changed, before)).items():
                groups[key].row[name] = value
        for key, group in groups.items():
            context.pending.put(self.table, group.document(), stored.get(key))
        return list(groups)

    @property
    def summary(self) -> Summary:
        group = {"_id": "$group", **self._accumulators(keeps_others=False)}
        group |= {each.member_field: each.accumulator() for each in self._sets}
        key: Any = "$_id.k"
        if encoding := self._encoding(self.key, "$group.k", failing_for("$$it")):
            one_value = {"$let": {"vars": {}, "in": encoding}}  # an accumulator takes no bare array
            group |= {"least": {"$min": one_value}, "greatest": {"$max": one_value}}
            key = {"$cond": [{"$eq": ["$least", "$greatest"]}, key, failing_for("$_id")]}
        row = {"_id": key, **{each.field: each.on_the_server() for each in self.adding.accumulators}}
        stages: Pipeline = [
            {"$group": group},
            {
                "$replaceWith": {
                    "id": "$_id",
                    "row": row,
                    "count": "$count",
                    "sums": self.adding.sums_on_the_server(),
                }
            },
        ]
        return Summary(self.table, stages, self._parts_with_sets, self._merged)

    def parts(self, members: int = 0) -> Pipeline:
        """Stages that turn members into *parts*: few entries that each stand for `count` members of a group.

        Given the number of members, they spread large groups so that no array gets too long for the server.
        """
        size, slots = _TERMS_IN_A_PART // max(1, self.adding.terms), range(self.adding.terms)
        # A document nested in this `_id` would take so much memory that the server spills far sooner.
        by = {"k": "$group.k", "encoding": self._encoding(self.key, "$group.k", {"$rand": {}})}
        if (spread := members // _TERMS_IN_A_PART // 4) > 1 and self.adding.terms:
            by["part"] = {"$floor": {"$multiply": [{"$rand": {}}, spread]}}

        # As in a step, the encoding of the first document is the one that the group shows.
        first = f"${self.members.id_field if self.members else '_id'}"

        def once(field: str) -> Any:
            return {"$cond": ["$from", 0, field]}

        sums = [
            {
                **{name: once(f"${name}{slot}") for name in ("int", "long", "whole")},
                "others": {"$slice": [f"$others{slot}", "$from", size]},
            }
            for slot in slots
        ]
        longest = {"$max": [1, *({"$size": f"$others{slot}"} for slot in slots)]}
        return [
            {"$group": {"_id": by, "order": {"$min": {"k": first}}, **self._accumulators(keeps_others=True)}},
            {"$set": {"from": {"$range": [0, longest, size]}}},
            {"$unwind": "$from"},
            {
                "$replaceWith": {
                    "group": {"k": "$_id.k"},
                    "order": "$order",
                    "count": once("$count"),
                    "sums": sums,
                }
            },
        ]

    @property
    def _sets(self) -> list[Distinct]:
        return [each for each in self.adding.accumulators if isinstance(each, Distinct)]

    def _groups(self, keys: Iterable[Key], stored: Mapping[Key, Encoded]) -> dict[Key, Group]:
        fields = {key: raw.fields(document) for key, document in stored.items()}
        sums = dict(zip(fields, decoded(fields.values(), b"sums"), strict=True))
        return {key: Group(self.adding, fields.get(key), sums.get(key)) for key in keys}

    def _accumulators(self, *, keeps_others: bool) -> dict[str, Any]:
        accumulators = {"count": {"$sum": 1}}
        for slot in range(self.adding.terms):
            accumulators |= integer_accumulators(slot, keeps_others=keeps_others)
        return accumulators

    def _encoding(self, key: Any, value: str, if_unknown: Any) -> Any:
        """An expression that differs between values that are equal but encoded differently."""
        if is_object(key):
            return [self._encoding(part, f"{value}.{name}", if_unknown) for name, part in key.items()]
        if key is None or (has_one_type(key) and not self.is_collated):
            return None
        text: Any = {"$toString": "$$it"}
        text = {"$toHashedIndexKey": text} if self.is_collated else text
        # NaNs have one text, whatever their bits.
        number = {"$cond": [{"$eq": ["$$it", math.nan]}, if_unknown, ["$$type", text]]}
        cases = [
            (["object", "array", "javascriptWithScope"], if_unknown),
            (["double", "decimal"], number),
            *[(["string", "symbol"], ["$$type", {"$toHashedIndexKey": "$$it"}])] * self.is_collated,
        ]
        branches = [{"case": {"$in": ["$$type", kinds]}, "then": then} for kinds, then in cases]
        by_type = {"$switch": {"branches": branches, "default": "$$type"}}
        return {"$let": {"vars": {"it": value, "type": {"$type": value}}, "in": by_type}}

    def _parts_with_sets(self, members: int) -> Pipeline:
        """Each set of a group comes as one more part, in its `row`."""
        table = self.members and self.members.alias
        sets = ({"$unionWith": {"coll": table, "pipeline": each.of_any_size()}} for each in self._sets)
        return [*self.parts(members), *sets]

    async def _merged(self, batches: Batches) -> Batches:
        group = Group(self.adding)
        async for batch in batches:
            done = []
            for part in map(raw.fields, batch):
                if raw.integer(part[b"number"]) == 1:
                    done.append(group)
                    group = Group(self.adding)
                if b"row" in part:
                    group.row |= raw.fields(raw.inner(part[b"row"]))
                else:
                    group.add(part, {}, 1)
            yield self._documents(done)
        yield self._documents([group])

    def _documents(self, groups: Iterable[Group]) -> list[Encoded]:
        return [document for group in groups if (document := group.document())]
