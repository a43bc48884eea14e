"""The field `history` of a target's record: what its rows are like, and what is being done to them.

For daily totals that are half way through their first `migrate`:

    {shape: {key: {"the _id of the $group": "5c1e…", …}, fields: ["_id.day", "billable", "qty"]},
     migrate: "9f02…", migrated: ["9f02…"], migration: {stages: BinData(…), after: BinData(…)}, …}
"""

from dataclasses import asdict, dataclass, field
from typing import Self

from materializer.pipeline.analysis.identity import identify
from materializer.pipeline.analysis.lineage import OTHERS, last_group_of, row_of
from materializer.pipeline.stages import path_of
from materializer.plan import Plan, rewrites
from materializer.views.definition import Definition
from storage.server.driver import Document


@dataclass(frozen=True)
class History:
    shape: Document | None = None
    """That of the stored rows, as `shape_of` gives it. None until a release that keeps it opens the view."""
    replaced: Document | None = None
    """The `shape` before the last edit. The rows still have it if the view was last right at `right_at`."""
    migrate: str | None = None
    """A digest of the `migrate` that the view had when it was last opened."""
    migrated: list[str] = field(default_factory=list)
    """The digests of all that it has ever had."""
    takeover: Document | None = None
    """While documents become rows: whether those `copied` from a target are at hand, and `after` which."""
    migration: Document | None = None
    """While rows are migrated: the `stages` as BSON, and the `_id` `after` which the old rows begin."""
    erased_by: list[str] = field(default_factory=list)
    """The date fields by which erased rows were frozen."""

    @classmethod
    def of(cls, record: Document | None) -> Self:
        return cls(**(record or {}).get("history", {}))

    def document(self) -> Document:
        return asdict(self)


def shape_of(view: Definition, plan: Plan) -> Document:
    """Describe the rows' `key`, by parts that a message can name, and list their `fields`."""
    row = row_of(view.pipeline)
    identity, _ = identify(rewrites.spell_out_groups(view.pipeline), view.key_fields, by_content=False)
    collation = {name: value for name, value in sorted((plan.collation or {}).items()) if name != "version"}
    key = {
        "`key_fields`": view.key_fields,
        "the _id of the $group": last_group_of(view.pipeline).digest,
        "what identifies a row": [
            identity.kind,
            *(row.at(path_of(path)).digest for path in view.key_fields or ["_id"]),
        ],
        "the collation": None if collation.get("locale", "simple") == "simple" else collation,
    }
    fields = {*row.names(), *([OTHERS] if row.origin else []), *filter(None, [view.stamp])}
    return {"key": key, "fields": sorted(fields)}


def top_level(fields: list[str]) -> set[str]:
    """The top-level fields that every row is known to be given, by a shape's `fields`."""
    return {path_of(name)[0] for name in fields if name != OTHERS and not name.startswith("-")}
