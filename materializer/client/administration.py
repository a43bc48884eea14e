"""Changing a view's target from outside the daemon.

Each change also keeps a step in progress from committing.
"""

import secrets
from functools import partial

from tenacity import stop_after_attempt, wait_fixed

from materializer.client.reports import unknown
from materializer.client.view_storage import form_of
from materializer.errors import ViewError
from materializer.into.purging import forget_fields_given_up, purge_fields
from materializer.into.record import read_record
from materializer.records import ERASED, SETS, TARGETS, VIEWS
from materializer.targets.freeze_record import forget_rules
from materializer.targets.ownership import give_up
from materializer.views.declared import Declared
from storage import Forbidden
from storage.log import LOGS, Log
from storage.server.driver import Database, Document, bookkeeping, find, pause, resolved
from storage.server.retries import retried
from storage.values.form import GENERATION
from storage.writing.ownership import disown
from storage.writing.partition_logs import begin_epochs, disown_all
from storage.writing.writer import Family, Writer

_TRIES = 5


async def begin_epoch(db: Database, record: Document) -> None:
    if record["form"] == "generations":
        change = {"$set": {"epoch": secrets.token_hex(8), "renew": True}}
        await resolved(bookkeeping(db, TARGETS).update_one({"_id": record["_id"]}, change))
        return
    if record.get("partition_by"):
        await begin_epochs(db, record["target"], {})
        return
    log = _log(db, record)
    if head := (await log.state()).head:
        await log.begin_epoch(head)


async def remove(db: Database, name: str, *, purge: bool) -> None:
    """Delete a view. With `purge`, also delete its rows and fields, or those that a removed view left.

    A purge that is interrupted leaves rows that are still a view's, with no `as_of`. So it can be run again,
    and a new view can take the rest over.
    """
    record = await record_to_purge(db, name) if purge else None
    if record is not None and record["form"] == "versioned":
        await _refuse_if_written(db, name, record)
    await forget_fields_given_up(db, name)
    was_declared = (await resolved(bookkeeping(db, VIEWS).delete_one({"_id": {"$eq": name}}))).deleted_count
    fields = await read_record(db, name) if purge else None
    if not was_declared and record is None and fields is None:
        raise unknown(name)
    await give_up(db, name)  # a daemon would too, but none may be running
    await resolved(bookkeeping(db, SETS).delete_many({"_id.view": {"$eq": name}}))
    if record is not None:
        await (_purge_generations if record["form"] == "generations" else _purge_rows)(db, name, record)
    if fields is not None:
        await purge_fields(db, fields)


async def record_to_purge(db: Database, name: str) -> Document | None:
    """Find the record of the target that has a view's rows, whether or not the view is still declared."""
    records = bookkeeping(db, TARGETS)
    record: Document | None = await resolved(records.find_one({"owner": {"$eq": name}}))
    if record is not None:
        return record
    # A record from before `left_by` names no view, but a target has its view's name by default.
    unnamed = {"left_by": {"$exists": False}, "target": {"$eq": name}, "partition": None}
    left: Document = {"owner": None, "$or": [{"left_by": {"$eq": name}}, unnamed]}
    if document := await resolved(bookkeeping(db, VIEWS).find_one({"_id": {"$eq": name}})):
        declared = Declared.of(document)
        left |= {"target": declared.target, "view_partition": {"$eq": declared.partition}}
    return next(iter(await find(records, left)), None)


async def _refuse_if_written(db: Database, name: str, record: Document) -> None:
    for log in await _logs(db, record, {"derived": False}):
        if await resolved(bookkeeping(db, log.collection).find_one(log.form.rows(), {"_id": 1})):
            raise ViewError(
                f"An application has written to {log.collection!r}, so the rows of {name!r} cannot be told "
                "from its documents.",
                "Leave out the purge, and delete what you no longer need through DocumentStorage.",
                code="target_occupied",
            )


async def _purge_rows(db: Database, name: str, record: Document) -> None:
    async def attempt() -> None:
        await _disown(db, name, record)
        if not await resolved(bookkeeping(db, TARGETS).find_one({"_id": record["_id"], "owner": None})):
            return  # another view has taken the rows over
        await forget_rules(db, record)
        await resolved(bookkeeping(db, ERASED).delete_many({"target": record["_id"]}))
        await _withdraw_as_of(_log(db, record))
        for log in await _logs(db, record, {"derived": True}):
            await _withdraw_as_of(log)
            await Writer(log, Family(), purges=True).clear()

    # A daemon that has not yet heard of the deletion may open the target again.
    policy = {"stop": stop_after_attempt(_TRIES), "wait": wait_fixed(0.2), "sleep": partial(pause, db)}
    await retried(attempt, lambda error: isinstance(error, Forbidden), **policy)
    done = {"$set": {"left_by": None}}
    await resolved(bookkeeping(db, TARGETS).update_one({"_id": record["_id"], "owner": None}, done))


async def _withdraw_as_of(log: Log) -> None:
    unfinished = {"$set": {"as_of": None, "unfinished": True, "rows": None}}
    await resolved(log.logs.update_one({"_id": log.mark_id, "owner": None}, unfinished))


async def _purge_generations(db: Database, name: str, record: Document) -> None:
    """The record goes last. Until then it names no current generation, so readers see no part of one."""
    records, left = bookkeeping(db, TARGETS), {"_id": record["_id"], "owner": {"$in": [name, None]}}
    emptied = {"$unset": {"uuid": "", "current": "", "building": ""}}
    if found := await resolved(records.find_one_and_update(left, emptied)):
        rows = {**form_of(record).scope, GENERATION: {"$lte": found.get("last", 0)}}
        await resolved(bookkeeping(db, record["target"]).delete_many(rows))
        await _disown(db, name, record)
        await resolved(records.delete_one(left))


async def _disown(db: Database, name: str, record: Document) -> None:
    """A daemon takes the record before the logs, so it may hold a log of a record that was given up."""
    await give_up(db, name)
    await disown(_log(db, record), name)
    if record.get("partition_by"):
        await disown_all(db, record["target"], name)


async def _logs(db: Database, record: Document, which: Document) -> list[Log]:
    """List those of the target's logs whose heads match `which`."""
    own: Document = {"_id": _log(db, record).head_id}
    if record.get("partition_by"):
        own = {"collection": record["target"], "partition": {"$ne": None}}
    heads = await find(bookkeeping(db, LOGS), {**own, **which}, projection=["partition"])
    return [_log(db, {**record, "partition": head["partition"]}) for head in heads]


def _log(db: Database, record: Document) -> Log:
    return Log(db, record["target"], record["partition"], partition_field=record["partition_field"])
