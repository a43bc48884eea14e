"""Which views each named set of files has declared.

This is kept beside the views and not in them, because a daemon refuses a view with a field that it does not
know. A record holds the digest of what the set declared, so a view that was since replaced by other means
is no longer the set's to remove.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from pymongo import DeleteMany, UpdateOne

from materializer.deploy.differences import comparable
from materializer.records import SETS
from materializer.views.declared import digest_of
from storage.server.driver import Database, Document, bookkeeping, find


@dataclass
class Leftovers:
    """The declared views that a set once had and its files no longer have."""

    removable: list[str] = field(default_factory=list)
    spared: dict[str, str] = field(default_factory=dict)
    """For each of the others, why it stays."""


async def leftovers(
    db: Database, name: str, in_files: Collection[str], declared: Mapping[str, Document]
) -> Leftovers:
    holders: dict[str, dict[str, str]] = {}
    for record in await find(bookkeeping(db, SETS), {}):
        holders.setdefault(record["_id"]["view"], {})[record["_id"]["set"]] = record["digest"]
    found = Leftovers()
    for view, digests in sorted(holders.items()):
        if name not in digests or view in in_files or view not in declared:
            continue
        if others := sorted(digests.keys() - {name}):
            found.spared[view] = f"It stays, because the set {others[0]!r} declares it too."
        elif digests[name] != _digest(declared[view]):
            found.spared[view] = (
                f"It stays, because it was changed after the set {name!r} declared it. "
                "`materializer remove` deletes it."
            )
        else:
            found.removable.append(view)
    return found


def enrolment(name: str, document: Document) -> UpdateOne:
    """The write that records a view as declared by the set."""
    key = {"_id": {"set": name, "view": document["_id"]}}
    return UpdateOne(key, {"$set": {"digest": _digest(document)}}, upsert=True)


def keeping_only(name: str, views: Collection[str]) -> DeleteMany:
    """The write that takes all other views out of the set."""
    return DeleteMany({"_id.set": name, "_id.view": {"$nin": list(views)}})


def _digest(document: Document) -> str:
    """Give a digest that ignores `paused`, because pausing a view does not take it out of its set."""
    return digest_of(comparable({name: value for name, value in document.items() if name != "paused"}))
