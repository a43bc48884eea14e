"""Deciding what a definition means for the rows that its target has. `apply` and the daemon both ask here."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from bson import Timestamp

from materializer.errors import ViewError
from materializer.pipeline.effects import fields_set, top_of
from materializer.pipeline.stages import REPLACERS, Pipeline, name_of
from materializer.plan import Plan
from materializer.targets.freeze_record import floors_under, other_records
from materializer.targets.freezing import GRACE, Horizon, expired_by
from materializer.targets.history.migration import Migration, digest_of_stages, pending
from materializer.targets.history.record import History, shape_of, top_level
from materializer.targets.history.stored import StoredRows
from materializer.targets.history.takeover import BEGINNING, Takeover
from materializer.targets.placement import Placement
from materializer.views.definition import Definition
from storage.server.driver import Database, Document, bookkeeping

_NAMED = 10


class Standing(NamedTuple):
    """Where a view stands with the rows of one target."""

    right_at: Timestamp | None = None
    """The last cut at which they were right, if it has ever finished a build there."""
    is_first_build: bool = False
    """Whether they are all from a build that began with an empty target, and has not ended."""

    @classmethod
    def of(cls, checkpoint: Document, placement: Placement) -> "Standing":
        freezing = checkpoint.get("freezing", {})
        if freezing.get("target", placement.id) != placement.id:
            return cls()
        right_at = checkpoint.get("right_at" if checkpoint.get("torn") else "time") or freezing.get(
            "whole_at"
        )
        return cls(right_at, right_at is None and freezing.get("is_thawed") is True)


class Verdict(NamedTuple):
    history: History
    """What the target's record has to say, with the work that is to be done."""
    taken_over: int = 0
    """How many documents become frozen rows."""


@dataclass(frozen=True)
class Edit:
    """A view's definition, new or unchanged, before its target's `record` has heard of it. It only reads."""

    db: Database
    view: Definition
    plan: Plan
    placement: Placement
    record: Document
    standing: Standing
    now: Timestamp

    async def judge(self, unrecorded: Document | None = None) -> Verdict:
        """Raise if frozen rows would be wrong. `unrecorded` is their shape, for a record that has none."""
        view, old, shape = self.view, History.of(self.record), shape_of(self.view, self.plan)
        if self._horizon.floors and view.form != "versioned":
            raise ViewError(
                "The target has frozen rows, which the form 'generations' would lose.",
                "Change the form back, or give the view a new `target`.",
                code="refused",
            )
        digest = None if self._stages is None else digest_of_stages(self._stages)
        moved = [] if self.standing.right_at else await other_records(self.db, view)
        earlier = [history for history in map(History.of, moved) if history.shape]
        old = self._after_a_move(old, earlier, digest) if earlier else old
        migrated = list(dict.fromkeys([*old.migrated, *filter(None, [digest])]))
        new = replace(old, shape=shape, replaced=None, migrate=digest, migrated=migrated)
        if await self._takes_over(old):
            return await self._judge_takeover(new)
        is_unbuilt = old.replaced is not None and old.replaced["right_at"] == self.standing.right_at
        stored = old.replaced["shape"] if old.replaced and is_unbuilt else old.shape
        stored = stored or unrecorded or (earlier[0].shape if earlier else None) or shape
        # `[]` changes no row, so it can be used again, though not by being left in the file.
        is_fresh = digest not in (None, old.migrate) and not (self._stages and digest in old.migrated)
        if (stored == shape and not is_fresh) or self.standing.is_first_build or not await self._has_rows():
            return Verdict(new)
        if is_fresh and stored["key"] == shape["key"]:
            added = top_level(shape["fields"]) - top_level(stored["fields"]) - {view.stamp}
            return Verdict(await self._with_migration(new, added))
        if frozen := await self._count_frozen():
            raise self._refusal(stored, shape, frozen)
        right_at = self.standing.right_at
        return Verdict(replace(new, replaced={"shape": stored, "right_at": right_at} if right_at else None))

    @property
    def takeover(self) -> Takeover:
        return Takeover(self.db, self.view, self.plan, self.placement)

    @property
    def rows(self) -> StoredRows:
        view = self.view
        return StoredRows(self.db, view.target, self.placement.form, view.partition_by, view.collation)

    def migration(self, rows: StoredRows) -> Migration:
        return Migration(rows, self.view, self._horizon.fields, self.now)

    async def _takes_over(self, old: History) -> bool:
        """Once a view has been built, a document that someone else inserts is a stray, and no history."""
        view = self.view
        may = view.freeze and view.overwrite_target and self.standing.right_at is None
        return bool(may) and old.takeover is None and await self.takeover.is_due()

    def _after_a_move(self, own: History, earlier: Sequence[History], digest: str | None) -> History:
        """Add the migrations of views with `partition` to one with `partition_by`, or the reverse."""
        if any(each.migration for each in earlier):
            raise _half_way()
        lacks_it = own.shape is not None and self.view.partition_by is not None
        has_run = {digest in each.migrated for each in earlier} | ({False} if lacks_it else set())
        if self._stages and digest not in own.migrated and len(has_run) > 1:
            raise ViewError(
                f"`freeze.migrate` has run on only some partitions of {self.view.target!r}.",
                "Run it on each of the others, in a view with `partition`. Then give this one `migrate: []`.",
                code="migrate_failed",
            )
        migrated = list(dict.fromkeys(each for history in (own, *earlier) for each in history.migrated))
        return replace(own, migrated=migrated, migrate=own.migrate if own.shape else earlier[0].migrate)

    async def _judge_takeover(self, new: History) -> Verdict:
        """Documents that have the rows' fields are not migrated: a restored copy may have been already."""
        assert new.shape is not None
        wanted = top_level(new.shape["fields"]) - {self.view.stamp}
        survey = await self.takeover.survey(self.placement.form.scope, self.now, wanted)
        new, lacking = replace(new, takeover=BEGINNING), survey.lacking
        if survey.frozen_lacking and self._stages is None:
            raise ViewError(
                f"Documents of {self.view.target!r} that would become frozen rows lack "
                f"{_listed(survey.frozen_lacking)}, which the view's rows have.",
                _how_to_migrate(survey.frozen_lacking),
                code="frozen_fields_changed",
            )
        return Verdict(await self._with_migration(new, lacking) if lacking else new, survey.frozen)

    async def _with_migration(self, new: History, added: Collection[str]) -> History:
        if not (stages := self._stages):
            return new
        if new.migration is not None:
            raise _half_way()
        unset = set(added) - {top_of(name) for stage in stages for name in fields_set(stage)}
        if unset and not REPLACERS.intersection(map(name_of, stages)):
            raise ViewError(
                f"`freeze.migrate` does not set {_listed(unset)}, which the old rows lack.",
                'Set each there. To leave one out of the old rows, set it to "$$REMOVE".',
                code="frozen_fields_changed",
            )
        migration = pending(stages, added if new.takeover else ())
        await self.migration(self.rows).try_out(
            migration, self.placement.form.scope if new.takeover else None
        )
        return replace(new, migration=migration)

    async def _has_rows(self) -> bool:
        target = bookkeeping(self.db, self.view.target)
        return await target.find_one(self.placement.form.rows(), {"_id": 1}) is not None

    async def _count_frozen(self) -> int:
        horizon, frozen = self._horizon, 0
        if horizon.fields:
            async for page in self.rows.pages():
                frozen += sum(horizon.is_frozen(each.row, each.prefix) for each in page)
        return frozen

    def _refusal(self, stored: Document, shape: Document, frozen: int) -> ViewError:
        rows = f"the {frozen:,} frozen row{'s' * (frozen != 1)} of {self.view.target!r}"
        if part := next((part for part, value in shape["key"].items() if stored["key"][part] != value), None):
            return ViewError(
                f"The view changes {part}, and so the key of {rows}. Those cannot be computed again, and "
                "documents would count twice or not at all.",
                "Go back to the earlier definition, or give this one a new `target`: the old keeps its rows.",
                code="frozen_key_changed",
            )
        old, new = set(stored["fields"]), set(shape["fields"])
        changes = [
            f"{verb} {_listed(names)}"
            for verb, names in (("adds", new - old), ("removes", old - new))
            if names
        ]
        return ViewError(
            f"The view {' and '.join(changes)}, so {rows} would have other fields than the rest."
            + " Its `freeze.migrate` was used for an earlier edit." * (self._stages is not None),
            _how_to_migrate(top_level(sorted(new - old)))
            + " To use [] again, first apply the earlier definition without it." * (self._stages == []),
            code="frozen_fields_changed",
        )

    @property
    def _stages(self) -> Pipeline | None:
        return self.view.freeze.migrate if self.view.freeze else None

    @cached_property
    def _horizon(self) -> Horizon:
        """The rows that a rebuild would keep: also those whose documents may have expired in an outage."""
        rule, right_at = self.view.freeze, self.standing.right_at or self.now
        floors = floors_under(self.record, rule, right_at, now=self.now)
        if rule is None:
            return Horizon.at(right_at, None, floors, None)
        leeway = self.plan.shortest_life - rule.after if self.plan.shortest_life else GRACE
        second = min(max(expired_by(self.now, leeway) / 1000, 0), self.now.time)
        expired = Timestamp(math.ceil(second), 0)
        return Horizon.at(max(right_at, expired), rule, floors, self.plan.zone)


def _half_way() -> ViewError:
    return ViewError(
        "The rows are half way through an earlier `freeze.migrate`.",
        "Declare the view as it was then until it is ok, and then declare this one.",
        code="migrate_failed",
    )


def _how_to_migrate(added: Collection[str]) -> str:
    example = f"[{{$set: {{{min(added):.80}: …}}}}]" if added else "[{$unset: …}]"
    return (
        f"Give `freeze.migrate` stages for the old rows, such as {example}, or [] to keep them as they are. "
        "Or give the view a new `target`."
    )


def _listed(names: Collection[str]) -> str:
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return ", ".join(f"{name!r:.80}" for name in sorted(names)[:_NAMED]) + more
