"""The least privileges for a daemon with the declared views, and for a reader of one view."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from materializer.records import TARGETS
from materializer.views.definition import Definition
from storage.log import COLLECTIONS, LOGS, tombstones_of
from storage.server.driver import Document

_TO_FOLLOW = ("changeStream", "find", "listCollections", "listIndexes")
_TO_WRITE = (
    *("collStats", "createCollection", "createIndex", "dropCollection", "dropIndex"),
    *("insert", "remove", "renameCollectionSameDB", "update"),
)


class Privilege(NamedTuple):
    database: str | None
    """None is the cluster."""
    collection: str
    """Empty for all of the database's."""
    actions: Sequence[str]

    @property
    def resource(self) -> Document:
        return (
            {"cluster": True}
            if self.database is None
            else {"db": self.database, "collection": self.collection}
        )

    def __str__(self) -> str:
        place = ".".join(filter(None, [self.database, self.collection]))
        return f"{', '.join(self.actions)} on {repr(place) if place else 'the cluster'}"

    def is_given_by(self, resource: Document) -> bool:
        if self.database is None:
            return resource in ({"cluster": True}, {"anyResource": True})
        names = resource.get("db") in ("", self.database) and resource.get("collection") in (
            "",
            self.collection,
        )
        return names or resource == {"anyResource": True}


def of_daemon(database: str, views: Collection[Definition], *, sharded: bool) -> list[Privilege]:
    sources = {view.source_database for view in views if view.source_database} - {database}
    updated = {(view.source_database or database, view.into.collection) for view in views if view.into}
    return [
        Privilege(database, "", sorted([*_TO_FOLLOW, *_TO_WRITE])),
        *(Privilege(name, "", _TO_FOLLOW) for name in sorted(sources)),
        *(
            Privilege(name, collection, ["update"])
            for name, collection in sorted(updated)
            if name != database
        ),
        *[Privilege(None, "", ["inprog"])] * sharded,
        *[Privilege("config", "collections", ["find"])]
        * (sharded and bool(updated)),  # it has the shard keys
    ]


def of_reader(database: str, view: Definition) -> list[Privilege]:
    """For queries on the target and for `changes`. A change stream would show the rows of other views too."""
    names = [view.target, tombstones_of(view.target), LOGS, COLLECTIONS]
    if view.form == "generations":  # its record tells which generation is the current one
        names = [view.target, TARGETS]
    return [
        Privilege(database, "", ["listCollections"]),
        *(Privilege(database, name, ["find"]) for name in names),
    ]


def lacking(needed: Iterable[Privilege], granted: Sequence[Document]) -> Iterator[Privilege]:
    """`granted` is as `connectionStatus` gives it."""
    for each in needed:
        given = {action for one in granted if each.is_given_by(one["resource"]) for action in one["actions"]}
        if missing := [action for action in each.actions if action not in given]:
            yield each._replace(actions=missing)


def role_document(name: str, privileges: Iterable[Privilege]) -> Document:
    """The argument of mongosh's `createRole`."""
    granted = [{"resource": each.resource, "actions": list(each.actions)} for each in privileges]
    return {"role": name, "privileges": granted, "roles": []}
