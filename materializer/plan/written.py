"""What a view means: its pipeline as the user wrote it, on the documents that it is about.

Planning starts from this, and `verify` runs it. Nothing here is for speed.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from materializer.errors import ViewError
from materializer.pipeline.clock import CLOCK_VARIABLES
from materializer.pipeline.confine import confine
from materializer.pipeline.expressions import variables
from materializer.pipeline.facts import Facts
from materializer.pipeline.stages import Pipeline, all_stages, collections_in
from materializer.plan import rewrites
from materializer.views.definition import Definition


class Written(NamedTuple):
    source: str
    """The collection under the view's source."""
    pipeline: Pipeline
    """The stages to run on it, with those of standard views in place of their names."""
    unconfined: set[str]
    """The collections that are read whole, though the view has a partition."""
    bookkeeping: frozenset[str]
    """The top-level fields that only pass through from a storage, and are no part of a row."""


def written(view: Definition, facts: Mapping[str, Facts], scope: dict[str, Any]) -> Written:
    """`scope` is the filter for one partition, or empty."""
    source, pipeline = rewrites.inline(view.source, view.pipeline, facts, view.unpartitioned)
    whole = set(view.unpartitioned)
    # A standard view that is read whole is whole in all that it reads.
    prefix = rewrites.inline(view.source, (), facts, view.unpartitioned)[1] if view.source in whole else []
    hidden = under_standard_views(collections_in(pipeline), facts)
    _refuse_hidden_clock(collections_in(pipeline) | hidden, facts)
    if view.partition_by:
        _refuse_unconfinable(collections_in(pipeline) - whole, facts)
        if view.source in whole:
            raise ViewError(
                f"The source {view.source!r} is in `unpartitioned`, so it cannot be partitioned.",
                "Remove it from that list.",
            )
    if scope:
        own = pipeline[len(prefix) :]
        _refuse_unconfinable(collections_in(own) - whole, facts)
        pipeline = [*prefix, *confine(view.source if view.source in whole else source, own, scope, whole)]
    unconfined = whole | hidden | collections_in(prefix) | ({source} if view.source in whole else set())
    storages = {
        name
        for name in (source, *collections_in(pipeline))
        if any(facts[each].is_storage for each in {name, *under_standard_views({name}, facts)})
    }
    pipeline = rewrites.name_clock(rewrites.name_literals(pipeline))
    pipeline, bookkeeping = rewrites.without_bookkeeping(source, pipeline, storages)
    return Written(source, pipeline, unconfined, bookkeeping)


def under_standard_views(names: set[str], facts: Mapping[str, Facts]) -> set[str]:
    """Give every name that the standard views among these read, at any depth."""
    found: set[str] = set()
    for name in names:
        if facts[name].kind == "view":
            base, pipeline = rewrites.inline(name, (), facts)
            read = {base, *collections_in(pipeline)}
            found |= read | under_standard_views(read, facts)
    return found


def _refuse_hidden_clock(names: set[str], facts: Mapping[str, Facts]) -> None:
    """The server would give a standard view that is not inlined its own clock, and not the view's `as_of`."""
    for name in sorted(names):
        pipeline = rewrites.name_clock(rewrites.inline(name, (), facts)[1])
        if any(variables(stage) & CLOCK_VARIABLES for stage in all_stages(pipeline)):
            raise ViewError(
                f"The standard view {name!r} uses the clock, and is joined in a way that hides it.",
                "Join the collection under it, and repeat its stages in your pipeline.",
                code="refused",
            )


def _refuse_unconfinable(names: set[str], facts: Mapping[str, Facts]) -> None:
    for name in sorted(names):
        if facts[name].kind == "view":
            raise ViewError(
                f"The standard view {name!r} is joined in a way that cannot be confined to a partition.",
                "Join the collection under it, or list it in `unpartitioned`.",
                code="refused",
            )
