"""From the documents of a result to rows with their keys."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from materializer.pipeline.analysis.identity import Identity, Row, identity_by_content
from materializer.pipeline.partitions import PARTITION
from materializer.targets.placement import hook_failed
from storage import StorageError
from storage.log import checked_partition
from storage.values import raw
from storage.values.keys import RowKey, key_of_wrapped
from storage.values.raw import Encoded, Key, Tagged, Wrapped

_PARTITION = PARTITION.encode()


@dataclass(frozen=True)
class Naming:
    """Gives the documents of a result their keys."""

    identity: Identity
    row_key: RowKey
    has_partitions: bool = False
    """Whether each document carries its partition, whose prefix its key then starts with."""

    def row(self, document: Encoded) -> Row | Encoded:
        """The row, or its value alone if only its content identifies it."""
        prefix, own = self.without_partition(document)
        identity, value = self.identity.of(own)
        if identity is None:
            return document if self.has_partitions else value
        return Row(prefix + self.key(identity), identity, value)

    def occurrence(self, document: Encoded, number: int) -> Row:
        prefix, own = self.without_partition(document)
        identity, value = self.identity.of(own)
        identity = identity or identity_by_content(value, number)
        return Row(prefix + self.key(identity), identity, value)

    def key(self, identity: Wrapped) -> str:
        try:
            return key_of_wrapped(identity, self.row_key)
        except Exception as error:
            raise hook_failed(
                f"`row_key` failed for {raw.loosely(identity)['k']!r:.200}: {error!r}."
            ) from error

    def table_key(self, key: str) -> Key:
        """The key under which a table has the rows with this key."""
        if not self.has_partitions:
            return raw.key_of(raw.tagged(key))
        prefix, own = split_key(key)
        return raw.key_of(raw.array([value_in(prefix), raw.tagged(own)]))

    def without_partition(self, document: Encoded) -> tuple[str, Encoded]:
        """The prefix, and the document as the user's pipeline gave it."""
        if not self.has_partitions:
            return "", document
        fields = raw.elements(document)
        partition = next(value for name, value in fields if name == _PARTITION)
        own = raw.joined(field for field in fields if field[0] != _PARTITION)
        return prefix_of(raw.fields(raw.inner(partition))[b"v"]), own


def row_key_in(table_key: Wrapped) -> str:
    """The inverse of `Naming.table_key`."""
    value = raw.unwrap(table_key)
    if raw.kind_of(value) != raw.ARRAY:
        return raw.text(value)
    partition, own = raw.items(value)
    return prefix_of(partition) + raw.text(own)


def group_key(prefix: str, id_: Tagged | None = None) -> Key:
    """The key of a partition's group that has this `_id`. With none, it is below all of the partition's."""
    fields = {_PARTITION: raw.nested({b"v": value_in(prefix)})}
    return raw.key_of(raw.nested(fields | {b"k": id_} if id_ else fields))


def identity_in(key: Key) -> Wrapped:
    """The wrapped `_id` in a `group_key`."""
    return raw.wrap(raw.field(raw.inner(raw.unwrap(key)), b"k"))


def prefix_in(key: Key) -> str:
    """The prefix of the partition that a `group_key` or a `Naming.table_key` is in."""
    value = raw.unwrap(key)
    first = raw.first_value(raw.inner(value))
    return prefix_of(first if raw.kind_of(value) == raw.ARRAY else raw.first_value(raw.inner(first)))


def prefix_of(partition: Tagged) -> str:
    """Of a tagged value. It is the same for all that MongoDB holds equal, and tells the value."""
    return f"{raw.unwrap(raw.key_of(partition)).hex()}/"


def value_in(prefix: str) -> Tagged:
    """The inverse of `prefix_of`."""
    return Tagged(bytes.fromhex(prefix.removesuffix("/")))


def split_key(key: str) -> tuple[str, str]:
    prefix, _, own = key.partition("/")
    return f"{prefix}/", own


@lru_cache(maxsize=256)
def partition_in(prefix: str) -> Any:
    """None if no partition can have that value, such as binary data that is no UUID."""
    value = value_in(prefix)
    try:
        partition = checked_partition(raw.decoded(value))
    except StorageError:
        return None
    return partition if raw.tagged(partition) == value else None
