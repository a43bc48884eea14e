"""Choosing between steps and a build, when one change reaches much of a view."""

from materializer.engine.context import StepContext
from materializer.engine.limits import StepLimits
from materializer.engine.state import ViewState

_WORTH_A_BUILD = 20_000
"""The fewest documents for which a build saves more than making its collections costs."""
_STEP_COST = 3
"""Taking a document through a table in steps costs about as much as the server takes to build so many."""


async def is_cheaper_to_build(context: StepContext, state: ViewState, limits: StepLimits) -> bool:
    """Whether the server would make all tables anew sooner than steps would bring them up to date.

    The rows count on neither side, since those that differ are written in the same way after both.
    """
    nodes, reached = context.plan.nodes, 0
    if context.horizon or context.plan.periodic or not limits.may_build:
        return False
    if any(read.reruns for read in context.plan.inputs.values()):  # each write would make collections
        return False
    for node, dirty in zip(nodes, state.dirty, strict=True):
        if node.edges:
            reached += await node.head.keys.size(context, limits.largest) if dirty.is_all else len(dirty.keys)
    if reached < _WORTH_A_BUILD:
        return False
    bound = reached * _STEP_COST
    return sum([await node.head.keys.size(context, bound) for node in nodes if node.head.watches]) < bound
