"""What a view with `on_error: skip` leaves out, kept in its table of failures.

A skipped key has no output. Its entry lasts until the key is evaluated again, which any change under it
brings about, so a mended document comes back by itself.

    {"_id": {"k": Binary(…)}, "node": 0, "key": {"k": 17}, "failure": {…}, "untraced": False,
     "partitions": ["1005000000/"], "stops": True}

It is `untraced` if the node could not even store what the key's documents join. Under `partition_by` it has
the prefixes of its partitions, and tells whether it `stops` them.
"""

from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any

import structlog
from pymongo.errors import DuplicateKeyError

from materializer.engine.context import StepContext, chunks_of
from materializer.engine.failures.bisector import BadKey, FailureBisector
from materializer.engine.failures.stopping import partitions_of
from materializer.engine.failures.witness import fails_on
from materializer.engine.signals import BadData, Replan
from materializer.errors import ViewError
from materializer.operators.base.keys import Keys, Selection
from materializer.operators.base.node import Edge, Node
from materializer.operators.base.operator import Subject
from materializer.operators.base.queries import Query
from materializer.operators.base.tables import SIMPLE, Collation, id_of
from materializer.pipeline.partitions import Gathering
from materializer.plan import FAILURES, Plan
from materializer.plan.order import without_sorts
from materializer.targets.naming import partition_in, prefix_in
from materializer.targets.target import Target
from materializer.views.failure import Failure
from storage.server.faults import message_of
from storage.values import raw
from storage.values.raw import Encoded, Key

log = structlog.get_logger()

_UNTRACED = "untraced"
_MOST_STOPPING = 10_000


@dataclass
class Sifted:
    """The pieces of a selection that can be evaluated."""

    pieces: list[Selection]
    also: dict[int, list[Selection]] = field(default_factory=dict)
    """By an edge's place in its node: skipped keys whose joins it can still record."""

    def of_edge(self, place: int) -> list[Selection]:
        return [*self.pieces, *self.also.get(place, ())]


@dataclass
class Skips:
    """Records, in one step, which keys are left out and which come back."""

    context: StepContext
    target: Target
    counts: dict[str, int]
    stopped: dict[str, int]

    def __post_init__(self) -> None:
        self._at_first = _entries_in(self.counts)

    @property
    def plan(self) -> Plan:
        return self.target.plan

    async def forget(self, node: Node, selection: Selection) -> set[str]:
        """Before the keys are evaluated again. Gives the partitions that their failures had stopped."""
        if not self.counts:
            return set()
        number, found = self.plan.nodes.index(node), set[Key]()
        queries = [chunk.on("key") for chunk in chunks_of(selection)] if self.counts.get(str(number)) else []
        if queries and self.stopped and node is self.plan.nodes[-1] and isinstance(selection, Keys):
            # Any row may be the one that clashed with the row that is named.
            queries.append(
                {
                    "stops": True,
                    "partitions": {"$in": list(self.stopped.keys() & map(prefix_in, selection.keys))},
                }
            )
        for query in queries:
            found.update(map(id_of, await self._entries({"node": number, **query}, node.head.keys.collation)))
        entries = list((await self.context.get(FAILURES, found)).values()) if found else []
        for entry in entries:
            self._put(number, None, entry)
        return {
            prefix for entry in map(raw.loosely, entries) if entry["stops"] for prefix in entry["partitions"]
        }

    async def untraced(self) -> list[tuple[Node, Key]]:
        """The keys that a change to any collection may have mended."""
        found = await self._entries({_UNTRACED: True}) if self.counts.get(_UNTRACED) else []
        return [
            (self.plan.nodes[raw.loosely(each)["node"]], raw.canonical(raw.inner(raw.fields(each)[b"key"])))
            for each in found
        ]

    async def sift(self, node: Node, selection: Selection, size: int) -> Sifted:
        """Skip the keys of a selection that has failed."""
        pieces, bad = await self._split(bisector_of(self.context, node), selection, size)
        for key, error in bad:
            if not await fails_on(self.context, node, key):
                raise Replan(refusal=message_of(error)[:200])
        sifted, untraced = Sifted(pieces), set[Key]()
        for place, edge in enumerate(node.edges):
            if bad and _is_for_tracing(node, edge):
                bisector, keys = (
                    FailureBisector(self.context, node.head, [edge.stages]),
                    Keys([each.key for each in bad]),
                )
                if await bisector.error_in(keys) is None:
                    sifted.also[place] = [keys]
                    continue
                sifted.also[place], worse = await self._split(bisector, keys, len(bad))
                untraced.update(each.key for each in worse)
        for key, error in bad:
            await self.add(node, key, node.head.subject(key), error, is_untraced=key in untraced)
        return sifted

    async def add(
        self, node: Node, key: Key, subject: Subject, error: Exception, *, is_untraced: bool = False
    ) -> None:
        """Raises unless the view, or all but some of its partitions, can go on without the key."""
        view, number = self.target.view, self.plan.nodes.index(node)
        # Skipping what gathers a partition's documents would lose all of its rows.
        is_gathered = isinstance(node.head.groups_by, Gathering)
        stops = view.on_error == "stop" or is_gathered or isinstance(error, DuplicateKeyError | ViewError)
        prefixes = None
        if self.plan.partitioning:
            subject, prefixes = await partitions_of(self.context, subject)
        failure = failure_of(subject, error, partition_in(prefixes[0]) if prefixes else None)
        # One partition cannot stay behind in one view, and still agree with the views that are `together`.
        if stops and (prefixes is None or view.together):
            raise BadData(failure, error)
        named = raw.tagged([number, raw.sendable(key), subject.kind == "row" and failure.key])
        id_ = raw.key_of(raw.tagged(blake2b(named, digest_size=16).digest()))
        entry = {
            "_id": raw.sendable(id_),
            "node": number,
            "key": raw.sendable(key),
            "failure": failure.document(),
        }
        entry |= {_UNTRACED: is_untraced, "partitions": prefixes or [], "stops": stops}
        self._put(number, raw.inner(raw.tagged(entry)), (await self.context.get(FAILURES, [id_])).get(id_))
        event = "partition_stopped" if stops else "skipped"
        log.warning(event, view=view.name, kind=failure.kind, next_step="See `materializer failures`.")

    def check(self, *, is_whole: bool) -> None:
        """While keys are dirty, entries may be of what has since been mended. So only more of them count."""
        if self.counts and _entries_in(self.counts) > (
            self._limit if is_whole else max(2 * self._limit, self._at_first)
        ):
            raise self._too_many()

    async def _split(
        self, bisector: FailureBisector, selection: Selection, size: int
    ) -> tuple[list[Selection], list[BadKey]]:
        keys: list[Key] = []
        ranges: list[Selection] = []
        bad: list[BadKey] = []
        async with aclosing(bisector.split(selection, size)) as pieces:
            async for piece in pieces:
                if isinstance(piece, BadKey):
                    bad.append(piece)
                elif isinstance(piece, Keys):
                    keys += piece.keys
                else:
                    ranges.append(piece)
                if len(bad) > self._limit:
                    raise self._too_many(failure_of(bisector.head.subject(bad[0].key), bad[0].error))
        return [*ranges, Keys(keys)], bad

    async def _entries(self, query: dict[str, object], collation: Collation = SIMPLE) -> Sequence[Encoded]:
        return await self.context.read(
            Query(FAILURES.alias, [{"$match": query}], overlaid=True, collation=collation)
        )

    def _put(self, number: int, entry: Encoded | None, old: Encoded | None) -> None:
        self.context.pending.put(FAILURES, entry, old)
        for fields, sign in ((raw.loosely(each), sign) for each, sign in ((entry, 1), (old, -1)) if each):
            for name in (str(number), *(flag for flag in (_UNTRACED, "stops") if fields[flag])):
                self.counts[name] = self.counts.get(name, 0) + sign
            for prefix in fields["partitions"] if fields["stops"] else ():
                self.stopped[prefix] = self.stopped.get(prefix, 0) + sign
                if not self.stopped[prefix]:
                    del self.stopped[prefix]

    @property
    def _limit(self) -> int:
        view = self.target.view
        return view.max_skipped if view.on_error == "skip" else max(view.max_skipped, _MOST_STOPPING)

    def _too_many(self, first: Failure | None = None) -> ViewError:
        example = f" One is {first.subject}: {first.cause}." if first else ""
        return ViewError(
            f"More than {self._limit:,} documents, groups or rows fail.{example}",
            "Correct them or the pipeline, or raise max_skipped. `materializer failures` lists them.",
            code="too_many_skipped",
        )


def skipped_in(counts: dict[str, int]) -> int:
    return _entries_in(counts) - counts.get("stops", 0)


def _entries_in(counts: dict[str, int]) -> int:
    return sum(count for name, count in counts.items() if name.isdigit())


def bisector_of(context: StepContext, node: Node) -> FailureBisector:
    """For all that a step evaluates of the node."""
    rows = [without_sorts(node.stages)] if node is context.plan.nodes[-1] else []
    return FailureBisector(context, node.head, [*rows, *(edge.stages for edge in reversed(node.edges))])


def failure_of(subject: Subject, error: Exception, partition: Any = None) -> Failure:
    cause = error.cause.rstrip(".") if isinstance(error, ViewError) else message_of(error)
    return Failure(subject.kind, subject.collection, raw.loosely(subject.value)["k"], cause, partition)


def _is_for_tracing(node: Node, edge: Edge) -> bool:
    return edge.reader in node.joins
