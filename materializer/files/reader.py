"""A file to the views that it defines."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from materializer.errors import ViewError
from materializer.files.chores import Chore, settle_chore
from materializer.files.commands import named_database, read_command
from materializer.files.draft import ParsedView, document_drafts, is_stage
from materializer.files.formats import parse_file
from materializer.files.output_stage import pipeline_draft, settle_databases
from materializer.files.present import settle_present
from materializer.literals import Command, Literal, Place


@dataclass(frozen=True)
class ViewFile:
    """One view of a file: its document, not yet validated, sentences for its author, and `file:line`."""

    definition: dict[str, Any]
    notes: tuple[str, ...]
    where: str
    database: str | None = None
    """The database that a script writes it to, by its last stage or `use`, `getSiblingDB` or `connect`."""
    hint: Any = None
    """The name or the keys of the index that a script makes its pipeline read."""


def read_views(path: Path, *, name: str | None = None, source: str | None = None) -> list[ViewFile]:
    """The views in order, at least one, or a ViewError. `name` and `source` fill what the file lacks."""
    found = list(_drafts_and_chores(parse_file(path)))
    drafts = [each for each in found if isinstance(each, ParsedView)]
    for draft in drafts:
        settle_present(draft)
        settle_databases(draft)
        _fill(draft, "_id", "name", name)
        _fill(draft, "source", "source", source)
        if draft.from_pipeline:
            _complete(draft, path.stem.removesuffix(".mongodb"))
    for chore in found:
        if isinstance(chore, Chore):
            settle_chore(chore, drafts)
    if not drafts:
        raise ViewError(f"{path} defines no view.", "Write a document with _id, source and pipeline.")
    _refuse_repeated_names(drafts)
    return [
        ViewFile(draft.fields, tuple(draft.notes), f"{path}:{draft.place.line}", draft.database, draft.hint)
        for draft in drafts
    ]


def _drafts_and_chores(statements: Sequence[Literal | Command]) -> Iterator[ParsedView | Chore]:
    in_use = None
    drafts: Sequence[ParsedView | Chore]
    for statement in statements:
        database = in_use
        if isinstance(statement, Command):
            database = named_database(statement) or in_use
            in_use = database if statement.steps[0] == "use" else in_use
            drafts = read_command(statement)
        elif isinstance(statement.value, list) and statement.value and is_stage(statement.value[0]):
            drafts = [pipeline_draft(statement.value, statement.place)]
        else:
            drafts = document_drafts(statement)
        for draft in drafts:
            if isinstance(draft, ParsedView):
                draft.database = database
            yield draft


def _fill(draft: ParsedView, field: str, word: str, given: str | None) -> None:
    if given is not None and (own := draft.fields.setdefault(field, given)) != given:
        draft.notes.append(f"The file gives the {word} {own!r}, so {given!r} is not used.")


def _complete(draft: ParsedView, default_name: str) -> None:
    if "source" not in draft.fields:
        raise draft.place.refuse(
            "This pipeline does not say which collection it reads.",
            "Pass --source COLLECTION, or write db.COLLECTION.aggregate([...]) in a .js file.",
        )
    draft.fields = {"_id": default_name, "source": None} | draft.fields


def _refuse_repeated_names(drafts: list[ParsedView]) -> None:
    seen: dict[str, Place] = {}
    for draft in drafts:
        if isinstance(name := draft.fields.get("_id"), str):
            if name in seen:
                raise draft.place.refuse(
                    f"The view {name!r} is already defined on line {seen[name].line}.",
                    "Give each its own name: an _id, or a final $merge.",
                )
            seen[name] = draft.place
