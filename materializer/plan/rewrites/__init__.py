"""Rewrites that keep a pipeline's meaning, or fix an order that the server leaves open. Each has a file."""

from materializer.plan.rewrites.bookkeeping import without_bookkeeping
from materializer.plan.rewrites.constant_fills import spell_out_fills
from materializer.plan.rewrites.guards_first import guards_first
from materializer.plan.rewrites.inline import inline
from materializer.plan.rewrites.joined_totals import group_joined_totals
from materializer.plan.rewrites.partial_reads import hoist_partial_reads
from materializer.plan.rewrites.per_partition import Lifting
from materializer.plan.rewrites.plain_variables import name_clock, name_current, name_literals
from materializer.plan.rewrites.spelled_groups import spell_out_groups
from materializer.plan.rewrites.stable_arrays import stabilise_arrays
from materializer.plan.rewrites.stable_order import stabilise_order
from materializer.plan.rewrites.stored_order import order_joins, order_sources
from materializer.plan.rewrites.without_frozen import leave_out_frozen

__all__ = [
    "Lifting",
    "group_joined_totals",
    "guards_first",
    "hoist_partial_reads",
    "inline",
    "leave_out_frozen",
    "name_clock",
    "name_current",
    "name_literals",
    "order_joins",
    "order_sources",
    "spell_out_fills",
    "spell_out_groups",
    "stabilise_arrays",
    "stabilise_order",
    "without_bookkeeping",
]
