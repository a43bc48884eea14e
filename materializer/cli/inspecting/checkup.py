"""What `doctor` checks. Nothing here writes."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Literal
from uuid import uuid4

from bson import Binary
from pymongo.errors import OperationFailure

from materializer.catalog.edition import read_edition
from materializer.catalog.majority import majority_fault
from materializer.catalog.members import member_fault
from materializer.catalog.server import Server, connection_fault
from materializer.catalog.uri import reduced
from materializer.cli.output import counted, spelt
from materializer.client.present import present
from materializer.client.reports import unknown
from materializer.client.roles import Privilege, lacking, of_daemon, of_reader, role_document
from materializer.daemon.connecting import daemon_connections
from materializer.deploy.declared import read_declared, valid_views
from materializer.errors import ConfigError
from materializer.records import VIEWS
from materializer.records.heartbeats import members
from materializer.settings import Settings
from materializer.views.definition import Definition
from materializer.web import check_addresses
from storage.server.driver import Database
from storage.server.faults import ATLAS_ERROR, is_forbidden, message_of

_ATLAS_DOMAINS = (".mongodb.net", ".mongodbgov.net")
_DEFAULT_WINDOW = 300
_SHORT_OPLOG = 3600

Result = Literal["ok", "warning", "unknown", "failed", "role"]
Verdict = tuple[Result, str, str]


@dataclass(frozen=True)
class Finding:
    check: str
    result: Result
    detail: str
    next_step: str


async def examine(settings: Settings, files: Sequence[Definition], reader_of: str | None) -> list[Finding]:
    check_addresses(settings)
    ignored = reduced(settings.uri).ignored
    try:
        async with daemon_connections(settings) as connections:
            findings = [await _finding(connections.steps, name, *check) for name, check in _CHECKS.items()]
            if settings.build_read_preference:
                member = connections.steps.with_options(read_preference=settings.build_reads)
                findings.append(await _finding(member, "build member", _build_member, None))
            findings += await _least_roles(connections.steps, files, reader_of)
    except ConfigError as error:
        findings = [Finding("server", "failed", error.cause, error.next_step)]
    if ignored:
        detail = " ".join(f"{option} is ignored: {reason}." for option, reason in ignored.items())
        findings.append(Finding("uri", "warning", detail, "Check that no name is misspelt."))
    return findings


async def _finding(
    db: Database, name: str, check: Callable[[Database], Awaitable[Verdict]], by_hand: str | None
) -> Finding:
    """Run one check. One with `by_hand` needs more privileges than the daemon, so a refusal is no failure."""
    try:
        return Finding(name, *await check(db))
    except OperationFailure as error:
        if by_hand is None:
            fault = connection_fault(error)
            return Finding(name, "failed", fault.cause, fault.next_step)
        reason = message_of(error)
        if error.code == ATLAS_ERROR:
            by_hand = "Atlas's Free and Flex clusters neither show this nor let you change it."
        return Finding(name, "unknown", f"The server does not tell: {reason}.", by_hand)


async def _is_atlas(db: Database) -> bool:
    """Whether Atlas runs the server, and so forbids the commands that change users and parameters."""
    names = [host for host, _ in db.client.nodes] + (await db.command("hello")).get("hosts", [])
    return any(name.partition(":")[0].endswith(_ATLAS_DOMAINS) for name in names)


async def _server(db: Database) -> Verdict:
    return "ok", f"MongoDB {(await db.command('buildInfo'))['version']}.", ""


async def _topology(db: Database) -> Verdict:
    hello = await db.command("hello")
    if "setName" not in hello:
        return "ok", "A sharded cluster. Views lag by a second or more.", ""
    if not hello["isWritablePrimary"]:
        return "failed", "This member is not the primary.", "Remove directConnection=true from the URI."
    if fault := await majority_fault(db):
        return "failed", fault.cause, fault.next_step
    size = len(hello["hosts"]) + len(hello.get("passives", ()))
    detail = f"The replica set {hello['setName']!r}, with {counted(size, 'data-bearing member')}."
    if hello.get("arbiters"):
        risk = "It has an arbiter, so one member's failure can stop majority writes, and with them views."
        return "warning", f"{detail} {risk}", "Replace the arbiter with a member that holds data."
    return "ok", detail, ""


async def _privileges(db: Database) -> Verdict:
    verdict = await _roles(db)
    if verdict[0] != "ok":
        return verdict
    try:
        await db.client.admin.command("killSessions", [{"id": Binary.from_uuid(uuid4())}])  # nobody's
    except OperationFailure as error:
        refusal = f"The server refuses killSessions: {message_of(error)}."
        risk = "If a daemon dies during a commit, that view waits up to 90 s for the transaction to expire."
        return "warning", f"{verdict[1]} {refusal} {risk}", "On Atlas, dedicated clusters allow it."
    return verdict


async def _roles(db: Database) -> Verdict:
    login = (await db.command("connectionStatus", showPrivileges=True))["authInfo"]
    if not login["authenticatedUsers"]:
        try:
            await db[VIEWS].find_one()
        except OperationFailure:
            return "failed", "The server requires a login.", "Put a user and a password in the URI."
        return "ok", "The server has no access control.", ""
    user = login["authenticatedUsers"][0]
    granted = login["authenticatedUserPrivileges"]
    may_list = not any(lacking([Privilege(db.name, VIEWS, ["find"])], granted))
    needed = of_daemon(db.name, await _declared(db) if may_list else [], sharded=await _is_sharded(db))
    if missing := list(lacking(needed, granted)):
        roles = [
            {"role": "readWrite" if each.database == db.name else "read", "db": each.database}
            for each in missing
            if each.database and not each.collection
        ]
        grant = (
            f"db.getSiblingDB({spelt(user['db'])}).grantRolesToUser({spelt(user['user'])}, {spelt(roles)})"
        )
        on_atlas = "For a daemon, give it these under Database Access in Atlas."
        advice = on_atlas if await _is_atlas(db) else f"For a daemon, run {grant}"
        advice = advice if len(roles) == len(missing) else "For a daemon, give it the role that follows."
        return "failed", f"The user {user['user']!r} lacks {'; '.join(map(str, missing))}.", advice
    return "ok", f"The user {user['user']!r} has all that the declared views need.", ""


async def _declared(db: Database) -> list[Definition]:
    return list(valid_views((await read_declared(db)).values()))


async def _is_sharded(db: Database) -> bool:
    return Server.of(await db.command("hello")).sharded


async def _least_roles(db: Database, files: Sequence[Definition], reader_of: str | None) -> list[Finding]:
    """The commands that make the least roles, for the declared views and those of some files."""
    try:
        views = {view.name: view for view in [*await _declared(db), *files]}
    except OperationFailure as error:  # the check of the privileges reports it
        if not is_forbidden(error):
            raise
        views = {view.name: view for view in files}
    if reader_of is not None and reader_of not in views:
        raise unknown(reader_of)
    daemon = of_daemon(db.name, views.values(), sharded=await _is_sharded(db))
    found = [_role("daemon role", "The least role for the daemon:", f"materializer_{db.name}", daemon)]
    if view := views.get(reader_of or min(views, default="")):
        detail = f"The least role for a reader of {view.name!r}, with queries or `changes`:"
        found.append(_role("reader role", detail, f"reader_{db.name}_{view.name}", of_reader(db.name, view)))
    return found


def _role(check: str, detail: str, name: str, privileges: Sequence[Privilege]) -> Finding:
    command = f'db.getSiblingDB("admin").createRole({spelt(role_document(name, privileges))})'
    return Finding(check, "role", detail, command)


async def _build_member(db: Database) -> Verdict:
    if fault := await member_fault(db, (await present(db))[0]):
        return "failed", fault.cause, "Check the tags against rs.conf(), and the members' lag in rs.status()."
    return "ok", "A member that fits `build_read_preference` is up to date.", ""


async def _reads(db: Database) -> Verdict:
    async with await db.watch():
        await db.command("find", VIEWS, limit=1, singleBatch=True, readConcern={"level": "snapshot"})
    await read_edition(db)
    return "ok", "A change stream opens, and a snapshot can be read.", ""


async def _snapshot_window(db: Database) -> Verdict:
    if "setName" not in await db.command("hello"):
        return "unknown", "Each shard has its own.", "Run doctor with the URI of each shard."
    name = "minSnapshotHistoryWindowInSeconds"
    window = (await db.client.admin.command({"getParameter": 1, name: 1}))[name]
    detail = f"{window} s. A view fails if one read takes longer, and may rebuild after a longer outage."
    if window < _DEFAULT_WINDOW:
        command = f"db.adminCommand({{setParameter: 1, {name}: {_DEFAULT_WINDOW}}})"
        on_atlas = f"Ask Atlas's support to set {name} to {_DEFAULT_WINDOW}."
        return "warning", detail, on_atlas if await _is_atlas(db) else f"On every member, run {command}"
    return "ok", detail, ""


async def _oplog(db: Database) -> Verdict:
    if "setName" not in await db.command("hello"):
        return "unknown", "Each shard has its own.", "Run doctor with the URI of each shard."
    oplog = db.client.get_database("local", None, db.read_preference, None, db.read_concern)["oplog.rs"]
    first, last = [await oplog.find_one({}, {"ts": 1}, sort=[("$natural", way)]) for way in (1, -1)]
    sizes = (await (await oplog.aggregate([{"$collStats": {"storageStats": {}}}])).next())["storageStats"]
    span, share = last["ts"].time - first["ts"].time, sizes["size"] / sizes["maxSize"]
    detail = (
        f"It holds {span / 60:,.0f} min of writes in {share:.0%} of its {sizes['maxSize'] >> 20:,.0f} MB."
    )
    # An oplog with room to spare is short because it is young.
    if span < _SHORT_OPLOG and share > 0.8:
        command = "db.adminCommand({replSetResizeOplog: 1, minRetentionHours: 24})"
        risk = "A daemon that falls further behind rebuilds its views."
        on_atlas = "Set a minimum oplog window of 24 hours in the cluster's Additional Settings in Atlas."
        advice = on_atlas if await _is_atlas(db) else f"On every member, run {command}"
        return "warning", f"{detail} {risk}", advice
    return "ok", detail, ""


async def _daemons(db: Database) -> Verdict:
    alive = [member for member in await members(db) if member["alive"]]
    if not alive:
        return "warning", f"No daemon serves {db.name!r}.", "Start one with `materializer run`."
    for member in alive:
        for trouble in member.get("troubles", ()):
            what = trouble["duty"] + (f" of {trouble['view']!r}" if trouble["view"] else "")
            return "failed", f"{member['_id']} keeps failing ({what}): {trouble['error']}.", "See its log."
    queues = sorted({queue for member in alive for queue in member["queues"]})
    return "ok", f"{counted(len(alive), 'daemon')}, for the queues: {', '.join(queues)}.", ""


_CHECKS = {
    "server": (_server, "Run db.version() in mongosh."),
    "topology": (_topology, None),
    "privileges": (_privileges, None),
    "reads": (_reads, None),
    "snapshot window": (_snapshot_window, "A user with the clusterMonitor role can check it."),
    "oplog": (_oplog, "A user with the clusterMonitor role can check it."),
    "daemons": (_daemons, None),
}
