"""The server's own `aggregate` as the oracle, and a reader that only ever calls `changes`.

Rows must agree in their types and in the order of their fields. The exceptions are those of "Limits of equal"
in docs/explanation/guarantees.md. A row is a decoded document or, where decoding would hide a difference,
bytes.
"""

import asyncio
import math
from collections import Counter
from decimal import Decimal

import bson
from bson import Decimal128
from bson.raw_bson import RawBSONDocument

from materializer import Views
from materializer.pipeline.confine import confine
from materializer.pipeline.stages import collections_in
from materializer.records import TARGETS, VIEWS
from storage import DocumentStorage, default_row_key
from storage.server.driver import RAW
from storage.values import raw
from storage.values.form import DEFAULT_PARTITION_FIELD, Form

_BOOKKEEPING = {b"_key", b"_seq", b"_ord", b"_kid", b"_kpf", b"_json"}
_TOLERANCE = 1e-9
_DIGITS_OF_A_DECIMAL = 34


async def aggregate(db, view, at=None):
    """The view's pipeline as written, run by the server now or at a cluster time."""
    return [bson.decode(row, _lenient(db)) for row in await aggregate_raw(db, view, at)]


async def aggregate_raw(db, view, at=None):
    """As `aggregate`, with each row as the bytes that the server sent."""
    return await _without_bookkeeping(
        db, view, await _run(_source_of(db, view), _with_clock(view, at), **_snapshot(at))
    )


class ComposedOracle:
    """Gives a view's pipeline over what its inputs' pipelines give at one cluster time, at any depth.

    A view that reads only ordinary collections runs where it is, at that time. Any other runs as written in
    a scratch database, where each ordinary collection is a copy from that time, and each input's target
    holds what this same rule gives for the input. An input that is paused or periodic is copied like an
    ordinary collection. Inputs cannot have `key_fields`, `stamp`, `freeze` or skipped documents.
    """

    def __init__(self, db):
        self.db, self._scratch = db, db.client[f"{db.name}_oracle"]
        self.periodic = set()
        """The names of the views that are right only as of their `refresh_every`, which the test knows."""
        self._targets = {}
        self._lock = asyncio.Lock()
        self._moment, self._documents = None, {}
        """A time with the definitions, and each collection's documents for them."""
        self._in_scratch = {}

    def remember(self, view):
        """Only the targets of remembered views count as inputs, so other views cost no further command."""
        self._targets[view["_id"]] = _target_of(view)

    async def aggregate(self, view, at, views=None):
        """The view's rows at a cluster time. `views` replaces the definitions that were stored then."""
        if views is None:
            views = await self._definitions(view, at)
        followed = [each for each in views if not each.get("paused") and each["_id"] not in self.periodic]
        if not _reads_any(view, followed):
            return await aggregate(self.db, view, at)
        async with self._lock:
            if self._moment != (moment := (at, bson.encode({"views": followed}))):
                self._moment, self._documents = moment, {}
            rows = await self._rows(view, at, followed)
        return [bson.decode(row, _lenient(self.db)) for row in rows]

    async def clear(self):
        """Drop the scratch database, if it has been used."""
        async with self._lock:
            if self._in_scratch:
                self._in_scratch = {}
                await self.db.client.drop_database(self._scratch)

    async def _definitions(self, view, at):
        others = {name: target for name, target in self._targets.items() if name != view["_id"]}
        if not others or _reads(view).isdisjoint(others.values()):
            return []
        remembered = [{"$match": {"_id": {"$in": list(others)}}}]
        return await (await self.db[VIEWS].aggregate(remembered, **_snapshot(at))).to_list()

    async def _rows(self, view, at, views):
        if not _reads_any(view, views):
            return await aggregate_raw(self.db, view, at)
        # All are computed first, since an input may read a collection of the same name in another database.
        inputs = {name: await self._documents_of(name, at, views, view) for name in sorted(_reads(view))}
        for name, documents in inputs.items():
            await self._put(name, documents)
        return await _without_bookkeeping(self.db, view, await _run(self._scratch, _with_clock(view, at)))

    async def _documents_of(self, collection, at, views, reader):
        source, is_target = _source_of(self.db, reader), collection in map(_target_of, views)
        if (key := (is_target or source.name, collection)) not in self._documents:
            if writers := [view for view in views if _target_of(view) == collection]:
                found = [row for view in writers for row in await self._as_stored(view, at, views)]
            else:
                found = await _run(source, {"source": collection, "pipeline": []}, **_snapshot(at))
            self._documents[key] = found
        return self._documents[key]

    async def _as_stored(self, view, at, views):
        """An input's rows, as "Stored form" in docs/reference/storage.md has them, but for their numbers."""
        assert not view.keys() & {"key_fields", "stamp", "freeze"}, f"{view['_id']} cannot be composed"
        if "partition" not in view and "partition_by" not in view:
            return [_stored(row, Form()) for row in await self._rows(view, at, views)]
        partitions = [view["partition"]] if "partition" in view else await self._partitions(view, at, views)
        return [
            _stored(row, Form(partition, _partition_field(view)))
            for partition in partitions
            for row in await self._rows(for_partition(view, partition), at, views)
        ]

    async def _partitions(self, view, at, views):
        names = sorted(_reads(view) - set(view.get("unpartitioned", ())))
        documents = [each for name in names for each in await self._documents_of(name, at, views, view)]
        values = (raw.loosely(document).get(view["partition_by"]) for document in documents)
        return list(dict.fromkeys(value for value in values if value is not None))

    async def _put(self, collection, documents):
        if self._in_scratch.get(collection) != documents:
            self._in_scratch[collection] = None  # its content is unknown if a write fails
            await self._scratch[collection].delete_many({})
            if documents:
                await self._scratch[collection].insert_many(map(RawBSONDocument, documents))
            self._in_scratch[collection] = documents


def for_partition(view, partition):
    """A view with `partition_by` or `partition`, as the oracle and the reader of one partition need it."""
    form = Form(partition, _partition_field(view))
    scope = form.scope_under_collation if "collation" in view else form.scope
    pipeline = confine(view["source"], view["pipeline"], scope, view.get("unpartitioned", ()))
    return {**view, "pipeline": pipeline, "partition": partition}


async def stored_rows(db, name):
    """The rows in the target of a view of either form, as bytes."""
    record = await db[TARGETS].find_one({"owner": name})
    form = Form(record["partition"], record["partition_field"] or "")
    target = db.get_collection(record["target"], codec_options=RAW)
    return [form.load_raw(bytes(stored.raw)) async for stored in target.find(await Views(db).filter(name))]


def same(one, other, *, spellings=False):
    """Whether two rows agree. With `spellings`, values that MongoDB holds equal do, such as 5 and 5.0."""
    return _same_fields(_as_bytes(one), _as_bytes(other), spellings)


def assert_same_rows(actual, expected, *, spellings=False):
    """As multisets. Pass `spellings` only if equal values of different spelling meet in the pipeline."""
    actual, expected = Counter(map(_as_bytes, actual)), Counter(map(_as_bytes, expected))
    extra, missing = list((actual - expected).elements()), []
    for row in (expected - actual).elements():
        match = next((other for other in extra if _same_fields(other, row, spellings)), None)
        if match is None:
            missing.append(row)
        else:
            extra.remove(match)
    assert not (missing or extra), f"missing {_shown(missing)}, extra {_shown(extra)}"


class Copy:
    """A reader's copy of a view. Whenever it is told `as_of`, it checks itself against the server.

    With no `oracle` that remembers its inputs, it takes their targets for ordinary collections.
    """

    def __init__(self, db, view, *, limit=1000, checked=True, spellings=False, oracle=None):
        self.oracle = oracle or ComposedOracle(db)
        self.db, self.view, self.limit, self.checked, self.spellings = db, view, limit, checked, spellings
        self.storage = DocumentStorage(
            db, _target_of(view), partition=view.get("partition"), codec_options=_lenient(db)
        )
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
            expected = await self.oracle.aggregate(self.view, page.as_of)
            assert_same_rows(self.rows.values(), expected, spellings=self.spellings)
            self.checks += 1


def with_now(value, time, *, is_expression=True):
    """`$$NOW` is the time that the view is read at. In a query, outside `$expr`, it is only a text."""
    if isinstance(value, list):
        return [with_now(item, time, is_expression=is_expression) for item in value]
    if isinstance(value, dict) and value.keys().isdisjoint({"$literal", "$const"}):
        inside = {"$match": False, "$expr": True}
        return {k: with_now(v, time, is_expression=inside.get(k, is_expression)) for k, v in value.items()}
    return time if is_expression and value == "$$NOW" else value


def _with_clock(view, at):
    return {**view, "pipeline": with_now(view["pipeline"], at.as_datetime())} if at else view


def _snapshot(at):
    return {"readConcern": {"level": "snapshot", "atClusterTime": at}} if at else {}


async def _run(db, view, **options):
    if "collation" in view:
        options["collation"] = view["collation"]
    source = db.get_collection(view["source"], codec_options=RAW)
    return [bytes(row.raw) async for row in await source.aggregate(view["pipeline"], **options)]


async def _without_bookkeeping(db, view, rows):
    if any(name in row for row in rows for name in _BOOKKEEPING) and await _reads_a_storage(db, view):
        return [raw.joined(e for e in raw.elements(row) if e[0] not in _BOOKKEEPING) for row in rows]
    return rows


def _source_of(db, view):
    return db.client[view["source_database"]] if "source_database" in view else db


def _target_of(view):
    return view.get("target", view["_id"])


def _reads(view):
    return {view["source"], *collections_in(view["pipeline"])}


def _reads_any(view, views):
    return bool(views) and not _reads(view).isdisjoint(map(_target_of, views))


def _partition_field(view):
    return view.get("partition_by") or view.get("partition_field", DEFAULT_PARTITION_FIELD)


def _stored(row, form):
    identity = raw.wrap(raw.id_of(row) or raw.tagged(None))
    key = default_row_key(raw.loosely(row).get("_id"))
    return form.store_raw(key, form.stored_id_raw(key, identity), row)


def _lenient(db):
    return raw.LENIENT.with_options(
        tz_aware=db.codec_options.tz_aware, uuid_representation=db.codec_options.uuid_representation
    )


async def _reads_a_storage(db, view):
    collections = {info["name"]: info["options"] async for info in await db.list_collections()}

    def reads(source, pipeline):
        return any(is_storage(name) for name in {source, *collections_in(pipeline)})

    def is_storage(name):
        options = collections.get(name, {})
        if "viewOn" in options:
            return reads(options["viewOn"], options["pipeline"])
        return f"{name}.tombstones" in collections

    return reads(view["source"], view["pipeline"])


def _as_bytes(row):
    """With its `_id` first, as MongoDB stores every document."""
    if isinstance(row, bytes):
        return raw.id_first(row)
    return raw.tagged({"_id": row["_id"], **row} if "_id" in row else row)[1:]


def _same_fields(one, other, spellings):
    ones, others = raw.elements(one), raw.elements(other)
    return [name for name, _ in ones] == [name for name, _ in others] and all(
        _same_value(a, b, spellings) for (_, a), (_, b) in zip(ones, others, strict=True)
    )


def _same_value(one, other, spellings):
    if one == other:
        return True
    if one[0] == other[0] and one[0] in (raw.DOCUMENT, raw.ARRAY):
        return _same_fields(one[1:], other[1:], spellings)
    if raw.canonical(raw.wrap(one)) == raw.canonical(raw.wrap(other)):
        # The sign of a NaN, and the zeros that a double leaves in a decimal, depend on the order of terms.
        a, b = _decoded(one), _decoded(other)
        is_nan = one[0] == other[0] == raw.DOUBLE and math.isnan(a)
        return spellings or is_nan or (one[0] == other[0] and (_is_rounded(a) or _is_rounded(b)))
    if one[0] != other[0]:
        return False
    a, b = _decoded(one), _decoded(other)
    if _is_rounded(a) or _is_rounded(b):
        a, b = a.to_decimal(), b.to_decimal()
        return a.is_finite() and b.is_finite() and abs(a - b) <= Decimal(_TOLERANCE) * max(abs(a), abs(b))
    return one[0] == raw.DOUBLE and math.isclose(a, b, rel_tol=_TOLERANCE)


def _is_rounded(value):
    """A decimal fills all its digits when it has been rounded, as when a double went into it."""
    return isinstance(value, Decimal128) and len(value.to_decimal().as_tuple().digits) == _DIGITS_OF_A_DECIMAL


def _decoded(value):
    return raw.loosely(raw.wrap(value))["k"]


def _shown(rows):
    """With the bytes too if the rows are short, since the driver decodes some types alike."""
    return [(raw.loosely(row), row) if len(row) < 100 else raw.loosely(row) for row in rows[:5]]
