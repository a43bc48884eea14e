"""A join's equality as one value on each side, so that tables can be keyed by it.

`localField` joins arrays by their elements, and has rules of its own for a few other types. The expressions
here fail on such a value, with `ODD_VALUE` in the message, and the view is then planned with plain joins.
"""

from typing import Any, NamedTuple

from materializer.operators.base.draft import Draft
from materializer.operators.base.queries import ODD_VALUE
from materializer.operators.lookup.stages import sees_whole_document
from materializer.pipeline.analysis.equality import Equality, equality_of, leading_matches
from materializer.pipeline.conditions import conjuncts
from materializer.pipeline.expressions import variables
from materializer.pipeline.stages import Pipeline, Stage, collection_of, must_be_first, name_of, subpipeline
from storage.server.driver import Document


class ExactJoin(NamedTuple):
    collection: str
    equality: Equality
    filters: Pipeline
    """The sub-pipeline's leading filters, without the equality."""
    rest: Pipeline

    @property
    def local(self) -> Document:
        """The fields of a probe, which two documents share exactly if they are joined."""
        return self._probe(self.equality.local.expression, self.equality.local.below)

    @property
    def foreign(self) -> Document:
        return self._probe(self.equality.foreign.expression, self.equality.foreign.below)

    def _probe(self, expression: Any, below: tuple[str, ...]) -> Document:
        value, is_query = (
            ".".join([expression, *below]) if below else expression,
            self.equality.kind == "query",
        )
        odd = ["undefined", *["array", "regex"] * is_query]
        failing = {"$toInt": {"$concat": [ODD_VALUE, {"$type": "$$it"}]}}
        checked = {"$cond": [{"$in": [{"$type": "$$it"}, odd]}, failing, {"$ifNull": ["$$it", None]}]}
        probe = {"value": {"$let": {"vars": {"it": value}, "in": checked}}}
        return probe if is_query else probe | {"is_missing": {"$eq": [{"$type": [value]}, "missing"]}}


def join_to_many(draft: Draft, stage: Stage) -> ExactJoin | None:
    """The join, if it is by one equality on another field than `_id`, and its filters need nothing else."""
    if name_of(stage) != "$lookup" or not draft.turns_joins or draft.trunk or sees_whole_document(stage):
        return None
    collection, equality, inner = collection_of(stage), equality_of(stage), subpipeline(stage)
    if collection is None or equality is None or equality.kind not in ("query", "equal"):
        return None
    paths = [*equality.local.below, *equality.foreign.below]
    if equality.foreign.path == ("_id",) or any(
        not name or name.isdigit() or name[0] == "$" for name in paths
    ):
        return None
    if draft.facts[collection].kind not in ("collection", "missing") or any(map(must_be_first, inner[:1])):
        return None
    matches = leading_matches(inner)
    conditions = [{"$match": each} for match in matches for each in conjuncts(match["$match"])]
    filters = [each for each in conditions if not variables(each)]
    if len(conditions) - len(filters) != (equality.kind == "equal"):
        return None
    return ExactJoin(collection, equality, filters, inner[len(matches) :])
