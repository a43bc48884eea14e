"""What applying files does to each view."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Literal

from pymongo.errors import OperationFailure

from materializer.client import Explanation, Verification, Views
from materializer.client.estimating import Estimate
from materializer.client.missing import missing_collections
from materializer.deploy.declared import readers_of, valid_views
from materializer.deploy.differences import diff, is_same
from materializer.deploy.sets import Leftovers
from materializer.errors import ViewError
from materializer.files import ViewFile
from materializer.views.definition import Definition
from storage.server.driver import Database, Document
from storage.server.faults import Fault, fault_of, message_of


@dataclass
class Change:
    name: str
    action: Literal["create", "update", "keep", "remove"]
    notes: list[str]
    old: Document | None = None
    file: ViewFile | None = None
    """None for a view that the files no longer have."""
    explanation: Explanation | None = None
    input_notes: list[str] = field(default_factory=list)
    """Sentences on collections that it reads and that are missing or about to change."""
    missing: dict[str, str] = field(default_factory=dict)
    """The collections that it names and that do not exist, each with its sentence."""
    rows: Verification | None = None
    estimate: Estimate | None = None
    taken_over: int = 0
    """How many documents that no view wrote become frozen rows."""
    migrates: bool = False

    @property
    def diff(self) -> list[str]:
        if self.action == "keep":
            return []
        return diff(
            self.old, self.new, f"{self.name} (declared)", self.file.where if self.file else "(removed)"
        )

    @property
    def new(self) -> Document | None:
        """The file's view as it would be declared."""
        return _as_declared(self.file.definition, self.old) if self.file else None

    @property
    def stored_rows(self) -> int:
        return self.rows.rows - self.rows.missing + self.rows.extra if self.rows is not None else 0


@dataclass(frozen=True)
class RowLimit:
    """A number of rows, or a percentage of those that a view has."""

    amount: Fraction
    is_percent: bool
    text: str

    def is_exceeded_by(self, change: Change) -> bool:
        most = self.amount * change.stored_rows / 100 if self.is_percent else self.amount
        return change.rows is not None and change.rows.extra > most


async def changes_of(
    db: Database,
    explained: Sequence[tuple[ViewFile, Explanation]],
    declared: Mapping[str, Document],
    leftovers: Leftovers,
) -> list[Change]:
    """Give the changes to the files' views, in their order, and then those to the set's leftover views."""
    documents = {**declared, **{each.name: file.definition for file, each in explained}}
    views = list(valid_views(documents.values()))
    reads = {each.name: [cost.collection for cost in each.collections] for _, each in explained}
    for view in valid_views(file.definition for file, _ in explained):
        reads[view.name] += view.unpartitioned
    missing = await missing_collections(db, reads, (v for v in views if v.name not in leftovers.removable))
    changes = []
    for file, explanation in explained:
        name, old = explanation.name, declared.get(explanation.name)
        notes = [*file.notes, *explanation.warnings]
        change = Change(
            name, "create", notes, old, file, explanation, [*missing[name].values()], missing[name]
        )
        if old is not None:
            change.action = "keep" if is_same(old, _as_declared(file.definition, old)) else "update"
        changes.append(change)
    if leftovers.removable:
        changes += await _removals(db, leftovers.removable, documents, views)
    return changes + [Change(name, "keep", [why]) for name, why in leftovers.spared.items()]


async def count_rows(views: Views, db: Database, changes: Sequence[Change]) -> None:
    """Run the pipelines of views that the files have, compare with the stored rows, and estimate sizes."""
    edited = (change.file.definition for change in changes if change.file and change.action != "keep")
    changing = {view.target for view in valid_views(edited)}
    for change in changes:
        if change.file and change.explanation:
            change.estimate = await _estimate(views, db, change)
            if change.estimate is None:
                change.input_notes.append("The rows cannot be counted until a daemon has found what to skip.")
                continue
            change.rows = change.estimate.changes
            if change.rows.skipped:
                change.input_notes.append(
                    "The counts leave out what `materializer failures` lists, and stopped partitions."
                )
            change.input_notes += [
                f"The counts are from the present rows of {target!r}, which would change."
                for target in sorted(changing & {cost.collection for cost in change.explanation.collections})
            ]


async def _estimate(views: Views, db: Database, change: Change) -> Estimate | None:
    """None if the view is going to skip what fails, and no count is needed to tell that it loses no row."""
    assert change.file is not None
    try:
        return await views.estimate(change.file.definition)
    except OperationFailure as error:
        if fault_of(error) is not Fault.OF_THE_VIEW:
            raise
        cause = (
            f"{change.file.where}: The rows cannot be counted, as the pipeline fails: {message_of(error)}."
        )
    view, advice = Definition.parse(change.file.definition), "Correct the pipeline or the document."
    if view.on_error == "skip":
        is_empty = view.into is None and await db[view.target].find_one({}, {"_id": 1}) is None
        if is_empty or _only_begins_to_skip(change):
            return None
        if change.old and change.old.get("on_error") != "skip":
            advice += " Or first apply `on_error: skip` alone, and then the rest of the edit."
    raise ViewError(cause, advice, code="pipeline_failed")


def _only_begins_to_skip(change: Change) -> bool:
    old, new = (
        {name: value for name, value in (each or {}).items() if name not in ("on_error", "max_skipped")}
        for each in (change.old, change.new)
    )
    return is_same(old, new)


async def _removals(
    db: Database, names: Sequence[str], declared: Mapping[str, Document], views: Sequence[Definition]
) -> list[Change]:
    readers = await readers_of(db, names, declared)
    # A view that is only renamed hands its target on, and so its readers lose nothing.
    kept_up = [(view.target, view.partition) for view in views if view.name not in names]
    renamed = {view.name for view in views if (view.target, view.partition) in kept_up}
    return [
        Change(name, "remove", [] if name in renamed else [left_behind(readers[name])], declared[name])
        for name in names
    ]


def left_behind(readers: Sequence[str]) -> str:
    """Say what becomes of the rows of a removed view."""
    if not readers:
        return "Its rows stay in the target."
    return (
        f"Its rows stay in the target and no longer change, though read by {', '.join(map(repr, readers))}."
    )


def _as_declared(new: Document, old: Document | None) -> Document:
    """Give the document as it will be stored, which keeps `paused` if the file leaves it out."""
    return {"paused": old["paused"], **new} if old and "paused" in old else new
