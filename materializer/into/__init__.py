"""`into`: keeping the fields of a view's rows on the application's own documents.

The engine knows nothing of this. A `Keeper` hears from the feed which rows and which documents have changed,
reads both at one snapshot, and writes where they differ. "Owned fields" in docs/explanation/architecture.md
says why that leaves no wrong value behind.

Two handles are kept apart throughout: `db` has the view's rows and records, and `documents_db` has the
application's collection, which is in its source database and is only ever read and updated.
"""

from materializer.into.keeper import Keeper, Standing, Surroundings
from materializer.into.piece import NotWritten

__all__ = ["Keeper", "NotWritten", "Standing", "Surroundings"]
