"""The fields that a view with `into` owns on the application's documents, and what it may not own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from materializer.databases import qualified
from materializer.errors import ViewError
from materializer.pipeline.analysis.fields import paths_needed
from materializer.pipeline.analysis.given import fields_given, is_within, leaves, overlap
from materializer.pipeline.analysis.identity import Identity
from materializer.pipeline.effects import top_of
from materializer.pipeline.facts import Facts
from materializer.pipeline.stages import Pipeline, kind_of
from materializer.plan.written import written
from materializer.views.definition import Definition
from storage.server.driver import Document

_MOST_FIELDS = 1000


@dataclass(frozen=True)
class Owned:
    """What `into` means for one view, with its defaults filled in. All paths are dotted."""

    database: str | None
    """The view's `source_database`, in which the collection is."""
    collection: str
    on: tuple[str, ...]
    """The fields by which a document finds its row, in the order that they have in the row's identity."""
    fields: tuple[str, ...]
    default: Document
    """Stands in for the row of a document that has none."""
    tenant_field: str | None
    partition: Any
    """The one tenant whose documents it keeps, or None for all documents."""

    @property
    def qualified(self) -> str:
        return qualified(self.database, self.collection)

    @property
    def matched_by(self) -> tuple[str, ...]:
        """All fields that decide which row a document has."""
        return tuple(dict.fromkeys([*filter(None, [self.tenant_field]), *self.on]))

    @property
    def watched(self) -> frozenset[str]:
        """The top-level fields in which a change can make a document wrong."""
        return frozenset(map(top_of, (*self.fields, *self.matched_by)))


def owned_by(view: Definition, pipeline: Pipeline, identity: Identity, partition_field: str) -> Owned:
    """Work out what a view with `into` owns. `pipeline` is its own, with standard views inlined."""
    into = view.into
    assert into is not None
    tenant_field = view.partition_by
    if view.partition is not None:
        tenant_field = view.partition_field or partition_field
    given, on = fields_given(pipeline), identity.fields or ("_id",)
    fixed = ["_id", *on, *filter(None, [tenant_field, view.stamp])]
    if into.fields is None and given is None:
        raise ViewError(
            "The pipeline passes on fields that it does not name, so it is not known which ones `into` owns.",
            "End the pipeline with a $project of the fields to keep.",
        )
    fields = into.fields or [path for path in given or () if not any(is_within(path, each) for each in fixed)]
    _refuse_unfit_fields(fields, fixed)
    for path in () if given is None else (*on, *fields):
        if not any(overlap(path, each) for each in given or ()):
            raise ViewError(
                f"`into` needs the field {path!r}, which no row has.", "Correct the name or the pipeline."
            )
    if identity.repeats and not identity.fields:
        raise ViewError("Several rows could have one document's _id.", "Set `key_fields: [_id]`.")
    default = _nested(into.default, fields)
    return Owned(
        view.source_database, into.collection, on, tuple(fields), default, tenant_field, view.partition
    )


def refuse_inexact_matching(owned: Owned, pipeline: Pipeline) -> None:
    """Raise if a collation can give a key many spellings, since documents are matched by only one."""
    if owned.on != ("_id",) or any(kind_of(stage).replaces and kind_of(stage).merges for stage in pipeline):
        raise ViewError(
            "The view has a collation, its own or its source's, and `into` matches texts exactly. A row "
            "would miss the documents that spell its key in another way.",
            "Set `collation: {locale: simple}`.",
            code="refused",
        )


def first_read(
    view: Definition, facts: Mapping[str, Facts], top_level: frozenset[str] | None, owned: Owned
) -> str | None:
    """Give an owned field that can affect a view's rows, given the `top_level` fields that it reads there."""
    suspects = [path for path in owned.fields if top_level is None or top_of(path) in top_level]
    if top_level is None or not suspects:
        return next(iter(suspects), None)
    source, pipeline, *_ = written(view, facts, {})
    paths = paths_needed(source, pipeline).get(owned.collection)
    return next(
        (each for each in suspects if paths is None or any(not p or overlap(each, p) for p in paths)), None
    )


def _refuse_unfit_fields(fields: list[str], fixed: list[str]) -> None:
    if not 0 < len(fields) <= _MOST_FIELDS:
        raise ViewError(
            f"`into` would own {len(fields):,} fields, and it needs from 1 to {_MOST_FIELDS:,}.",
            "Make the pipeline give the fields to keep.",
        )
    for place, path in enumerate(fields):
        if other := next((each for each in fixed if overlap(path, each)), None):
            raise ViewError(
                f"`into` cannot own {path!r}, as {other!r} is the _id, in `on`, the tenant or the stamp.",
                "List in `into.fields` only the fields to keep.",
                code="refused",
            )
        if other := next((each for each in fields[:place] if overlap(path, each)), None):
            raise ViewError(f"`into.fields` has both {other!r} and {path!r}.", "Remove one of the two.")


def _nested(default: Document, fields: list[str]) -> Document:
    """Spell the dotted names of `into.default` as nested documents."""
    nested: Document = {}
    found = list(leaves(default))
    for place, (path, value) in enumerate(found):
        if not any(is_within(path, each) for each in fields):
            raise ViewError(
                f"`into.default` has {path!r}, which is not among the owned fields: {', '.join(fields)}.",
                "Correct the name, or remove it.",
            )
        if any(overlap(path, earlier) for earlier, _ in found[:place]):
            raise ViewError(f"`into.default` gives {path!r} twice.", "Remove one of the two.")
        *outer, last = path.split(".")
        inner = nested
        for name in outer:
            inner = inner.setdefault(name, {})
        inner[last] = value
    return nested
