"""What the database says about views: definition, status, lease and heartbeat, read in one snapshot."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from bson import Timestamp

from materializer.catalog.majority import majority_fault
from materializer.errors import ViewError
from materializer.records import DAEMONS, LEASES, STATUS, VIEWS
from materializer.records.format import readable
from materializer.records.heartbeats import ALIVE, behind_entry, time_by_heartbeat
from materializer.records.migrations import current_lease
from materializer.views.declared import digest_of, name_of_id
from materializer.views.partition_text import spelled_partition
from materializer.views.status import LOAD_SECONDS, Status
from storage.consuming.records import consumers_by_owner
from storage.server.driver import Database, Document, aggregate, bookkeeping, resolved

_AS_READ: Mapping[str, Callable[[Document], Document]] = {
    VIEWS: dict,
    STATUS: readable,
    LEASES: current_lease,
    DAEMONS: readable,
}


@dataclass(frozen=True)
class Report:
    definition: Document
    stored: Document
    """The status document, which may be of an earlier definition, or empty."""
    lease: Document | None
    heartbeat: Document | None
    """The heartbeat of the lease's holder, alive or not."""
    queues: frozenset[str] = frozenset()
    """The queues that live daemons serve."""
    hindrance: ViewError | None = None
    """What holds the view up through no fault of its own, such as a failing server."""
    stoppage: "Stoppage | None" = None
    """The nearest stopped view that it cannot commit without."""
    stopped_input: "Stoppage | None" = None
    """The nearest errored view that it reads, directly or not, even if it goes on without that one."""

    @property
    def name(self) -> str:
        return name_of_id(self.definition["_id"])

    @property
    def is_current(self) -> bool:
        """Whether the status is about the present definition."""
        return self.stored.get("definition") == digest_of(self.definition)

    @property
    def inputs(self) -> Sequence[str]:
        return list(self.stored.get("inputs", ())) if self.is_current else []

    @property
    def followed(self) -> Sequence[str]:
        """The inputs with which it keeps one time."""
        return [name for name in self.inputs if name not in self.stored.get("plain_inputs", ())]

    @property
    def together(self) -> str | None:
        name = self.definition.get("together")
        return name if isinstance(name, str) and name else None

    @property
    def source_database(self) -> str | None:
        name = self.definition.get("source_database")
        return name if isinstance(name, str) else None

    @property
    def is_joined(self) -> bool:
        """Whether it takes part in the commits of its group. An edit that keeps it there changes nothing."""
        return bool(self.together and self.stored.get("joined") and self.stored["together"] == self.together)

    @property
    def fellows(self) -> Sequence[str]:
        """The other views of its group, once it has joined them."""
        return list(self.stored["fellows"]) if self.is_joined else []

    @property
    def is_paused(self) -> bool:
        return self.definition.get("paused") is True

    @property
    def has_failed(self) -> bool:
        return self.is_current and self.stored["state"] in ("errored", "cycle")

    @property
    def failure(self) -> str:
        """The state and the error of a view that has failed, as words to follow "is"."""
        return f"{'in a cycle' if self.stored['state'] == 'cycle' else 'errored'}: {self.stored['error']}"

    @property
    def is_served(self) -> bool:
        return bool(self.heartbeat and self.heartbeat["alive"])

    @property
    def is_idle(self) -> bool:
        """Whether a live daemon holds it, and has no work for it."""
        return bool(self.is_served and self.heartbeat and not behind_entry(self.name, self.heartbeat))

    @property
    def is_abandoned(self) -> bool:
        """Whether no daemon holds it or is about to. It is briefly unheld whenever it is planned anew."""
        queue = self.definition.get("queue")
        return not (self.is_served or (queue in self.queues if isinstance(queue, str) else self.queues))

    @property
    def time(self) -> Timestamp | None:
        """The latest cut at which the rows are known to have been right."""
        as_of: Timestamp | None = self.stored.get("as_of")
        if (
            as_of
            and self.stored["state"] == "ok"
            and self.lease
            and self.heartbeat
            and self._is_of_this_claim
        ):
            return max(as_of, time_by_heartbeat(self.lease, self.heartbeat) or as_of)
        return as_of

    def has_seen(self, time: Timestamp) -> bool:
        """Whether the daemon, if there is one, knows of every definition written up to this time."""
        return not self.is_served or bool(self.heartbeat and self.heartbeat["applied"] >= time)

    def has_answered(self, request: Timestamp) -> bool:
        return self.is_current and (self.stored["answered"] or Timestamp(0, 0)) >= request

    def has_settled(self, time: Timestamp) -> bool:
        """Whether its state takes account of everything up to this time."""
        if self.is_abandoned or (self.stored.get("tried") or Timestamp(0, 0)) >= time:
            return True
        entry = behind_entry(self.name, self.heartbeat) if self.heartbeat else None
        idle = self.is_served and self._is_of_this_claim and bool(entry and not entry["busy"])
        return idle and self.has_seen(time)

    def has_fields_through(self, time: Timestamp) -> bool:
        """Whether the fields of its `into` have every change to rows and documents up to a time."""
        entry = self._fields_entry
        if entry is None or self.heartbeat is None or entry["busy"] or self.stored["fields"]["state"] != "ok":
            return False
        return bool((entry["time"] or self.heartbeat["cut"]) >= time)

    def error_of_fields(self, time: Timestamp) -> ViewError | None:
        """Give what has stopped those fields, once that takes account of everything up to this time."""
        fields, entry = self.stored.get("fields") if self.is_current else None, self._fields_entry
        if not fields or not fields["error"]:
            return None
        tried = entry and self.heartbeat and (entry["tried"] if entry["busy"] else self.heartbeat["cut"])
        if not (self.is_abandoned or (tried and tried >= time)):
            return None
        return ViewError(f"The view {self.name!r} is errored: {fields['error']}", code=fields["error_code"])

    @property
    def _fields_entry(self) -> Document | None:
        if not (self.heartbeat and self.is_current and self._is_of_this_claim):
            return None
        return next((each for each in self.heartbeat.get("into", ()) if each["view"] == self.name), None)

    def _with_fields(self) -> Document:
        """Give the stored status, which is of the rows, with what the fields of `into` add to it."""
        stored = self.stored
        if not (self.is_current and (fields := stored.get("fields"))):
            return stored
        stopped = [*stored["stopped"], *(each for each in fields["stopped"] if each not in stored["stopped"])]
        counts = {"skipped": stored["skipped"] + fields["skipped"], "stopped": stopped}
        return {
            **stored,
            **({**fields, "phase": "writing_fields"} if stored["state"] == "ok" else {}),
            **counts,
        }

    def status(self) -> Status:
        stored = self._with_fields()
        state = stored["state"] if self.is_current else "building"
        if self.is_paused:
            state = "paused"
        elif not self.is_served:
            state = "unserved"
        shows_error = self.is_current and state != "paused"
        error, code = (stored.get("error"), stored.get("error_code")) if shows_error else (None, None)
        stopped = tuple(stored.get("stopped", ())) if self.is_current else ()
        if stopped and state == "ok":
            some = ", ".join(map(spelled_partition, stopped[:5])) + ", ..." * (len(stopped) > 5)
            error = f"Bad data has stopped these partitions: {some}. `materializer failures` lists it."
            code = "partitions_stopped"
        stoppage = self.stoppage or self.stopped_input
        if stoppage and state in ("ok", "building"):
            held_up = stoppage.error(self)
            state, error, code = "errored", str(held_up), held_up.code
        if self.hindrance and state != "paused" and (error is None or not self.is_served):
            error, code = str(self.hindrance), self.hindrance.code
        behind = [self, stoppage.at_fault] if stoppage else [self]
        phase = stored.get("phase") if self.is_current else "starting"
        return Status(
            name=self.name,
            state=state,
            strategy=stored.get("strategy"),
            reason=stored.get("reason"),
            as_of=self.time,
            rows=stored.get("rows", 0),
            lag_seconds=max((lag for each in behind if (lag := each._lag()) is not None), default=None),
            daemon=self.heartbeat["_id"] if self.heartbeat and self.is_served else None,
            progress=stored.get("progress", 0.0) if state == "building" else None,
            phase=phase if state == "building" else None,
            error=error,
            error_code=code,
            target=stored.get("target"),
            partition=stored.get("partition"),
            form=stored.get("form"),
            inputs=tuple(stored.get("inputs", ())),
            table_bytes=stored.get("table_bytes", 0),
            skipped=stored.get("skipped", 0),
            stopped=stopped,
            load=self._load(),
            nodes=tuple(stored.get("nodes", ())),
            kept=stored.get("kept", 0),
            late=stored.get("late", 0),
            partial=tuple(stored.get("partial", ())),
            together=self.together,
            source_database=self.source_database,
            plain_inputs=tuple(stored.get("plain_inputs", ())),
            into=stored.get("into"),
        )

    @property
    def _is_of_this_claim(self) -> bool:
        lease, heartbeat = self.lease, self.heartbeat
        return bool(
            lease
            and heartbeat
            and lease["term"] == self.stored.get("term")
            and lease["claim"] <= heartbeat["claims"]
        )

    def _load(self) -> float:
        """Give the load as of now. A view writes its status only after a step, so the time since is idle."""
        if not (self.is_served and self.heartbeat and self.stored.get("load_at")):
            return 0.0
        idle = max(0.0, (self.heartbeat["now"] - self.stored["load_at"]).total_seconds())
        return round(float(self.stored["load"]) * math.exp(-idle / LOAD_SECONDS), 6)

    def _lag(self) -> float | None:
        if self.heartbeat and self.is_served:
            entry = behind_entry(self.name, self.heartbeat)
            since, now = entry["since"] if entry else self.heartbeat["fresh_until"], self.heartbeat["now"]
            if (fields := self._fields_entry) and fields["since"]:
                since = min(since or fields["since"], fields["since"])
        else:
            times = (self.time, self.lease and self.lease["checkpoint"].get("time"))
            latest = max((time for time in times if time), default=None)
            since, now = latest and latest.as_datetime(), datetime.now(UTC)
        return max(0.0, round((now - since).total_seconds(), 3)) if since else None


@dataclass(frozen=True)
class Stoppage:
    """Another view that has stopped, and so holds this one up."""

    at_fault: Report
    is_of_a_group: bool = False
    """Whether it does so through views that are `together`, and not only through inputs."""

    def error(self, held: Report) -> ViewError:
        other = self.at_fault
        if not self.is_of_a_group:
            cause = f"It reads the view {other.name!r}, which is errored: {other.stored['error']}"
            return ViewError(cause, code="input_errored")
        tie = "It is together with" if other.name in held.fellows else "Through `together` it depends on"
        why = "paused. Resume it, or remove its `together`." if other.is_paused else other.failure
        return ViewError(f"{tie} the view {other.name!r}, which is {why}", code="together_stopped")


async def read_reports(db: Database, names: Sequence[str] | None = None) -> dict[str, Report]:
    """Read the reports of the named views that exist, or of all views."""
    wanted = await _read(db, names)
    known, asked = dict(wanted), set(wanted)
    while names is not None and (
        tied := {name for each in known.values() for name in (*each.inputs, *each.fellows)} - asked
    ):
        known |= await _read(db, sorted(tied))
        asked |= tied
    if not any(each.has_failed or each.is_paused for each in known.values()):
        return wanted
    return {
        name: replace(report, stoppage=_stoppage(report, known), stopped_input=_stopped_input(report, known))
        for name, report in wanted.items()
    }


def _stoppage(report: Report, known: Mapping[str, Report]) -> Stoppage | None:
    """Find the nearest stopped view among those that this one cannot commit without."""
    reached, seen = [(report, False)], {report.name}
    for view, is_of_a_group in reached:
        if view is not report and (view.has_failed or view.is_paused):
            return Stoppage(view, is_of_a_group)
        fellows = [known[name] for name in view.fellows if name in known and name not in seen]
        fellows = [each for each in fellows if each.is_joined and each.together == view.together]
        seen.update(each.name for each in fellows)
        inputs = [known[name] for name in view.followed if name in known and name not in seen]
        inputs = [each for each in inputs if not each.is_paused]
        seen.update(each.name for each in inputs)
        reached += [*((each, True) for each in fellows), *((each, is_of_a_group) for each in inputs)]
    return None


def _stopped_input(report: Report, known: Mapping[str, Report]) -> Stoppage | None:
    names = list(report.inputs)
    for above in (known[name] for name in names if name in known and not known[name].is_paused):
        if above.has_failed:
            return Stoppage(above)
        names += [name for name in above.inputs if name not in names]
    return None


async def _read(db: Database, names: Sequence[str] | None) -> dict[str, Report]:
    which: list[Document] = [] if names is None else [{"$match": {"_id": {"$in": list(names)}}}]

    def tagged(kind: str, *stages: Document) -> list[Document]:
        return [*stages, {"$replaceWith": {"kind": kind, "document": "$$ROOT"}}]

    def also(collection: str, *stages: Document) -> Document:
        return {"$unionWith": {"coll": collection, "pipeline": tagged(collection, *stages)}}

    daemons = also(DAEMONS, ALIVE, {"$set": {"now": "$$NOW"}}, {"$unset": "sessions"})
    leases = also(
        LEASES,
        *which,
        {"$unset": ["checkpoint.dirty", "checkpoint.fill", "checkpoint.stopped", "checkpoint.freezing"]},
    )
    pipeline = [*tagged(VIEWS, *which), also(STATUS, *which), leases, daemons]
    found: dict[str, dict[str, Document]] = {kind: {} for kind in (VIEWS, STATUS, LEASES, DAEMONS)}
    for entry in await aggregate(bookkeeping(db, VIEWS), pipeline, readConcern={"level": "snapshot"}):
        document = _AS_READ[entry["kind"]](entry["document"])
        found[entry["kind"]][name_of_id(document["_id"])] = document
    queues = frozenset(queue for beat in found[DAEMONS].values() if beat["alive"] for queue in beat["queues"])
    troubles = {
        (trouble["view"], None if trouble["view"] else beat["_id"]): _retrying(trouble)
        for beat in found[DAEMONS].values()
        if beat["alive"]
        for trouble in beat.get("troubles", ())
    }
    reports = {}
    for name, definition in sorted(found[VIEWS].items()):
        lease = found[LEASES].get(name)
        holder = lease["holder"] if lease else None
        trouble = troubles.get((name, None)) or troubles.get((None, holder))
        stored = found[STATUS].get(name, {})
        if (delay := stored.get("delay")) and found[DAEMONS].get(holder or "", {}).get("alive"):
            trouble = ViewError(delay["error"], code=delay["code"])
        reports[name] = Report(definition, stored, lease, found[DAEMONS].get(holder or ""), queues, trouble)
    # Heartbeats need a majority too, so without one a daemon that is waiting looks like a dead one.
    if not queues and reports and (fault := await majority_fault(db)):
        return {name: replace(report, hindrance=fault) for name, report in reports.items()}
    return reports


def _retrying(trouble: Document) -> ViewError:
    cause = f"The daemon keeps failing ({trouble['duty'].replace('_', ' ')}): {trouble['error']}."
    return ViewError(cause, "It goes on trying; see its log and `materializer doctor`.", code="retrying")


async def read_report(db: Database, name: str) -> Report:
    """Read one report. A definition just written with w=1 counts, though it may be in no snapshot yet."""
    if report := (await read_reports(db, [name])).get(name):
        return report
    if definition := await resolved(bookkeeping(db, VIEWS).find_one({"_id": {"$eq": name}})):
        return Report(definition, {}, None, None, hindrance=await majority_fault(db))
    raise unknown(name)


async def statuses_of(db: Database, reports: Sequence[Report]) -> list[Status]:
    """Give the reports' statuses with their consumers, which code that only polls a view can do without."""
    consumers = await consumers_by_owner(db, [reports[0].name] if len(reports) == 1 else None)
    return [replace(each.status(), consumers=tuple(consumers.get(each.name, ()))) for each in reports]


def unknown(name: str) -> ViewError:
    return ViewError(
        f"There is no view {name!r}.", "`materializer status` lists the views.", code="unknown_view"
    )
