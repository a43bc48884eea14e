"""Lookup: a `$lookup` or `$graphLookup`, wherever it stands, also inside another.

Its plain twin is the stage itself, which the server runs for each dirty key of the node. The operator only
finds out which keys a change to the joined collection makes dirty: those whose documents joined a changed
document, or join it now. It would be wrong if a document could be joined without the equality holding.
"""

from materializer.operators.lookup.lowering import can_copy_all, lower, on_copies
from materializer.operators.lookup.one_to_many import lower_grouped, lower_unwound
from materializer.operators.lookup.uncorrelated import is_uncorrelated, lower_uncorrelated

__all__ = [
    "can_copy_all",
    "is_uncorrelated",
    "lower",
    "lower_grouped",
    "lower_uncorrelated",
    "lower_unwound",
    "on_copies",
]
