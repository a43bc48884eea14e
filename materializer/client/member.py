"""Choosing the member on which a client runs a whole pipeline, and waiting until it is up to date."""

import time

from materializer.catalog.members import member_fault
from materializer.client.present import present
from materializer.databases import is_on_primary
from materializer.read_preference import read_preference_of
from materializer.records import DAEMONS
from storage.server.driver import Database, bookkeeping, find, pause

_SETTING = "build_read_preference"


async def build_member(db: Database, preference: str | None) -> Database:
    """The database with this read preference, or else with that of the daemons."""
    if preference is None:
        beats = await find(bookkeeping(db, DAEMONS), {_SETTING: {"$type": "string"}}, projection=[_SETTING])
        preference = next((each[_SETTING] for each in beats), "primary")
    return db.with_options(read_preference=read_preference_of(preference))


async def on_build_member(db: Database, preference: str | None, timeout: float | None) -> Database:
    """As `build_member`, once such a member has every write so far."""
    member, began = await build_member(db, preference), time.monotonic()
    if is_on_primary(member):
        return db
    now, _ = await present(db)
    while fault := await member_fault(member, now):
        if timeout is not None and time.monotonic() - began > timeout:
            raise fault
        await pause(db, 0.2)
    return member
