"""Queries on the live rows of one partition."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from storage.server.driver import Document
from storage.values.form import Form

Sort: TypeAlias = Mapping[str, Any] | Sequence[tuple[str, Any]] | str

_LOGICAL = ("$and", "$or", "$nor")


def within(scope: Document, query: Mapping[str, Any] | None, *, own_ids: bool) -> Document:
    """Limit the user's filter to the scope. Without `own_ids`, a row's `_id` is stored in `_kid`."""
    if not query:
        return scope
    return {"$and": [scope, query if own_ids else _on_kid(query)]}


def sort_keys(sort: Sort, *, own_ids: bool) -> list[tuple[str, Any]]:
    pairs: Iterable[tuple[str, Any]]
    pairs = [(sort, 1)] if isinstance(sort, str) else sort.items() if isinstance(sort, Mapping) else sort
    return [(path if own_ids else stored_path(path), direction) for path, direction in pairs]


def stored_path(path: str) -> str:
    """Where a field of a row is when the stored `_id` is not the row's own."""
    return "_kid" + path[3:] if path.split(".")[0] == "_id" else path


def row_path(path: str) -> str:
    """The inverse of `stored_path`."""
    return "_id" + path[4:] if path.split(".")[0] == "_kid" else path


def has_own_ids(form: Form) -> bool:
    return form.partition is None


def _on_kid(query: Mapping[str, Any]) -> Document:
    return {
        stored_path(name): [_on_kid(part) for part in value] if name in _LOGICAL else value
        for name, value in query.items()
    }
