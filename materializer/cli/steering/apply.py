"""`materializer apply`."""

import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Annotated

from typer import BadParameter, Option

from materializer.cli.configuration import load_settings
from materializer.cli.connection import with_views
from materializer.cli.options import Config, DatabaseName, DraftName, DraftSource, Json, Paths, Timeout, Uri
from materializer.cli.output import counted
from materializer.cli.progress import say_current, wait_for
from materializer.cli.steering.change_report import show_changes
from materializer.cli.view_files import (
    explain_each,
    read_files,
    refuse,
    refuse_cycles,
    refuse_narrowing_hints,
    refuse_other_databases,
    refuse_rivals,
    refuse_unread,
)
from materializer.client import Views
from materializer.client.lookback import refuse_lossy_edit
from materializer.client.member import build_member
from materializer.deploy import sets
from materializer.deploy.changes import Change, RowLimit, changes_of, count_rows
from materializer.deploy.declared import read_declared
from materializer.deploy.losses import emptying, target_refusal
from materializer.deploy.ties import new_refusals
from materializer.deploy.writing import too_large, write
from materializer.views.definition import Definition
from storage.server.driver import Database

_ROW_LIMIT = re.compile(r"\s*(?:([0-9]{1,18})|([0-9]{1,3}(?:\.[0-9]{1,9})?)\s*%)\s*")


def _row_limit(text: str) -> RowLimit:
    found = _ROW_LIMIT.fullmatch(text)
    if not found or Fraction(found[2] or 0) > 100:
        raise BadParameter("write a number of rows such as 500, or a share of up to 100% such as 10%.")
    return RowLimit(Fraction(found[1] or found[2]), bool(found[2]), text.strip())


def apply(
    paths: Paths,
    dry_run: Annotated[
        bool,
        Option("--dry-run", help="Write nothing. Show a diff, and count the rows to add, change and remove."),
    ] = False,
    set_name: Annotated[
        str | None, Option("--set", metavar="NAME", help="Record that the views belong to this set.")
    ] = None,
    prune: Annotated[
        bool, Option("--prune", help="Remove the views of the set that the files no longer have.")
    ] = False,
    max_remove: Annotated[
        RowLimit | None,
        Option(
            "--max-remove",
            metavar="ROWS",
            parser=_row_limit,
            help="Refuse an edit that would remove more of a view's rows than this, such as 500 or 10%.",
        ),
    ] = None,
    force: Annotated[
        bool,
        Option(
            "--force", help="Let a view that has rows read a missing collection, or stop for --lose-history."
        ),
    ] = False,
    wait: Annotated[bool, Option("--wait", help="Return only once the views are current.")] = False,
    timeout: Timeout = None,
    name: DraftName = None,
    source: DraftSource = None,
    json: Json = False,
    uri: Uri = None,
    database: DatabaseName = None,
    config: Config = None,
) -> None:
    """Declare the views in files and folders. All are checked, and then written in one transaction.

    A view replaces the one with its name. Views that the files do not name stay, unless they are pruned.
    """
    if wait and dry_run:
        raise BadParameter("a dry run leaves nothing to wait for.", param_hint="--wait")
    if timeout is not None and not wait:
        raise BadParameter("it limits --wait, so pass that too.", param_hint="--timeout")
    if prune and set_name is None:
        raise BadParameter("it removes only the views of a set, so pass --set NAME.", param_hint="--prune")
    if set_name is not None and not set_name.strip():
        raise BadParameter("it is empty. Name the set, such as after its repository.", param_hint="--set")
    files = read_files(paths, name, source)

    async def work(views: Views, db: Database) -> None:
        refuse_other_databases(files, db.name)
        explanations = await explain_each(views, files)
        await refuse_narrowing_hints(files, db)
        names = [each.name for each in explanations]
        declared = await read_declared(db)
        leftovers = (
            await sets.leftovers(db, set_name, names, declared) if set_name and prune else sets.Leftovers()
        )
        if leftovers.removable:
            refuse_unread(paths, leftovers.removable)
        refuse_rivals(files, [each for name, each in declared.items() if name not in leftovers.removable])
        refuse_cycles(files, explanations)
        changes = await changes_of(db, list(zip(files, explanations, strict=True)), declared, leftovers)
        edits = [change for change in changes if change.action in ("create", "update")]
        refuse(await new_refusals(db, changes, declared, views.partition_field))
        if dry_run or max_remove:
            await count_rows(views, db, changes if dry_run else edits)
        reader = await build_member(
            db, load_settings(config, uri=uri, database=database).build_read_preference
        )
        faults = [await target_refusal(db, each, views.partition_field, reader) for each in edits]
        if dry_run:
            show_changes(changes, json=json, dry_run=True)
        faults += [await emptying(db, each) for each in edits if not force]
        faults += [
            _too_many(each, max_remove) for each in edits if max_remove and max_remove.is_exceeded_by(each)
        ]
        refuse(list(filter(None, [*faults, too_large(edits)])))
        for file in (each.file for each in edits if each.file and not force):
            await refuse_lossy_edit(db, Definition.parse(file.definition))
        if dry_run:
            return
        if set_name and leftovers.removable:
            await _refuse_if_changed(db, set_name, names, leftovers.removable)
        await write(db, changes, set_name, prunes=prune)
        show_changes(changes, json=json, dry_run=False)
        if wait:
            await _wait(views, names, timeout, json)

    with_views(uri, database, config, work)


def _too_many(change: Change, limit: RowLimit) -> str:
    assert change.file and change.rows is not None
    cause = (
        f"{change.file.where}: This would remove {change.rows.extra:,} of the "
        f"{counted(change.stored_rows, 'row')} of {change.name!r}, and --max-remove is {limit.text}."
    )
    return " ".join(
        [cause, *change.input_notes, "Nothing was written. Correct the view, or raise the limit."]
    )


async def _refuse_if_changed(
    db: Database, set_name: str, names: Sequence[str], removable: Sequence[str]
) -> None:
    """Counting the rows can take minutes, in which someone else may deploy."""
    still = (await sets.leftovers(db, set_name, names, await read_declared(db))).removable
    refuse(
        [
            f"The view {name!r} was changed while this command ran. Nothing was written. Apply again."
            for name in removable
            if name not in still
        ]
    )


async def _wait(views: Views, names: Sequence[str], timeout: float | None, quietly: bool) -> None:
    active = [name for name in names if (await views.status(name)).state != "paused"]
    for status in await wait_for(views, active, timeout):
        if not quietly:
            say_current(status)
