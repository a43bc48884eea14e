"""Turning a query into the commands that run it."""

from collections.abc import Callable

from materializer.engine.tables import is_table
from materializer.operators.base.queries import Query
from materializer.pipeline.stages import Pipeline, Stage, collections_in, is_flat

_STAGES_A_COMMAND = 100
"""The server's limit is 1,000 or 200, by its version and build, and an operator adds stages of its own."""


def commands_for(query: Query, place_of: Callable[[str], object], *, splits: bool) -> list[list[Stage]]:
    """The stages of each command, which gets the output of the one before.

    One command reads one database at one time, and `place_of` gives both. Sources are read at the cut, while
    tables and the targets of followed views are read after commits that may be later. A command also has one
    collation, so `splits` keeps the query's own stages apart from the later ones.
    """
    if not splits and is_flat(query.later) and len(query.stages) + len(query.later) <= _STAGES_A_COMMAND:
        return [[*query.stages, *query.later]]

    def reads(stages: Pipeline, collection: str | None = None) -> object:
        name = collection or next(iter(collections_in(stages)), None)
        return name and ("tables" if is_table(name) else place_of(name))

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
