"""Turning a query into the commands that run it."""

from collections.abc import Callable

from materializer.engine.tables import is_table
from materializer.operators.base.queries import Query
from materializer.pipeline.stages import (
    Pipeline,
    Stage,
    collection_of,
    collections_in,
    map_subpipelines,
    parts,
)

_STAGES_A_COMMAND = 100
"""The server's limit is 1,000 or 200, by its version and build, and an operator adds stages of its own."""


def commands_for(query: Query, time_of: Callable[[str], object], *, splits: bool) -> list[list[Stage]]:
    """The stages of each command, which gets the output of the one before.

    One command reads at one time. Sources are read at the cut, while tables and the targets of followed views
    are read after commits that may be later. A command also has one collation, so `splits` keeps the query's
    own stages apart from the later ones.
    """

    def reads(stages: Pipeline, collection: str | None = None) -> object:
        name = collection or next(iter(collections_in(stages)), None)
        return name and ("tables" if is_table(name) else time_of(name))

    commands, reading = [list(query.stages)], reads(query.stages, query.collection)
    if splits and query.later:
        commands, reading = [*commands, []], None
    for stage in query.later:
        kind = reads([stage])
        if len(commands[-1]) >= _STAGES_A_COMMAND or (kind and reading and kind != reading):
            commands.append([])
            reading = None
        commands[-1].append(stage)
        reading = reading or kind
    return commands


def with_tables(stages: Pipeline, collection_for: Callable[[str], str]) -> list[Stage]:
    """The stages, with the collection of each table that they join in place of its alias."""
    bound = []
    for stage in stages:
        name, spec = parts(stage := map_subpipelines(stage, lambda inner: with_tables(inner, collection_for)))
        if (collection := collection_of(stage)) and is_table(collection):
            stage = {name: {**spec, "coll" if name == "$unionWith" else "from": collection_for(collection)}}
        bound.append(stage)
    return bound
