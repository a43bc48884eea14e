"""The views that a database holds, and what they and their collections mean to one another."""

from collections.abc import Collection, Iterable, Iterator, Mapping

from materializer.catalog.collections import Catalog
from materializer.errors import ViewError
from materializer.records import VIEWS
from materializer.views.declared import Declared, name_of_id
from materializer.views.definition import Definition
from materializer.views.dependencies import Footprint, upstream_views
from storage.server.driver import Database, Document, bookkeeping, find
from storage.values.keys import canonical


async def read_declared(db: Database) -> dict[str, Document]:
    return {name_of_id(document["_id"]): document for document in await find(bookkeeping(db, VIEWS), {})}


def valid_views(documents: Iterable[Document]) -> Iterator[Definition]:
    """Yield the valid definitions. An invalid view neither reads nor writes, and its status reports it."""
    for document in documents:
        try:
            yield Definition.parse(document)
        except ViewError:
            continue


def footprint(view: Definition, reads: Iterable[str]) -> Footprint:
    partition = canonical(view.partition)
    of_source = [view.target] if view.source_database else []  # any other view's target means that view
    read = {
        name: None if name in view.unpartitioned else partition for name in reads if name not in of_source
    }
    field = view.partition_field
    return Footprint(view.target, partition, read, view.queue, view.together, written_by=field, read_by=field)


async def readers_of(
    db: Database, names: Collection[str], views: Mapping[str, Document]
) -> dict[str, list[str]]:
    """For each named one of the views, the others that read its rows, also through standard views."""
    catalog, footprints = Catalog(db), {}
    for view in map(Declared.of, views.values()):
        if view.name in names:
            field = view.definition.partition_field if isinstance(view.definition, Definition) else None
            footprints[view.name] = Footprint(view.target, view.partition, {}, written_by=field)
        elif isinstance(view.definition, Definition):
            footprints[view.name] = footprint(view.definition, await catalog.facts_for(view.definition))
    upstream = upstream_views(footprints)
    return {name: sorted(reader for reader, inputs in upstream.items() if name in inputs) for name in names}
