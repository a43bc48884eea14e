"""Whether a view has a source database, and whether the user may follow that."""

from pymongo.errors import OperationFailure

from materializer.databases import sibling
from materializer.errors import ViewError
from materializer.views.definition import Definition
from storage.server.driver import Database, list_collections, resolved
from storage.server.faults import is_forbidden

UNAUTHORIZED = "unauthorized"


def source_database_of(db: Database, view: Definition) -> str | None:
    """None if the view names none, or the one that it is declared in."""
    return None if view.source_database == db.name else view.source_database


async def refusal_of(db: Database, database: str) -> ViewError | None:
    """The error for the views of a source database, if its catalog or its changes may not be read."""
    source = sibling(db, database)
    try:
        await list_collections(source, [])
        stream = await resolved(source.aggregate([{"$changeStream": {}}], batchSize=0))
        await resolved(stream.close())
    except OperationFailure as error:
        if not is_forbidden(error):
            raise
        return unauthorized(database)
    return None


def unauthorized(database: str) -> ViewError:
    return ViewError(
        f"The user may not read the source database {database!r}.",
        "Give it the read role there. `materializer doctor` prints the least role.",
        code=UNAUTHORIZED,
    )
