"""Mirror a view into SQLite.

    python examples/sqlite_mirror.py mongodb://localhost:27017/shop customer_totals totals.db --follow
    sqlite3 totals.db "SELECT key, value ->> 'total' FROM rows"

The version is saved in the same transaction as the rows. So the program can be killed at any moment, and
the next start goes on where the file ends. One file holds one view.
"""

import argparse
import sqlite3
from contextlib import closing, suppress

from bson import json_util
from pymongo import MongoClient

from storage import Page
from storage.sync import DocumentStorage

SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS rows (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS progress (id INTEGER PRIMARY KEY CHECK (id = 1), version TEXT NOT NULL);
"""


def mirror(view: DocumentStorage, copy: sqlite3.Connection, *, follow: bool) -> None:
    copy.executescript(SCHEMA)
    (version,) = copy.execute("SELECT version FROM progress").fetchone() or (None,)
    with closing(view.follow(version)) as pages:
        for page in pages:
            save(page, copy)
            print(f"{len(page.changed)} changed, {len(page.deleted)} deleted", flush=True)
            if not (follow or page.has_more):
                return


def save(page: Page, copy: sqlite3.Connection) -> None:
    with copy:  # one transaction
        if page.reset:
            copy.execute("DELETE FROM rows")
        changed = [(row.key, json_util.dumps(row.value)) for row in page.changed]
        copy.executemany("REPLACE INTO rows VALUES (?, ?)", changed)
        copy.executemany("DELETE FROM rows WHERE key = ?", [(key,) for key in page.deleted])
        copy.execute("REPLACE INTO progress VALUES (1, ?)", (page.version,))


def main() -> None:
    parser = argparse.ArgumentParser(description="Mirror a view into SQLite.")
    parser.add_argument("uri", help="a MongoDB URI that names the database")
    parser.add_argument("target", help="the view's target, by default its name")
    parser.add_argument("file", help="the SQLite file, made if need be")
    parser.add_argument("--follow", action="store_true", help="keep running, and save each change")
    options = parser.parse_args()
    with MongoClient(options.uri) as client, closing(sqlite3.connect(options.file)) as copy:
        mirror(DocumentStorage(client.get_default_database(), options.target), copy, follow=options.follow)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main()
