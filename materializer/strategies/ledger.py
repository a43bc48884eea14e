"""The state of an additive group, and how the documents that left and came change it.

A state is `group` (what `$group` gives), `count` (of its documents) and `sums`. The server gives the
same shape for any set of documents, so the state of a new group is just what the server gave.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from bson import Decimal128

from materializer.pipeline.expressions import field_path
from materializer.pipeline.stages import Pipeline, Stage
from materializer.planner import Group
from materializer.strategies.state import digest
from materializer.strategies.sums import KINDS, InDoubt, Sum, accumulators
from materializer.targets.diff import Drift
from storage.driver import Document, pack_id


class Entry(NamedTuple):
    """One group's share of a run: the states of the documents that `left`, and of those that `came`."""

    left: list[Document]
    came: list[Document]

    @property
    def key(self) -> Any:
        return (self.left or self.came)[0]["group"]["_id"]


class Ledger:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._counts: dict[str, int] = {}
        self._sums: dict[str, tuple[str, int]] = {}
        self.extremes: dict[str, str] = {}
        terms: dict[bytes, Any] = {}
        self._accumulators = {
            name: next(iter(spec.items())) for name, spec in group.spec.items() if name != "_id"
        }
        for name, (operator, argument) in self._accumulators.items():
            if operator == "$count" or (
                operator == "$sum" and type(argument) is int and abs(argument) < 2**16
            ):
                self._counts[name] = 1 if operator == "$count" else argument
            elif operator in ("$sum", "$avg"):
                terms.setdefault(pack_id(argument), argument)
                self._sums[name] = (operator, list(terms).index(pack_id(argument)))
            else:
                self.extremes[name] = operator
        self._terms = list(terms.values())

    def sample(self) -> Stage:
        """In place of the `$group`: one document with the types of each summed term."""
        types = {f"t{index}": {"$addToSet": {"$type": term}} for index, term in enumerate(self._terms)}
        return {"$group": {"_id": None, **types}}

    def stages(self, sample: Document | None = None) -> Pipeline:
        """In place of the `$group`: the state of each group.

        With what `sample` gave, the server needs a fraction of the memory, as it provides only for those
        types. The state of a group with a number of another type is then void, and has no `count`.
        """
        key, terms, given = self._group.spec["_id"], self._terms, dict(self._accumulators)
        once: Pipeline = []
        if any(field_path(term) is None for term in terms):  # each term is used many times
            key, terms, given, once = self._evaluated_once()
        grouped: Document = {"_id": key}
        names: dict[bytes, str] = {}

        def field_for(accumulator: Document) -> str:
            name = names.setdefault(pack_id(accumulator), f"a{len(names)}")
            grouped[name] = accumulator
            return f"${name}"

        count: Any = field_for({"$sum": 1})
        group = {"_id": "$_id"}
        for name, (operator, argument) in given.items():
            group[name] = count if operator == "$count" else field_for({operator: argument})
        sums = []
        for index, term in enumerate(terms):
            kinds = [kind for kind in KINDS if sample and kind in sample[f"t{index}"]] or KINDS
            sums.append([field_for(part) if part else 0 for part in accumulators(term, kinds)])
        order: Pipeline = []
        if sample:
            order = [{"$sort": {"_id": 1}}]  # so that rows are inserted, and looked up, in index order
            count = {"$cond": [{"$in": [math.nan, [parts[0] for parts in sums]]}, "$$REMOVE", count]}
        state = {"group": group, "count": count, "sums": sums}
        return [*once, {"$group": grouped}, *order, {"$replaceWith": state}]

    def adjusted(self, old: Document | None, entry: Entry) -> Document | None:
        """The new state, or None for an empty group. Its extremes are still to be settled."""
        had = old["count"] if old else 0
        stayed = had - sum(part["count"] for part in entry.left)
        if stayed < 0:
            raise Drift("more documents left a group than it had")
        kept = [old] if old and stayed else []
        left = entry.left if stayed else []
        if not kept and len(entry.came) <= 1:
            return next(iter(entry.came), None)
        if left and not entry.came and _has_decimal(entry.key):
            raise InDoubt  # the key as stored may be that of a document that left, as 5.0 beside 5
        first, *others = kept + entry.came
        count = stayed + sum(part["count"] for part in entry.came)
        sums = [self._sum(index, first, left, others) for index in range(len(self._terms))]
        group = dict(first["group"])
        if _has_decimal(group["_id"]) and others:
            group["_id"] = others[0]["group"]["_id"]
        group |= {name: count * each for name, each in self._counts.items()}
        group |= {name: sums[index].result(operator) for name, (operator, index) in self._sums.items()}
        return {"group": group, "count": count, "sums": [total.stored() for total in sums]}

    def candidates(self, old: Document | None, entry: Entry, name: str) -> list[Any]:
        """The values among which an extreme is, with the newer first."""
        stays = old is not None and old["count"] > sum(part["count"] for part in entry.left)
        values = [part["group"][name] for part in (*entry.came, *([old] if old and stays else []))]
        return list({digest(value): value for value in reversed(values) if value is not None}.values())

    def settle(self, entry: Entry, name: str, best: Any) -> Any:
        """`best` is the extreme of the candidates; it holds unless it may have left with its document."""
        wanted = digest(best)
        if best is None or any(digest(part["group"][name]) == wanted for part in entry.came):
            return best
        if any(digest(part["group"][name]) == wanted for part in entry.left):
            raise InDoubt
        return best

    def _sum(self, index: int, first: Document, left: Sequence[Document], came: Sequence[Document]) -> Sum:
        total = Sum.of(first["sums"][index])
        for sign, parts in ((-1, left), (1, came)):
            for part in parts:
                change = Sum.of(part["sums"][index])
                if sign < 0 and change.decimals and self._group.spelled:
                    raise InDoubt  # 1.50 + 2 - 1.50 is 2.00, and the server would say 2
                total = total.plus(change, sign)
        return total

    def _evaluated_once(self) -> tuple[Any, list[Any], dict[str, tuple[str, Any]], Pipeline]:
        group = self._group
        values: Document = {f"k{index}": part for index, part in enumerate(group.components)}
        key = {name: f"$k{index}" for index, name in enumerate(group.names)} if group.names else "$k0"
        values |= {f"t{index}": term for index, term in enumerate(self._terms)}
        given = dict(self._accumulators)
        for index, (name, (operator, argument)) in enumerate(self._accumulators.items()):
            if name in self._sums:
                given[name] = (operator, f"$t{self._sums[name][1]}")
            elif name in self.extremes:
                values[f"e{index}"] = argument
                given[name] = (operator, f"$e{index}")
        return key, [f"$t{index}" for index in range(len(self._terms))], given, [{"$replaceWith": values}]


def _has_decimal(value: Any) -> bool:
    if type(value) in (int, str):
        return False
    if isinstance(value, Mapping | list):
        return any(map(_has_decimal, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, Decimal128)
