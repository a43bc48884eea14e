"""How a step tells its worker that it has to be made differently."""

from typing import Any

from materializer.causes import Cause
from materializer.views.failure import Failure


class Rebuild(Exception):
    """Every key of a node with no table is dirty, so what it gave before cannot be taken out again."""

    def __init__(self, cause: Cause) -> None:
        super().__init__(cause)
        self.cause = cause


class Replan(Exception):
    """The plan does not fit the data. `learnt` has the fields of `PlanFallbacks` that give one that does."""

    def __init__(self, **learnt: Any) -> None:
        super().__init__(learnt)
        self.learnt = learnt


class StepTooLarge(Exception):
    """What had to commit at once was too much. The pace is lower now, so the next try is smaller."""


class Withheld(Exception):
    """The rows are right, but cannot commit at once with those of the views that are `together` with them."""


class Refused(Exception):
    """The server would not evaluate some keys. The step's own state is whole, so it can try other keys."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


class BadData(Exception):
    """An error of the view, traced to one document, group or row."""

    def __init__(self, failure: Failure, error: Exception) -> None:
        super().__init__(failure.cause)
        self.failure, self.error = failure, error
