"""Pure: from a definition and facts about collections to a graph of operators."""

from materializer.pipeline.facts import Facts
from materializer.plan.dating import Dating
from materializer.plan.owned import Owned
from materializer.plan.plan import FAILURES, Input, Plan, PlanFallbacks, Setting
from materializer.plan.planning import make_plan
from materializer.plan.printing import printed

__all__ = [
    "FAILURES",
    "Dating",
    "Facts",
    "Input",
    "Owned",
    "Plan",
    "PlanFallbacks",
    "Setting",
    "make_plan",
    "printed",
]
