"""Facts about collections and standard views, remembered until the stream says that they changed."""

from collections.abc import Iterable, Mapping, Set
from dataclasses import replace

from pymongo.errors import OperationFailure

from materializer.catalog.sources import source_database_of, unauthorized
from materializer.databases import qualified, sibling
from materializer.errors import ViewError
from materializer.pipeline.facts import Facts
from materializer.pipeline.guard import guard
from materializer.pipeline.stages import collections_in
from materializer.records import VIEWS
from materializer.views.declared import Declared
from materializer.views.definition import Definition
from storage.log import collection_uuid, tombstones_of
from storage.server.driver import Database, Document, bookkeeping, find, list_collections, resolved
from storage.server.faults import is_forbidden

_TTL = "expireAfterSeconds"


class Catalog:
    def __init__(self, db: Database, targets: Set[str] | None = None) -> None:
        self.targets = targets
        """Those of all views. They are read from the definitions if they are needed and not given."""
        self._db = db
        self._facts: dict[str, Facts] = {}
        """By qualified name."""

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self._facts.pop(name, None)

    def forget_database(self, database: str) -> None:
        self.forget([name for name, facts in self._facts.items() if facts.database == database])

    async def facts_for(self, view: Definition) -> dict[str, Facts]:
        """Give the facts about every name that the view reads, directly or through standard views."""
        view.check_declared_in(self._db.name)
        names, database = {view.source, *collections_in(view.pipeline)}, source_database_of(self._db, view)
        found = await self._in(database, names)
        if database is not None:
            found |= await self._of_views(names - {view.target}, found)
        while below := _below(found.values()) - found.keys():
            found |= await self._in(database, below)
        # A standard view reads its own database, whatever the name means elsewhere in the pipeline.
        twofold = (name for name in _below(found.values()) if found[name].database != database)
        return found | {name: replace(found[name], is_ambiguous=True) for name in twofold}

    async def _of_views(self, names: set[str], in_source: Mapping[str, Facts]) -> dict[str, Facts]:
        """The facts for those names that mean the rows of a view, which may have been removed."""
        if self.targets is None:
            documents = await find(bookkeeping(self._db, VIEWS), {})
            self.targets = {Declared.of(document).target for document in documents}
        found = {}
        for name, facts in (await self._in(None, names)).items():
            is_missing = in_source[name].kind == "missing"
            if name in self.targets or (facts.is_storage and is_missing):
                found[name] = replace(facts, is_ambiguous=not is_missing or facts.kind == "view")
        return found

    async def _in(self, database: str | None, names: set[str]) -> dict[str, Facts]:
        if unknown := sorted(name for name in names if qualified(database, name) not in self._facts):
            try:
                found = await _read(sibling(self._db, database), unknown)
            except OperationFailure as error:
                if database is None or not is_forbidden(error):
                    raise
                raise unauthorized(database) from None
            for name, facts in found.items():
                self._facts[qualified(database, name)] = replace(facts, database=database)
        return {name: self._facts[qualified(database, name)] for name in names}


async def _read(db: Database, names: list[str]) -> dict[str, Facts]:
    listed = await list_collections(db, [*names, *map(tombstones_of, names)])
    found = {
        name: replace(facts_of(listed.get(name)), is_storage=tombstones_of(name) in listed) for name in names
    }
    for name, facts in found.items():
        if facts.kind == "collection":
            cursor = await resolved(bookkeeping(db, name).list_indexes())
            indexes = await resolved(cursor.to_list(None))
            usable = tuple(tuple(index["key"].items()) for index in filter(_has_every_document, indexes))
            lives = [index[_TTL] for index in indexes if _TTL in index]
            found[name] = replace(facts, indexes=usable, expires_after=min(lives, default=None))
    return found


def _below(facts: Iterable[Facts]) -> set[str]:
    return {name for each in facts for name in _read_by(each)}


def _has_every_document(index: Document) -> bool:
    """Whether an index covers every document, and compares strings without a collation."""
    is_plain = all(kind == "hashed" or not isinstance(kind, str) for kind in index["key"].values())
    options = ("sparse", "hidden", "partialFilterExpression", "collation")
    return is_plain and "$**" not in "".join(index["key"]) and not any(map(index.get, options))


def facts_of(info: Document | None) -> Facts:
    if info is None:
        return Facts()
    options = info["options"]
    collation = {name: value for name, value in options.get("collation", {}).items() if name != "version"}
    if info["type"] == "view":
        return Facts("view", None, collation or None, options["viewOn"], options["pipeline"])
    if info["type"] == "timeseries":
        field, life = options["timeseries"]["timeField"], options.get(_TTL)
        return Facts("timeseries", None, collation or None, time_field=field, expires_after=life)
    return Facts(
        "capped" if options.get("capped") else "collection", collection_uuid(info), collation or None
    )


def _read_by(facts: Facts) -> set[str]:
    if facts.kind != "view":
        return set()
    try:
        guard(list(facts.pipeline))
    except ViewError:  # the planner reports it
        return set()
    return {facts.view_on, *collections_in(facts.pipeline)}
