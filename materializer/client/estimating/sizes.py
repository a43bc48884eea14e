"""From a sample of a collection to its size on disk and in the oplog.

The constants were fitted to MongoDB 8.0 with its default compression. `make bench` checks them.
"""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import bson

from materializer.operators.base.tables import Index
from storage.values import raw
from storage.values.raw import Encoded

_SMALL_FILE = 20_480
EMPTY_TOMBSTONES = 3 * 4096
_SNAPPY_OVER_ZLIB, _PER_DOCUMENT, _PER_KEY = 2.0, 10, 9
_OPLOG_PER_INSERT, _OPLOG_PER_COLLECTION, _OPLOG_PER_VIEW = 150, 3000, 20_000


class Sample(NamedTuple):
    """Some of the documents that a collection will have."""

    documents: Sequence[Encoded]
    total: float
    """How many it will have."""
    weight: float = 1
    """How many times as large as these its documents are."""

    @property
    def scale(self) -> float:
        return self.total / len(self.documents) if self.documents else 0


def on_disk(sample: Sample, indexes: Sequence[Index]) -> float:
    packed = _SNAPPY_OVER_ZLIB * len(zlib.compress(b"".join(sample.documents), 1)) * sample.weight
    decoded = list(map(raw.loosely, sample.documents))
    keys = [_keys(decoded, [name for name, _ in index.keys], is_sparse=index.is_sparse) for index in indexes]
    files = [packed + _PER_DOCUMENT * len(decoded), _keys(decoded, ["_id"], is_sparse=False), *keys]
    return sum(_SMALL_FILE + size * sample.scale for size in files)


def oplog_of(samples: Iterable[Sample]) -> float:
    def of(sample: Sample) -> float:
        inserts = sum(len(each) * sample.weight + _OPLOG_PER_INSERT for each in sample.documents)
        return _OPLOG_PER_COLLECTION + inserts * sample.scale

    return _OPLOG_PER_VIEW + sum(map(of, samples))


def _keys(documents: Sequence[Any], paths: Sequence[str], *, is_sparse: bool) -> float:
    """An index leaves out the start that a key shares with the one before, much as zlib does."""
    values = ([_at(document, path) for path in paths] for document in documents)
    keys = sorted(
        bson.encode({"": each}, codec_options=raw.LENIENT) for each in values if any(each) or not is_sparse
    )
    return len(zlib.compress(b"".join(keys), 1)) + _PER_KEY * len(keys)


def _at(value: Any, path: str) -> Any:
    for name in path.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value
