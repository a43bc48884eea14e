"""TopK: `$limit`, perhaps after `$skip`, in the order of the last `$sort`.

Its plain twin is those stages on all documents; it runs them on the first few of an index. A changed document
costs the limit. It would be wrong if the index ordered two documents otherwise than `$sort` does.

The table `ranked` has its input as members, each with its place in the order:

    {"_id": {"k": 17}, "document": {"n": 9}, "sort": {"field0": 9}, "rank": {"unsure": False, "value0": 9}}
"""

from dataclasses import dataclass, replace
from typing import Any

from materializer.operators.base.context import Pending
from materializer.operators.base.description import Description, WantedIndex
from materializer.operators.base.draft import Draft
from materializer.operators.base.keys import Selection
from materializer.operators.base.members import DOCUMENTS, in_order, member, only_key, with_changed
from materializer.operators.base.node import Node
from materializer.operators.base.operator import Head, Inlet
from materializer.operators.base.queries import Query
from materializer.operators.base.ranking import Ranking, can_index, count_of
from materializer.operators.base.tables import Table
from materializer.operators.whole import Whole
from materializer.pipeline.analysis.fields import fields_needed
from materializer.pipeline.stages import Pipeline, name_of, parts

_RANK = "rank"


@dataclass(eq=False, kw_only=True)
class TopK(Head):
    table: Table
    ranking: Ranking
    count: int
    stages: Pipeline

    def queries(self, selection: Selection, pending: Pending) -> list[Query]:
        overlay = pending.overlay(self.table)
        first, *others = self.ranking.candidates(self.table, _RANK, self.count, overlay)
        more = [{"$unionWith": {"coll": self.table.alias, "pipeline": other}} for other in others]
        stages = [*first, *more, *with_changed(overlay, {}), *self.stages]
        return [Query(self.table.alias, stages, overlaid=True)]


def lower(draft: Draft, stages: Pipeline) -> int:
    own = stages[: 2 if name_of(stages[0]) == "$skip" else 1]
    counts, order = [count_of(parts(stage)[1]) for stage in own], draft.open.order
    if (
        name_of(own[-1]) != "$limit"
        or not can_index(order)
        or not all(n is not None and n >= 0 for n in counts)
    ):
        return 0
    count = sum(filter(None, counts))
    equal = None if draft.must_copy({draft.source}) else _equal_fields(draft)
    if equal is not None and draft.facts[draft.source].orders(order, equal):
        whole, watches = [*draft.open.stages, *own], draft.open.head.watches
        draft.open = Node(
            Whole(description=_described(count), collection=draft.source, stages=whole, watches=watches)
        )
    else:
        head, inlet = ranked(draft, count, [*own, DOCUMENTS])
        if equal is not None:
            keys = {**dict.fromkeys(equal, 1), **order}
            head.description.wanted_indexes.append(
                WantedIndex(draft.source, keys, f"to save the table {head.table.name}")
            )
        draft.follow(head, replace(inlet, reads=fields_needed(stages)))
    return len(own)


def ranked(draft: Draft, count: int, stages: Pipeline) -> tuple[TopK, Inlet]:
    """A head that runs the stages on at least the first `count` members of the open node, and its inlet."""
    order = draft.open.order
    ranking = Ranking.of_input(order)
    table = draft.entries("ranked", "its input, in order")
    table.indexes.append(draft.index(ranking.index(table, _RANK)))
    head = TopK(
        description=_described(count),
        table=table,
        tables=[table],
        ranking=ranking,
        count=count,
        stages=[in_order(table, order), *stages],
    )
    return head, Inlet(table, {**member(order), _RANK: ranking.entry()}, only_key, is_ordered=True)


def _described(count: int) -> Description:
    reason = "only the first documents of an index are read"
    return Description(f"TopK {count}", "one", "the limit", "staged", reason)


def _equal_fields(draft: Draft) -> list[str] | None:
    """The fields that must each have one value, if that and a `$sort` is all that the source goes through."""
    *matches, sort = draft.open.stages or [{"": None}]
    if not draft.is_on_source or name_of(sort) != "$sort":
        return None
    if any(name_of(stage) != "$match" for stage in matches):
        return None
    conditions = {name: value for stage in matches for name, value in stage["$match"].items()}
    are_plain = all(name[:1] != "$" and not _is_condition(value) for name, value in conditions.items())
    return list(conditions) if are_plain and not conditions.keys() & sort["$sort"].keys() else None


def _is_condition(value: Any) -> bool:
    return value is None or isinstance(value, dict | list) or hasattr(value, "pattern")
