"""The server's own `aggregate` as the oracle, and a reader that only ever calls `changes`."""

import math
from collections.abc import Mapping

import bson
from bson import DBRef, Decimal128

from storage import DocumentStorage
from storage.form import PASSED_THROUGH


async def aggregate(db, view, at=None):
    """The view's pipeline as written, run by the server now or at a cluster time."""
    options = {"readConcern": {"level": "snapshot", "atClusterTime": at}} if at else {}
    if "collation" in view:
        options["collation"] = view["collation"]
    rows = await (await db[view["source"]].aggregate(view["pipeline"], **options)).to_list()
    return [{name: value for name, value in row.items() if name not in PASSED_THROUGH} for row in rows]


def same(one, other):
    """Equal as MongoDB holds values equal, but for the order of fields and the rounding of doubles."""
    if isinstance(one, DBRef) and isinstance(other, DBRef):
        return same(one.as_doc(), other.as_doc())
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(same(value, other[name]) for name, value in one.items())
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(same, one, other))
    if _is_number(one) and _is_number(other):
        a, b = (value.to_decimal() if isinstance(value, Decimal128) else value for value in (one, other))
        if math.isnan(a) or math.isnan(b):
            return math.isnan(a) and math.isnan(b)
        return a == b or (isinstance(a, float) and isinstance(b, float) and math.isclose(a, b, rel_tol=1e-9))
    return bson.encode({"": one}) == bson.encode({"": other})


def assert_same_rows(actual, expected):
    """As multisets."""
    by_bytes = {}
    for row in actual:
        by_bytes.setdefault(bson.encode(row), []).append(row)
    unequal = [
        row for row in expected if not (by_bytes.get(key := bson.encode(row)) and [by_bytes[key].pop()])
    ]
    extra, missing = [row for rows in by_bytes.values() for row in rows], []
    for row in unequal:
        match = next((index for index, candidate in enumerate(extra) if same(candidate, row)), None)
        if match is None:
            missing.append(row)
        else:
            del extra[match]
    assert not (missing or extra), f"missing {missing[:5]}, extra {extra[:5]}"


class Copy:
    """A reader's copy of a view. Whenever it is told `as_of`, it checks itself against the server."""

    def __init__(self, db, view, *, limit=1000, checked=True):
        self.db, self.view, self.limit, self.checked = db, view, limit, checked
        self.storage = DocumentStorage(db, view.get("target", view["_id"]), partition=view.get("partition"))
        self.rows, self.version, self.as_of = {}, None, None
        self.resets = self.checks = self._last_seq = 0

    async def pull(self):
        """Read to the end of the log, and give the pages."""
        pages = []
        while not pages or pages[-1].has_more:
            pages.append(await self.storage.changes(self.version, limit=self.limit))
            await self.apply(pages[-1])
        return pages

    async def apply(self, page):
        if page.reset:
            self.rows.clear()
            self.resets += 1
            self._last_seq = 0
        numbers = [entry.seq for entry in (*page.changed, *page.tombstones)]
        assert all(number > self._last_seq for number in numbers), "a seq went back"
        self._last_seq = max(numbers, default=self._last_seq)
        self.rows.update({row.key: row.value for row in page.changed})
        for key in page.deleted:
            self.rows.pop(key, None)
        self.version, told, self.as_of = page.version, self.as_of, page.as_of
        if self.checked and page.as_of is not None and (page.as_of != told or numbers or page.reset):
            assert_same_rows(self.rows.values(), await aggregate(self.db, self.view, page.as_of))
            self.checks += 1


def _is_number(value):
    return isinstance(value, int | float | Decimal128) and not isinstance(value, bool)
