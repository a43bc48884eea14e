"""What an operator asks the server for."""

from collections.abc import Sequence
from typing import NamedTuple

from materializer.operators.base.tables import Collation
from materializer.pipeline.stages import Pipeline, Stage
from storage.values import raw
from storage.values.raw import Encoded

HORIZON = "materializer_horizon"
"""A variable of every query in a view with frozen rows: the date before which all rows are frozen."""
IS_HELD = "materializer_horizon_is_held"
"""Another such variable: whether a stopped partition keeps the horizon from moving."""
ODD_VALUE = "materializer_joins_no_"
"""In the error of a query that has met a value which only a plain join can take."""


class Query(NamedTuple):
    """A pipeline on a source at the step's cut, on a table, or on `documents`."""

    collection: str | None
    stages: Pipeline = ()
    later: Pipeline = ()
    """Row-local stages. The engine may run them in further commands, as when they join a table."""
    documents: Sequence[Encoded] = ()
    overlaid: bool = False
    """Whether `stages` allow for the step's uncommitted writes to tables. If not, those commit first."""
    collation: Collation | None = None
    """The collation for `stages`, if they use an index that may not have the view's."""

    @property
    def reads(self) -> bool:
        """Whether it needs the server. If not, its output is its `documents`."""
        return bool(self.collection or self.stages or self.later)

    def then(self, stages: Pipeline) -> "Query":
        return self._replace(later=[*self.later, *stages]) if stages else self


def literal_documents(documents: Sequence[Encoded]) -> Stage:
    return {"$documents": {"$literal": list(map(raw.sendable, documents))}}
