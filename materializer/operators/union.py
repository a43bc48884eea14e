"""Union: `$unionWith`. A key is the number of a branch together with a key of that branch.

Its plain twin is the stage itself. A branch that only scans a collection is read from there, and any other
from a table of its output. A changed document costs that document. It would be wrong if a later stage could
see the order that a `$sort` gave to a branch.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from bson import MaxKey

from materializer.operators.base.context import Context, Pending
from materializer.operators.base.description import Description
from materializer.operators.base.draft import Draft
from materializer.operators.base.key_spaces import KeySpace
from materializer.operators.base.keys import KeyRange, Keys, Selection
from materializer.operators.base.node import Node, with_tags
from materializer.operators.base.operator import Dirtied, Entry, Everything, Head, Subject
from materializer.operators.base.queries import Query
from materializer.operators.base.tables import SIMPLE, Collation
from materializer.operators.scan import changed_entries, output_table
from materializer.pipeline.analysis.fields import fields_needed
from materializer.pipeline.stages import Pipeline, collection_of, kind_of, name_of, subpipeline
from materializer.pipeline.tags import TAG, TAGGED_KEY
from storage.values import raw
from storage.values.raw import Key, Wrapped

_PAST_ALL = raw.key_of(raw.tagged(MaxKey()))


@dataclass(frozen=True)
class Branches(KeySpace):
    """The keys of each branch in turn."""

    nodes: list[Node] = field(default_factory=list)

    @property
    def collation(self) -> Collation:
        first, *others = (node.head.keys.collation for node in self.nodes)
        return first if all(other == first for other in others) else SIMPLE

    @property
    def fit_in_an_id(self) -> bool:
        return all(node.head.keys.fit_in_an_id for node in self.nodes)

    async def size(self, context: Context, at_most: int) -> int:
        return sum([await node.head.keys.size(context, at_most) for node in self.nodes])

    async def end_of_range(self, context: Context, span: KeyRange, size: int) -> Key | None:
        return await self._nth(context, span, size, is_an_end=True)

    async def first_in(self, context: Context, span: KeyRange) -> Key | None:
        return await self._nth(context, span, 1, is_an_end=False)

    async def _nth(self, context: Context, span: KeyRange, number: int, *, is_an_end: bool) -> Key | None:
        """It goes no further than the end of the span's first branch."""
        (branch, part), *later = self.parts(span)
        assert isinstance(part, KeyRange)
        keys = self.nodes[branch].head.keys
        key = await keys.end_of_range(context, part, number)
        # Under different collations, the branch and the union's tables would end the range at different keys.
        if key is None or (is_an_end and keys.collation != self.collation and Keys([key]).has_text):
            return _in_branch(branch, _PAST_ALL) if later else None
        return _in_branch(branch, key)

    def parts(self, selection: Selection) -> Iterator[tuple[int, Selection]]:
        """The selection, as one of each branch's own keys."""
        if isinstance(selection, Keys):
            split = list(map(_split, selection.keys))
            for number in sorted({number for number, _ in split}):
                yield number, Keys([key for each, key in split if each == number])
            return
        first, after = _split(selection.after) if selection.after else (0, None)
        last, through = _split(selection.through) if selection.through else (len(self.nodes) - 1, None)
        for number in range(first + (after == _PAST_ALL and first < last), last + 1):
            ends = after if number == first else None, through if number == last else None
            yield number, KeyRange(ends[0], None if ends[1] == _PAST_ALL else ends[1])


@dataclass(eq=False, kw_only=True)
class Union(Head):
    keys: Branches = field(default_factory=Branches)
    key_expression: str = TAGGED_KEY

    @property
    def read_at_once(self) -> frozenset[str]:
        return frozenset()  # each branch is scanned by itself

    async def changed(self, context: Context, collection: str, ids: Collection[Wrapped]) -> Dirtied:
        keys: list[Key] = []
        for number, branch in enumerate(self.keys.nodes):
            if collection in branch.head.watches:
                found = await branch.head.changed(context, collection, ids)
                if isinstance(found, Everything | KeyRange):
                    return found
                keys += (_in_branch(number, key) for key in found)
        return keys

    def queries(self, selection: Selection, pending: Pending) -> list[Query]:
        queries: list[Query] = []
        for number, part in self.keys.parts(selection):
            branch = self.keys.nodes[number]
            numbered = {"$set": {TAG: {"$mergeObjects": [{"k": {"branch": number, "key": TAGGED_KEY}}]}}}
            stages = [*with_tags(branch.head, branch.stages), numbered]
            queries += (query.then(stages) for query in branch.head.queries(part, pending))
        return queries

    def subject(self, key: Key) -> Subject:
        number, own = _split(key)
        return self.keys.nodes[number].head.subject(own)


def lower(draft: Draft, stages: Pipeline) -> int:
    collection = collection_of(stages[0])
    if name_of(stages[0]) != "$unionWith" or collection is None or draft.trunk is not None:
        return 0
    shows = draft.shows_order(stages[1:])
    other = draft.on(collection, ends_in_order=shows)
    draft.lowering.from_source(other, subpipeline(stages[0]))
    if shows and (draft.open.order or other.open.order):
        return 0
    union = draft.open.head
    if not isinstance(union, Union) or draft.open.joins:
        union = Union(description=Description("Union", "branch and key", "the changed documents"))
    for side in (draft, other):
        _add(union, side, fields_needed(stages[1:]))
    branches = union.keys.nodes
    multiplies = any(kind_of(stage).multiplies for branch in branches for stage in branch.stages)
    union.repeats_keys = multiplies or any(branch.head.repeats_keys for branch in branches)
    scanned = [branch.head.scans for branch in branches if branch.head.scans]
    union.description.title = f"Union of {', '.join(scanned)}" if scanned else "Union"
    draft.nodes += other.nodes
    draft.open = Node(union)
    return 1


def _add(union: Union, side: Draft, reads: frozenset[str] | None) -> None:
    node, branches = side.open, union.keys.nodes
    if node.head is union:
        branches[:] = [replace(each, stages=[*each.stages, *node.stages]) for each in branches]
        return
    if node.joins or not node.head.scans:
        node, inlet = output_table(side, reads)
        side.close(union, replace(inlet, absorb=partial(_changed_entries, len(branches))))
    branches.append(node)
    union.watches |= node.head.watches
    union.tables += node.head.tables
    union.description.wanted_indexes += node.head.description.wanted_indexes


async def _changed_entries(
    number: int, context: Context, left: Sequence[Entry], came: Sequence[Entry]
) -> Dirtied:
    return [_in_branch(number, key) for key in await changed_entries(context, left, came)]


def _in_branch(number: int, key: Key) -> Key:
    return raw.key_of(raw.nested({b"branch": raw.tagged(number), b"key": raw.unwrap(key)}))


def _split(key: Key) -> tuple[int, Key]:
    number, own = raw.items(raw.unwrap(key))
    return raw.integer(number), raw.key_of(own)
