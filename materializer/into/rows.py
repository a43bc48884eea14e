"""Finding a view's stored rows by what their documents hold, and the other way round.

A row's identity is its `on` values. Its stored `_id` is that identity, or else holds its key, which is the
identity as text. So the target needs no further index, and a deleted row's `_id` still tells its documents.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from bson import json_util
from bson.codec_options import DatetimeConversion
from bson.errors import BSONError

from materializer.into.matching import Match, Matcher, Values
from materializer.targets.naming import partition_in, prefix_of
from storage import default_row_key
from storage.values import raw
from storage.values.form import Form
from storage.values.keys import clash_key, key_of_wrapped, plain_key
from storage.values.raw import Encoded, Tagged, Wrapped

_JSON = json_util.RELAXED_JSON_OPTIONS.with_options(datetime_conversion=DatetimeConversion.DATETIME_AUTO)
_NOT_JSON = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError, BSONError)


class UnreadableKey(Exception):
    """A row's key does not tell its identity, so any document may be the row's."""


@dataclass(frozen=True)
class StoredRows:
    """The layout of one view's rows in its target."""

    matcher: Matcher
    target: str
    form: Form
    has_tenants: bool
    """Whether the view has `partition_by`. The `form` is then that of any one partition."""

    def ids_of(self, match: Match) -> list[Tagged]:
        """Give each `_id` under which the row may be stored."""
        form = replace(self.form, partition=partition_in(match.tenant)) if self.has_tenants else self.form
        if form.partition is None and raw.kind_of(value := raw.unwrap(match.identity)) != raw.DOCUMENT:
            return [value]
        key = key_of_wrapped(match.identity, default_row_key)
        keys = key, clash_key(key, match.identity)
        return [raw.unwrap(form.stored_id_raw(each, match.identity)) for each in keys]

    def load(self, stored: Encoded) -> tuple[Match | None, Values]:
        """Give what a stored row's documents are found by, and the values that they should have."""
        tenant = _parts(raw.stored_id(stored)).get(b"_partition") if self.has_tenants else None
        return self.matcher.row(self.form.load_raw(stored), prefix_of(tenant) if tenant else "")

    def matches_of(self, stored_ids: Iterable[Wrapped]) -> set[Match]:
        """Give at least the matches of the rows with these `_id`s, whether or not they still exist."""
        found = (
            self.matcher.match(self.matcher.values_in(identity), tenant)
            for stored_id in stored_ids
            for identity, tenant in self._identities(raw.unwrap(stored_id))
        )
        return set(filter(None, found))

    def _identities(self, stored_id: Tagged) -> Iterator[tuple[Tagged, str]]:
        parts = _parts(stored_id)
        key, partition = parts.get(b"_key"), parts.get(b"_partition")
        if key is None or raw.kind_of(key) != raw.TEXT:
            yield stored_id, ""
            return
        tenant, only = prefix_of(partition) if partition else "", self.form.partition
        if not self.has_tenants and only is not None and tenant != prefix_of(raw.tagged(only)):
            return  # another view shares the target
        text, tenant = plain_key(raw.text(key)), tenant if self.has_tenants else ""
        if "\\x" in text:  # the escape for a byte that is not UTF-8
            raise UnreadableKey
        yield raw.tagged(text), tenant
        with suppress(*_NOT_JSON):  # then only a text can have had this key
            yield raw.tagged(json_util.loads(text, json_options=_JSON)), tenant


def _parts(stored_id: Tagged) -> dict[bytes, Tagged]:
    return raw.fields(raw.inner(stored_id)) if raw.kind_of(stored_id) == raw.DOCUMENT else {}
