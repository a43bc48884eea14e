"""The daemons' own collections, all named `materializer.*`."""

FORMAT = 1

VIEWS = "materializer.views"
STATUS = "materializer.status"
TICKS = "materializer.ticks"
LEASES = "materializer.leases"
DAEMONS = "materializer.daemons"
REQUESTS = "materializer.requests"
ERASURES = "materializer.erasures"
ERASED = "materializer.erased"
TARGETS = "materializer.targets"
INTO = "materializer.into"
SETS = "materializer.sets"
TABLES = "materializer.tables"
"""The start of the name of each table."""
BUILDS = "materializer.builds"
"""The start of the name of each collection that the server is filling, and that nothing relies on yet."""
SCRATCH = "materializer.scratch"
"""The start of the name of each copy that a client makes, to run a pipeline over two databases."""

NUDGE = "wait"
"""The tick that a waiting client writes, so that daemons report at once. A slash and a view may follow."""
