"""Sorting a `$group`'s accumulators into those that add up and those that rank. Any other rules this out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from materializer.operators.base.description import Description
from materializer.operators.base.draft import Draft
from materializer.operators.base.key_spaces import StoredKeys
from materializer.operators.base.members import member
from materializer.operators.base.operator import Inlet
from materializer.operators.base.ranking import Ranking, can_index, count_of
from materializer.operators.base.tables import Table
from materializer.operators.group.distinct import Distinct
from materializer.operators.group.keys import group_value
from materializer.operators.group.operator import Accumulate
from materializer.operators.group.ranks import Ranked, Ranks
from materializer.operators.group.stored import Adding
from materializer.operators.group.sums import Average, Constant, Total, is_constant, term_name
from materializer.operators.group.totals import Totals
from materializer.pipeline.analysis.fields import fields_needed
from materializer.pipeline.analysis.origin import keeps
from materializer.pipeline.expressions import WHOLE, references
from materializer.pipeline.stages import Pipeline, Stage, kind_of, name_of
from materializer.pipeline.tags import untagged
from storage.server.driver import Document
from storage.values import raw

_Item = TypeVar("_Item")
_MOST_INDEXES = 20
"""Each ranking and each set is an index of the members, which every write has to keep."""
_ENDS = {"$min": 1, "$max": -1, "$first": 1, "$last": -1, "$top": 1, "$bottom": -1}


@dataclass
class _Slots(Generic[_Item]):
    """Distinct items, each with its place. They are compared as BSON, since Python holds 1 equal to 1.0."""

    items: list[_Item] = field(default_factory=list)
    _places: dict[bytes, int] = field(default_factory=dict)

    def place_of(self, item: _Item) -> int:
        encoded = raw.tagged(vars(item) if isinstance(item, Ranking) else item)
        if encoded not in self._places:
            self._places[encoded] = len(self.items)
            self.items.append(item)
        return self._places[encoded]


@dataclass
class _Accumulators:
    """Those of one `$group` by kind, with what they need of each member."""

    order: Mapping[str, Any]
    adding: list[Constant | Total | Distinct] = field(default_factory=list)
    ranking: list[Ranked] = field(default_factory=list)
    terms: _Slots[Any] = field(default_factory=_Slots)
    values: _Slots[Any] = field(default_factory=_Slots)
    rankings: _Slots[Ranking] = field(default_factory=_Slots)
    needs_order: bool = False

    def add(self, name: str, accumulator: Any, read_as: Any) -> bool:
        """False if it needs its whole group. `read_as` is what the next stage replaces the field with."""
        if not isinstance(accumulator, dict) or len(accumulator) != 1:
            return False
        [(operator, argument)] = untagged(accumulator).items()
        if isinstance(argument, list):
            return False
        if operator == "$count" or (operator == "$sum" and is_constant(argument)):
            self.adding.append(Constant(name, 1 if operator == "$count" else argument))
        elif operator in ("$sum", "$avg"):
            self.adding.append(
                (Total if operator == "$sum" else Average)(name, self.terms.place_of(argument))
            )
        elif operator == "$addToSet":
            member_field = f"distinct{self.values.place_of(argument)}"
            self.adding.append(Distinct(name, member_field, is_counted=read_as == {"$size": f"${name}"}))
        elif needed := self._members_needed(name, operator, argument, read_as):
            ranking, number = needed
            member_field = f"rank{self.rankings.place_of(ranking)}"
            self.ranking.append(Ranked(name, accumulator, ranking, member_field, number))
        else:
            return False
        return True

    def entry(self, key: Any) -> Document:
        """The fields of a member."""
        entry: Document = {"group": {"k": untagged(group_value(key))}}
        if self.terms.items:
            entry["terms"] = {term_name(slot): term for slot, term in enumerate(self.terms.items)}
        entry |= {f"distinct{slot}": {"k": value} for slot, value in enumerate(self.values.items)}
        if self.ranking:
            entry |= member(self.order if self.needs_order else {})
        return entry | {f"rank{slot}": ranking.entry() for slot, ranking in enumerate(self.rankings.items)}

    def indexes(self, members: Table) -> list[list[tuple[str, int]]]:
        of_sets = [[(f"distinct{slot}", 1)] for slot in range(len(self.values.items))]
        of_ranks = [each.index(members, f"rank{slot}") for slot, each in enumerate(self.rankings.items)]
        return [[("group", 1), *keys] for keys in (*of_sets, *of_ranks)]

    def _members_needed(
        self, name: str, operator: str, argument: Any, read_as: Any
    ) -> tuple[Ranking, int] | None:
        if operator == "$push":
            field, count = _sliced(read_as)
            is_there: Document = {"$ne": [{"$type": [argument]}, "missing"]}
            return (self._input(is_there), count) if field == f"${name}" and count else None
        kind, count = operator.removesuffix("N"), 1
        if kind != operator:
            count = (count_of(argument.get("n")) or 0) if isinstance(argument, dict) else 0
        if kind not in _ENDS or count <= 0 or not can_index(self.order):
            return None
        if kind in ("$first", "$last"):
            ranking = self._input(True)
        elif kind in ("$min", "$max"):
            value = argument if kind == operator else argument.get("input")
            is_there = {"$not": {"$in": [{"$type": [value]}, ["missing", "null", "undefined"]]}}
            ranking = Ranking((({"k": value}, 1),), is_there, may_have_arrays=False)
        elif isinstance(argument, dict) and can_index(argument.get("sortBy")):
            ranking = Ranking.of_fields(argument["sortBy"])
        else:
            return None
        return ranking, _ENDS[kind] * count

    def _input(self, takes_part: Any) -> Ranking:
        self.needs_order = True
        return Ranking.of_input(self.order, takes_part)


def lower(draft: Draft, stages: Pipeline) -> int:
    if name_of(stages[0]) != "$group":
        return 0
    found = _Accumulators(draft.open.order)
    next_set = stages[1].get("$set", {}) if len(stages) > 1 else {}
    written = {name: accumulator for name, accumulator in stages[0]["$group"].items() if name != "_id"}
    # A field that is kept only in part must not be read by another field of the stage that cuts it down.
    read_elsewhere = {path[:1] for name, value in next_set.items() for path in references(value) - {(name,)}}
    read_as = {name: value for name, value in next_set.items() if not {WHOLE, (name,)} & read_elsewhere}
    if not all(found.add(name, accumulator, read_as.get(name)) for name, accumulator in written.items()):
        return 0
    if len(found.rankings.items) + len(found.values.items) > _MOST_INDEXES or not can_index(found.order):
        return 0
    _follow(draft, stages[0], found)
    counted = {each.field for each in found.adding if isinstance(each, Distinct) and each.is_counted}
    rest = {name: value for name, value in next_set.items() if name not in counted}
    if counted and rest:
        draft.open.stages.append({"$set": rest})
    return 1 + bool(counted)


def _follow(draft: Draft, stage: Stage, found: _Accumulators) -> None:
    spec, node = stage["$group"], draft.open
    # Where nothing else needs a table, the snapshot at the previous cut gives what has left a sum.
    is_bare = draft.is_on_source and not (draft.tables or found.values.items or found.ranking)
    members = None if is_bare and not draft.stores_old_values else draft.entries("members", "its input")
    totals = ranks = None
    if members is not None:
        members.indexes += map(draft.index, found.indexes(members))
    if members is not None and found.ranking:
        has_stored_ids = bool(node.head.scans) and not node.head.repeats_keys and keeps(node.stages, ("_id",))
        has_stored_ids &= not any(kind_of(each).multiplies for each in node.stages)
        ranks = Ranks(
            found.ranking, spec["_id"], members, found.order if found.needs_order else {}, has_stored_ids
        )
    # Under a collation a group's text is its row's key, so it must not follow the first-ranked member.
    if found.adding or ranks is None or draft.is_collated:
        groups = draft.table(
            "groups",
            "the sums of each group",
            draft.index([("id", 1)]),
        )
        groups.id_field, groups.id_collation = "id", draft.collation
        adding = Adding(found.adding, len(found.terms.items))
        totals = Totals(groups, members, adding, spec["_id"], draft.is_collated)
        keys = StoredKeys(groups, "id", draft.collation)
    else:
        keys = StoredKeys(ranks.members, "group", draft.collation)
    head = Accumulate(
        description=Description(
            "Accumulate",
            "group",
            "the changed documents, whatever the size of their groups",
            "delta",
            "$group is adjusted by the changed documents alone",
        ),
        keys=keys,
        groups_by=stage,
        tables=[table for table in (members, totals and totals.table) if table],
        totals=totals,
        ranks=ranks,
        fields=["_id", *(name for name in spec if name != "_id")],
    )
    inlet = Inlet(
        members,
        found.entry(spec["_id"]) | ({} if members else {"_id": "$_id"}),
        head.absorb,
        fields_needed([{"$group": spec}]),
        found.needs_order,
        combining=[*totals.parts(), {"$sort": {"order": 1}}] if totals and members is None else (),
        summary=totals.summary if totals else None,
    )
    draft.follow(head, inlet)


def _sliced(expression: Any) -> tuple[Any, int | None]:
    """The array and the count, if the expression is a `$slice` of those two."""
    arguments = expression.get("$slice") if isinstance(expression, dict) else None
    return (
        (arguments[0], count_of(arguments[1]))
        if isinstance(arguments, list) and len(arguments) == 2
        else (0, 0)
    )
