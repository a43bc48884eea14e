"""Naming and reaching the collections of source databases. Throughout, None is the daemon's own database.

A plan names collections as its pipeline does. What serves the views of many databases uses *qualified* names:

>>> qualified("shop", "orders"), qualified(None, "totals")
('shop$orders', 'totals')
>>> unqualified("shop$orders"), unqualified("totals")
(('shop', 'orders'), (None, 'totals'))

No database or collection has a $ in its name.
"""

from collections.abc import Iterable
from operator import itemgetter

from more_itertools import map_reduce
from pymongo import ReadPreference

from storage.server.driver import Database

SYSTEM_DATABASES = ("admin", "config", "local")
_PRIMARY = ReadPreference.PRIMARY.mode


def qualified(database: str | None, collection: str) -> str:
    return collection if database is None else f"{database}${collection}"


def unqualified(name: str) -> tuple[str | None, str]:
    database, _, collection = name.rpartition("$")
    return database or None, collection


def by_database(names: Iterable[str]) -> dict[str | None, frozenset[str]]:
    """The collections that these qualified names have in each database."""
    return dict(map_reduce(map(unqualified, names), itemgetter(0), itemgetter(1), frozenset))


def sibling(db: Database, name: str | None) -> Database:
    """Another database of the same cluster, with the same client and options."""
    if name is None or name == db.name:
        return db
    return db.client.get_database(
        name, db.codec_options, db.read_preference, db.write_concern, db.read_concern
    )


def is_on_primary(db: Database) -> bool:
    return bool(db.read_preference.mode == _PRIMARY)
