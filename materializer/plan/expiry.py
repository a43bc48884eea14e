"""What TTL indexes mean for a view: how long its documents last, and that totals will shrink with them."""

import math
from collections.abc import Iterable, Iterator

from materializer.durations import spelled
from materializer.pipeline.facts import Facts
from materializer.pipeline.stages import Pipeline, name_of
from materializer.plan.dating import Dating
from materializer.views.definition import Definition


def shortest_life(dated_by: Iterable[Facts], inputs: Iterable[Facts], dating: Dating | None) -> float | None:
    """Give how long documents outlast their row's date, or None with no TTL index or one by expiry date."""
    if all(each.expires_after is None for each in dated_by):
        return None
    life = min((each.expires_after for each in inputs if each.expires_after is not None), default=0)
    return max(life - (dating.lead if dating else 0), 1) if life else None


def expiry_warnings(view: Definition, source: str, facts: Facts, pipeline: Pipeline) -> Iterator[str]:
    life = facts.expires_after
    if view.freeze or life is None or life == math.inf or "$group" not in map(name_of, pipeline):
        return
    expire = f"The documents of {source!r} expire" + (f" after {spelled(life)}" if life else "")
    yield (
        f"{expire}, and the view's rows will shrink with them. To keep old rows, set `freeze` to the "
        'date in each row and a shorter time, as in {field: "_id.day", after: "3d"}.'
    )
