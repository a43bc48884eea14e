"""Pure: from a definition and facts about collections to a plan, with its reason."""

from materializer.planner.choose import make_plan
from materializer.planner.plan import Facts, Group, Input, Join, Plan

__all__ = ["Facts", "Group", "Input", "Join", "Plan", "make_plan"]
