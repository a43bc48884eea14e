"""What a view with a source database cannot do with the rows of other views."""

from collections.abc import Mapping

from materializer.errors import ViewError
from materializer.pipeline.facts import Facts
from materializer.pipeline.stages import collections_in
from materializer.plan.plan import Plan
from materializer.views.definition import Definition


def refuse_ambiguous(view: Definition, facts: Mapping[str, Facts]) -> None:
    if name := min((name for name, each in facts.items() if each.is_ambiguous), default=None):
        raise ambiguous(view, name)


def ambiguous(view: Definition, name: str) -> ViewError:
    return ViewError(
        f"The name {name!r} is ambiguous: it is a view's target, and also in use in the source database "
        f"{view.source_database!r}.",
        "Give that view another `target`.",
        code="refused",
    )


def refuse_spanning(view: Definition, plan: Plan) -> None:
    """No command reads two databases. Late documents are looked for with the stages as they were written."""
    as_written = [collections_in([stage]) for stage in plan.as_written] if view.freeze else []
    for names in filter(plan.spans_databases, [*plan.read_in_one_command, *as_written]):
        own, other = (
            min(name for name in names if (name in plan.databases) is side) for side in (False, True)
        )
        raise ViewError(
            f"The pipeline can only run with the view {own!r} and the collection {other!r} in one command, "
            "and they are in two databases.",
            f"Declare a view that copies {other!r}, with an empty pipeline, and read that in its place.",
            code="refused",
        )
