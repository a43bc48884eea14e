"""Finding the collections that a view names and that do not exist, and the rows that this would cost."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches

from materializer.catalog.collections import Catalog
from materializer.catalog.sources import source_database_of
from materializer.client.view_storage import rows_filter
from materializer.databases import sibling
from materializer.errors import ViewError
from materializer.plan import Facts
from materializer.records import TARGETS, VIEWS
from materializer.views.declared import Declared
from materializer.views.definition import Definition
from storage.log import log_id, tombstones_of
from storage.server.driver import Database, bookkeeping, find, resolved

_BOOKKEEPING = ("system.", "materializer.", "storage.")


async def missing_collections(
    db: Database, reads: Mapping[str, Iterable[str]], views: Iterable[Definition]
) -> dict[str, dict[str, str]]:
    """Find each view's collections that neither exist nor are a view's target, with a sentence on each.

    The `views` are all that there will be, and have those of `reads` among them.
    """
    by_name = {view.name: view for view in views}
    targets = {view.target for view in by_name.values()}
    databases = {name: source_database_of(db, by_name[name]) for name in reads}
    listed = {
        database: set(await resolved(sibling(db, database).list_collection_names()))
        for database in {None, *databases.values()}
    }

    def missing(view: Definition, database: str | None) -> dict[str, str]:
        left = {name for name in listed[None] if tombstones_of(name) in listed[None]}
        existing = listed[database] | ((targets | left) - {view.target} if database else targets)
        return {name: _sentence(name, existing) for name in reads[view.name] if name not in existing}

    return {name: missing(by_name[name], database) for name, database in databases.items()}


def _sentence(missing: str, existing: Iterable[str]) -> str:
    own = [name for name in existing if not name.startswith(_BOOKKEEPING)]
    by_lower_case = {name.lower(): name for name in sorted(own) if not name.endswith(tombstones_of(""))}
    nearest = get_close_matches(missing.lower(), by_lower_case, 1)
    hint = (
        f"The nearest one is {by_lower_case[nearest[0]]!r}."
        if nearest
        else "Check the name and the database."
    )
    return f"The collection {missing!r} does not exist, so it is read as empty. {hint}"


async def emptied_rows(db: Database, view: Definition, missing: Mapping[str, str]) -> str | None:
    """Say so if a view that has rows is to read one of the `missing` collections, and did not before.

    The rows are the view's own, or those that it takes over from another view of the same target.
    """
    for owner in await _owners_of_rows(db, view) if missing else ():
        before = await _named_by(db, owner, source_database_of(db, view))
        if new := " ".join(sentence for name, sentence in missing.items() if name not in before):
            return f"The rows of {view.name!r} would be emptied or lose what they join. {new}"
    return None


async def refuse_emptying(db: Database, view: Definition, facts: Mapping[str, Facts]) -> None:
    """Raise if declaring the view would empty or blank rows, by naming a collection that does not exist."""
    names = [*(name for name in facts if facts[name].kind == "missing"), *view.unpartitioned]
    if not names or not await _owners_of_rows(db, view):
        return
    declared = [Declared.of(each).definition for each in await find(bookkeeping(db, VIEWS), {})]
    views = (each for each in declared if isinstance(each, Definition))
    missing = await missing_collections(db, {view.name: names}, [*views, view])
    if cause := await emptied_rows(db, view, missing[view.name]):
        raise ViewError(cause, "Correct the name, or pass force=True if you mean it.", code="refused")


async def _owners_of_rows(db: Database, view: Definition) -> list[str | None]:
    """Name the views whose rows this one would replace. None stands for a view that was removed."""
    taken_over = (
        {"target": view.target} if view.partition_by else {"_id": log_id(view.target, view.partition)}
    )
    return [
        record["owner"]
        for record in await find(bookkeeping(db, TARGETS), {"$or": [{"owner": view.name}, taken_over]})
        if await resolved(bookkeeping(db, record["target"]).find_one(rows_filter(record), {"_id": 1}))
    ]


async def _named_by(db: Database, name: str | None, database: str | None) -> set[str]:
    """What a declared view reads, if it has this source database."""
    document = await resolved(bookkeeping(db, VIEWS).find_one({"_id": name}))
    view = document and Declared.of(document).definition
    if not isinstance(view, Definition) or source_database_of(db, view) != database:
        return set()
    return {*await Catalog(db).facts_for(view), *view.unpartitioned}
