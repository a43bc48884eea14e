"""A view's state: where it stands, and what is still to do. Every commit stores it as the lease's checkpoint.

The view's tables and rows are right at its cut, except under the keys that the state has as dirty. Its phase
says what it is busy with, besides those keys:

                 ┌──▶ FILLING ──▶ INDEXING ──▶ GROUPING ──▶ ADOPTING ──▶ CATCHING_UP ──┐   the server builds
                 │                                                                     │   one node
    STEPPING ────┤◀────────────────────────────────────────────────────────────────────┘
        ▲        │
        │        └──▶ COMPARING or RENUMBERING ──▶ REMOVING ──▶ WRITING ──┐                a pass over rows
        └─────────────────────────────────────────────────────────────────┘

A view that is `together` with others may be WAITING before it comes back to STEPPING.
"""

from dataclasses import dataclass, field
from enum import StrEnum, auto
from operator import attrgetter
from typing import Self

from bson import Timestamp

from materializer.engine.dirty import Dirty
from materializer.engine.inputs import InputTimes
from materializer.operators.base.keys import EVERY_KEY, KeyRange
from materializer.operators.base.operator import Dirtied, Everything
from materializer.plan import PlanFallbacks
from storage.server.driver import Document
from storage.values.raw import Key

_KEY_BYTES = 8 * 2**20
"""The state is part of the lease's document, which has to stay below 16 MB."""


class Phase(StrEnum):
    STEPPING = auto()
    """Steps evaluate the dirty keys, if there are any."""
    FILLING = auto()
    """The server appends a node's output to hidden collections, a range of keys at a time."""
    INDEXING = auto()
    """It indexes those."""
    GROUPING = auto()
    """It adds up their entries by group."""
    ADOPTING = auto()
    """They are being renamed to the view's tables, or to its target."""
    CATCHING_UP = auto()
    """They were read later than the view's cut, so nothing is evaluated until the view has moved on."""
    COMPARING = auto()
    """A pass writes the rows among old ones, which may be of another definition or anybody's."""
    RENUMBERING = auto()
    """The same, and every row gets a new number, since readers could miss it under its old one."""
    REMOVING = auto()
    """The pass looks through the target for rows that no key gives."""
    WRITING = auto()
    """The target has only rows that the pass wrote."""
    WAITING = auto()
    """The rows are right, but get no `as_of` until the view commits with all that it is `together` with."""


AMONG_OLD_ROWS = (Phase.COMPARING, Phase.RENUMBERING, Phase.REMOVING)
PASS_OVER_ROWS = (*AMONG_OLD_ROWS, Phase.WRITING)
_NEVER_WHOLE = (Phase.CATCHING_UP, Phase.REMOVING, Phase.WAITING)
_RANGES = attrgetter("ranges")


@dataclass
class Fill:
    """How far the server has got with one node."""

    node: int
    uuids: dict[str, str]
    """Of the collections that it fills, by the name of their table. A new claim finds them by these."""
    total: int
    done: int = 0
    """Roughly how many documents it has to read, and has read."""
    through: Key | None = None
    """The last key that it has passed."""
    refused: list[KeyRange] = field(default_factory=list)
    """The ranges on which the server failed. Steps evaluate them afterwards."""
    rows: int = 0
    """How many rows it has numbered."""

    def document(self) -> Document:
        return {**vars(self), "refused": [[each.after, each.through] for each in self.refused]}

    @classmethod
    def of(cls, document: Document) -> Self:
        return cls(**{**document, "refused": [KeyRange(*ends) for ends in document["refused"]]})


@dataclass
class ViewState:
    """All that another daemon needs in order to go on with the view."""

    # The build that it goes back to.
    tables: str
    """What the names of the view's tables start with."""
    fallbacks: PlanFallbacks
    fingerprint: str
    """A digest of all that decides the rows and the tables. If it changes, the state is void."""
    request: Timestamp | None
    """The refresh request that the build answered."""
    rebuilt: Timestamp
    """The cut at which the build began."""

    # What is still to do.
    dirty: list[Dirty]
    """By node."""
    phase: Phase = Phase.STEPPING
    unbuilt: list[int] = field(default_factory=list)
    """The nodes that have never been evaluated, and that steps leave to the server."""
    fill: Fill | None = None
    uncompared: Dirty = field(default_factory=Dirty)
    """The keys of the last node whose tables the server has filled, but not their rows."""
    looked_through: Key | None = None
    """While rows are being removed: the last `_id` of the target that was looked at."""
    first_waiting_node: int | None = None
    """The first node for which changes up to the cut are still to be noted, if there is one.

    Later nodes wait, and `time` stays where the oplog has all of those changes.
    """

    # Its cuts.
    time: Timestamp | None = None
    """The cut at which the stored output is right, except under the dirty keys."""
    noted: Timestamp | None = None
    """The last cut at which changes were noted."""
    before: Timestamp | None = None
    """For a first node with no table: the cut whose snapshot has the last output of its dirty keys."""
    right_at: Timestamp | None = None
    """The last cut at which nothing was dirty, or None until a build has ended."""

    inputs: InputTimes = field(default_factory=InputTimes)
    """When it read the views that it follows."""

    # What the last commit left.
    epoch: str | None = None
    """The epoch of the target's change log."""
    mark_id: str | None = None
    """The `_id` of that log's mark, if later commits may leave their time only there."""
    rows: int = 0
    sizes: dict[str, int] = field(default_factory=dict)
    """The bytes of each table's documents."""
    skipped: dict[str, int] = field(default_factory=dict)
    """How many keys are skipped, by the number of their node. As `sizes`, it counts uncommitted changes."""
    stopped: dict[str, int] = field(default_factory=dict)
    """Likewise, how many failures stop each partition, by its prefix."""
    freezing: Document = field(default_factory=dict)
    """What `Freezer` keeps."""
    held: list[str] = field(default_factory=list)
    """The partitions that are stopped in a view that it follows. Each counts once in `stopped`."""
    together: str | None = None
    """The group of views that it has joined."""

    @property
    def is_whole(self) -> bool:
        """Whether the rows are the pipeline's result at the view's cut."""
        for dirty in (*self.dirty, self.uncompared):
            if dirty.keys or dirty.ranges:
                return False
        return self.first_waiting_node is None and self.phase not in _NEVER_WHOLE

    @property
    def is_in_a_pass(self) -> bool:
        """Whether it has ranges of keys or of rows to go through, and not only keys that it can name."""
        return self.phase is Phase.REMOVING or any(map(_RANGES, (*self.dirty, self.uncompared)))

    @property
    def next_to_run(self) -> int | None:
        """The node that a step would go on with, or None if that needs further changes first."""
        for index, dirty in enumerate(self.dirty):
            if dirty.keys or dirty.ranges:
                return index if self.may_run(index) else None
        last = len(self.dirty) - 1
        return last if (self.phase is Phase.REMOVING or self.may_compare) and self.may_run(last) else None

    def may_run(self, index: int) -> bool:
        return self.phase is not Phase.CATCHING_UP and (
            self.first_waiting_node is None or index <= self.first_waiting_node
        )

    @property
    def may_compare(self) -> bool:
        """Whether rows can be evaluated without their node's tables, which must then hold at the cut."""
        return bool(self.uncompared) and self.first_waiting_node is None

    def mark(self, index: int, dirtied: Dirtied, max_keys: int) -> Everything | None:
        """Make keys of a node dirty. Gives the cause if that made all of them dirty."""
        dirty = self.dirty[index]
        if dirty.is_all:
            return None
        if isinstance(dirtied, KeyRange):
            if all(each.through for each in dirty.ranges):  # an earlier open one starts no later
                dirty.ranges = [*dirty.ranges, dirtied]
            return None
        if not isinstance(dirtied, Everything):
            dirty.keys.update(dict.fromkeys(dirtied))
            size = sum(sum(map(len, each.keys)) for each in self.dirty)
            if len(dirty.keys) <= max_keys and size <= _KEY_BYTES:
                return None
            dirtied = Everything("too_many_changes")
        dirty.add_everything()
        if dirty is self.dirty[-1]:
            if self.phase not in PASS_OVER_ROWS:  # a pass that has yet to begin does so with the first key
                dirty.ranges = [EVERY_KEY]
            self.uncompared, self.looked_through = Dirty(), None
            self.phase = Phase.COMPARING if self.phase in (Phase.REMOVING, Phase.WRITING) else self.phase
        return dirtied

    def copy(self) -> Self:
        """A state with its own dirty keys. It shares the counts, which go with the writes to tables."""
        own: Document = {"dirty": list(map(Dirty.copy, self.dirty)), "uncompared": self.uncompared.copy()}
        return type(self)(**vars(self) | own)

    def document(self) -> Document:
        is_whole = self.is_whole
        return {
            **vars(self),
            "fallbacks": dict(vars(self.fallbacks)),
            "inputs": self.inputs.document(is_whole=is_whole),
            "dirty": list(map(Dirty.document, self.dirty)),
            "phase": self.phase.value,
            "fill": self.fill and self.fill.document(),
            "uncompared": self.uncompared.document() if self.uncompared else None,
            "torn": not is_whole,
        }

    @classmethod
    def of(cls, document: Document) -> Self:
        typed: Document = {
            "inputs": InputTimes.of(document["inputs"]) if "inputs" in document else InputTimes(),
            "fallbacks": PlanFallbacks(**document["fallbacks"]),
            "dirty": list(map(Dirty.of, document["dirty"])),
            "phase": Phase(document["phase"]),
            "fill": document["fill"] and Fill.of(document["fill"]),
            "uncompared": Dirty.of(document["uncompared"]) if document["uncompared"] else Dirty(),
        }
        return cls(**{name: value for name, value in document.items() if name != "torn"} | typed)
