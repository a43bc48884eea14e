"""How a run finds the rows to write and remove. One file a strategy."""

from collections.abc import Awaitable, Callable

from materializer.planner.plan import Strategy
from materializer.strategies import delta, regroup, rerun, rows, staged
from materializer.strategies.run import Run

ADVANCE: dict[Strategy, Callable[[Run], Awaitable[None]]] = {
    "rerun": rerun.advance,
    "rows": rows.advance,
    "regroup": regroup.advance,
    "delta": delta.advance,
    "staged": staged.advance,
}
