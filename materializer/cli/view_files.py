"""Reading and checking the views of files, with every fault reported at its place."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from typer import Exit

from materializer.cli.output import complain
from materializer.client import Explanation, Views
from materializer.databases import sibling
from materializer.deploy.declared import footprint, valid_views
from materializer.errors import ViewError
from materializer.files import ViewFile, files_under, read_views, unread_mentions
from materializer.views.definition import Definition
from materializer.views.dependencies import cycles, upstream_views
from storage.log import list_indexes, log_id
from storage.server.driver import Database, Document


def read_files(paths: Sequence[Path], name: str | None, source: str | None) -> list[ViewFile]:
    """A file that is named twice, such as by itself and through its folder, is read once."""
    found: dict[str, Path] = {}
    for path in (each for given in paths for each in files_under(given)):
        found.setdefault(os.path.realpath(path), path)
    files, faults = [], []
    for path in found.values():
        try:
            files += read_views(path, name=name, source=source)
        except ViewError as error:
            faults.append(str(error))
    refuse(faults)
    return files


async def explain_each(views: Views, files: Sequence[ViewFile]) -> list[Explanation]:
    """Explain each view, which makes the same checks as declaring it."""
    explanations, faults = [], []
    for file in files:
        try:
            explanations.append(await views.explain(file.definition))
        except ViewError as error:
            faults.append(f"{file.where}: {error}")
    refuse(faults)
    return explanations


def refuse_other_databases(files: Sequence[ViewFile], database: str) -> None:
    refuse(
        [
            f"{file.where}: The script chooses the database {file.database!r}, and this command works on "
            f"{database!r}. Name the script's database with --database, or take the choice out of the "
            f"script. To read there and keep the rows here, end with a $merge into the db {database!r}."
            for file in files
            if file.database not in (None, database)
        ]
    )


async def refuse_narrowing_hints(files: Sequence[ViewFile], db: Database) -> None:
    """Refuse a script that reads only the documents of a sparse or partial index. A view reads them all."""
    refuse(
        [
            f"{file.where}: The hint names the index {index['name']!r}, which leaves out documents that a "
            "view would read. Remove the hint, and write the index's condition as a $match."
            for file in files
            if file.hint is not None
            for index in await list_indexes(
                sibling(db, file.definition.get("source_database")), file.definition["source"]
            )
            if file.hint in (index["name"], dict(index["key"]))
            and (index.get("sparse") or "partialFilterExpression" in index)
        ]
    )


def refuse_rivals(files: Sequence[ViewFile], declared: Sequence[Document]) -> None:
    """Refuse two views with the same name or target partition, among the files and the views that stay."""
    refuse(list(_repeated_names(files)))
    refuse(list(_shared_targets(files, declared)))


def refuse_unread(paths: Sequence[Path], pruned: Sequence[str]) -> None:
    """Refuse to prune a view whose file may still be in a folder, under a suffix that is not read."""
    refuse(
        [
            f"{file} may define the view {name!r}, which --prune would remove because that file is not "
            "read. Nothing was written. To keep the view, give the file the suffix .yaml, .json or .js. "
            "To remove the view, move the file out of the folder, or run `materializer remove`."
            for file, name in unread_mentions(paths, pruned)
        ]
    )


def refuse_cycles(files: Sequence[ViewFile], explanations: Sequence[Explanation]) -> None:
    footprints = {}
    for file, explanation in zip(files, explanations, strict=True):
        view = Definition.parse(file.definition)
        footprints[view.name] = footprint(view, (cost.collection for cost in explanation.collections))
    members = cycles(upstream_views(footprints))
    refuse(
        [
            f"{file.where}: The view {name!r} would read its own rows, in the cycle "
            f"{', '.join(members[name])}. Change a source or a target."
            for file in files
            if (name := file.definition["_id"]) in members
        ]
    )


def _repeated_names(files: Sequence[ViewFile]) -> Iterator[str]:
    first: dict[str, ViewFile] = {}
    for file in files:
        name = file.definition["_id"]
        if (other := first.setdefault(name, file)) is not file:
            yield f"{file.where}: The view {name!r} is already defined at {other.where}. Rename one."


def _shared_targets(files: Sequence[ViewFile], declared: Sequence[Document]) -> Iterator[str]:
    replaced = [file.definition["_id"] for file in files]
    owners: dict[str, list[Definition]] = {}
    for view in valid_views(document for document in declared if document["_id"] not in replaced):
        owners.setdefault(view.target, []).append(view)
    for file in files:
        view = Definition.parse(file.definition)
        others = owners.setdefault(view.target, [])
        if rival := next((other for other in others if _overlap(view, other)), None):
            yield (
                f"{file.where}: The views {view.name!r} and {rival.name!r} would both write to the same "
                f"partition of {view.target!r}. Give one another target or partition."
            )
        others.append(view)


def _overlap(one: Definition, other: Definition) -> bool:
    if one.partition is None or other.partition is None:
        return True
    return log_id(one.target, one.partition) == log_id(other.target, other.partition)


def refuse(faults: Sequence[str]) -> None:
    for fault in faults:
        complain(fault)
    if faults:
        raise Exit(1)
