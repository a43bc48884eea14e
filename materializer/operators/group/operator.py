"""Accumulate: a `$group` whose accumulators add up or rank. Its plain twin is the stage on all documents."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from materializer.operators.base.context import Context, Pending
from materializer.operators.base.keys import Keys, Selection
from materializer.operators.base.members import groups_of_members, matching, unchanged, with_changed
from materializer.operators.base.operator import Dirtied, Entry, Head
from materializer.operators.base.queries import Query
from materializer.operators.group.ranks import Ranks
from materializer.operators.group.totals import Totals
from materializer.pipeline.stages import Pipeline, Stage
from storage.values import raw

_ROWS: Stage = {"$replaceWith": "$row"}


@dataclass(eq=False, kw_only=True)
class Accumulate(Head):
    """Gives the groups of a `$group` from their stored totals, their best-ranked members, or both."""

    key_expression: Any = "$_id"
    repeats_keys: bool = False
    totals: Totals | None
    ranks: Ranks | None
    fields: Sequence[str]
    """The fields of a group, in their order."""

    async def absorb(self, context: Context, left: Sequence[Entry], came: Sequence[Entry]) -> Dirtied:
        return await (self.totals.absorb if self.totals else groups_of_members)(context, left, came)

    def queries(self, selection: Selection, pending: Pending) -> list[Query]:
        if self.ranks is None:
            assert self.totals is not None
            return _of_totals(self.totals, selection, pending)
        ranked = self.ranks.query(selection, pending)
        if self.totals is None:
            return [ranked]
        table, stored = self.totals.table, selection
        if isinstance(selection, Keys):
            written = pending.written(table, selection.keys)
            stored = Keys([key for key in selection.keys if key not in written])
        overlay = pending.overlay(table)
        totals = [
            {"$match": stored.on("id")},
            *unchanged(overlay),
            *with_changed(overlay, selection.on("id")),
        ]
        # The totals come last, so that their encoding of the key is the one that stays.
        merging: Pipeline = [
            {"$unionWith": {"coll": table.alias, "pipeline": [*totals, _ROWS]}},
            {"$group": {"_id": ["$_id"], "row": {"$mergeObjects": "$$ROOT"}}},
            {"$replaceWith": {name: f"$row.{name}" for name in self.fields}},
        ]
        return [ranked._replace(stages=[*ranked.stages, *merging])]


def _of_totals(totals: Totals, selection: Selection, pending: Pending) -> list[Query]:
    """The groups that the step has just adjusted need no read."""
    table = totals.table
    if not isinstance(selection, Keys) or totals.is_collated:
        return [Query(table.alias, [*matching(table, selection.on("id"), pending), _ROWS], overlaid=True)]
    written = pending.written(table, selection.keys)
    rows = [raw.inner(raw.field(group, b"row")) for group in written.values() if group]
    others = Keys([key for key in selection.keys if key not in written])
    read = [Query(table.alias, [{"$match": others.on("id")}, _ROWS], overlaid=True)] if others.keys else []
    return [Query(None, documents=rows), *read]
