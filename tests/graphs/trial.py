"""One generated graph under constant transactions, and the comparison of all that its readers were told.

The readers only note their pages, so that they see as many as they can. The oracle runs afterwards.
"""

import asyncio
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from random import Random

from bson import Timestamp
from more_itertools import map_reduce

from storage.values.form import Form
from tests.graphs import random_graphs
from tests.graphs.random_graphs import COLLECTIONS, IDS, TENANTS
from tests.graphs.reading import assert_one_time, beside, caught_up, in_one_snapshot, label, of_tenant
from tests.graphs.writing import constantly, in_one_transaction, redefine
from tests.support.harness import PATIENCE, eventually
from tests.support.oracle import Copy, assert_same_rows, for_partition

_TIMES_IN_A_PHASE = 3
"""How many further times the readers must be told between two disturbances."""
_BETWEEN_READS = 0.01


@dataclass
class Told:
    """The rows that a reader had at an `as_of`."""

    copy: Copy
    as_of: Timestamp
    rows: list
    editions: range
    """The editions of the graph that it may be of."""


@dataclass
class Snapshot:
    """The targets of a group's members, as one snapshot had them."""

    members: list[Copy]
    time: Timestamp
    documents: dict
    editions: range


class GraphTrial:
    def __init__(self, harness, seed, sources=()):
        """With `sources`, each view has one of those databases, or now and then none, as its source."""
        self._sources = sources
        self._harness, self._db, self._seed = harness, harness.db, seed
        # Writes have their own generator, since their number differs from run to run.
        self._random, self._random_writes = Random(seed), Random(f"{seed}/writes")
        self._editions = [self._placed(random_graphs.random_graph(self._random))]
        """The definitions of all views, at first and after each edit."""
        self._copies, self._commits, self._told, self._snapshots = [], [], [], []
        self._expected = {}
        self.counts = Counter()
        self.patience = PATIENCE

    @contextmanager
    def described(self):
        """Add the seed and the graph to any failure."""
        try:
            yield
        except BaseException as error:
            error.add_note(f"The seed is {self._seed}.")
            for number, views in enumerate(self._editions):
                new = [view for view in views if not number or view not in self._editions[number - 1]]
                error.add_note("\n".join([f"Edition {number} of the graph:", *map(str, new)]))
            raise

    async def declare(self):
        """Fill the collections, and declare the views in a random order."""
        for collection in (db[name] for db in self._databases for name in COLLECTIONS):
            documents = [{"_id": n, **random_graphs.random_document(self._random)} for n in range(IDS)]
            # No write deletes these. A tenant with no document has no rows, whatever it is united with.
            documents += [
                {"_id": IDS + n, "tenant": each, "key": n, "value": 1} for n, each in enumerate(TENANTS)
            ]
            await collection.insert_many(documents)
            if self._random.random() < 0.5:
                await collection.create_index("key")
        await self._write()
        for view in self._random.sample(self._editions[0], len(self._editions[0])):
            await self._harness.views.declare(view, force=True)
        for view in self._editions[0]:
            copy = Copy(self._db, view, checked=False)
            self._copies += [of_tenant(copy, each) for each in TENANTS] if "partition_by" in view else [copy]

    async def edit(self):
        self._editions.append(self._placed(random_graphs.edited(self._random, self._editions[-1])))
        old, new = self._editions[-2:]
        await redefine(self._db, [view for view in new if view not in old])

    async def run(self, disturbances, *, has_large_changes=False):
        """Keep writing and reading, and call each async function in turn. Every view must keep up meanwhile.

        With `has_large_changes`, plain queries may see a change in part, so snapshots are not compared.
        """
        await self._write()  # a collection that was sharded after the first cannot be read at its time
        await caught_up(self._harness, self._copies, self.patience)
        readers = [self._read(copy) for copy in self._copies]
        members = [copy for copy in self._copies if "together" in copy.view]
        for group in map_reduce(members, lambda copy: copy.view["together"]).values():
            readers.append(self._read_group(group, in_snapshots=not has_large_changes))
        async with beside(*readers), constantly(self._write):
            await self._phase()
            for disturb in disturbances:
                await disturb()
                await self._phase()
            await eventually(self._has_enough_to_compare, self.patience)
        await self._compare_pages()
        await self._compare_snapshots()
        await self._compare_at_rest()

    @property
    def _databases(self):
        return [self._db, *self._sources]

    def _placed(self, views):
        """The database depends on the pipeline, so an edit may move a view to another."""

        def placed(view):
            choice = Random(f"{view['_id']}{view['pipeline']}").choice([self._db, *self._sources * 3])
            return {**view, "source_database": choice.name}

        return list(map(placed, views)) if self._sources else views

    async def _write(self):
        random = self._random_writes
        chosen = random.sample(self._databases, random.randint(1, 2)) if self._sources else [self._db]
        writes = [
            (db[name], write) for db in chosen for name, write in random_graphs.random_transaction(random)
        ]
        self._commits.append(await in_one_transaction(self._db, writes))

    async def _phase(self):
        began = self._commits[-1]

        async def has_moved_on():
            return len({told.as_of for told in self._told if told.as_of > began}) >= _TIMES_IN_A_PHASE

        await eventually(has_moved_on, self.patience)
        views = self._harness.views
        await asyncio.gather(*(views.wait(view["_id"], timeout=self.patience) for view in self._editions[-1]))

    async def _has_enough_to_compare(self):
        """How soon that is depends on the machine."""
        return sum(bool(told.rows) for told in self._told) >= 10 and self.counts["times of members"] >= 3

    async def _read(self, copy):
        async for page in copy.storage.follow():
            await copy.apply(page)
            if page.as_of:
                self._told.append(Told(copy, page.as_of, list(copy.rows.values()), self._editions_so_far()))

    async def _read_group(self, members, *, in_snapshots):
        members = [Copy(self._db, copy.view, checked=False) for copy in members]
        names = sorted({copy.view["_id"] for copy in members})
        while True:
            self.counts["times of members"] += len(await assert_one_time(members))
            if in_snapshots:
                time, documents = await in_one_snapshot(self._db, names)
                if not any(documents == earlier.documents for earlier in self._snapshots):
                    self._snapshots.append(Snapshot(members, time, documents, self._editions_so_far()))
            await asyncio.sleep(_BETWEEN_READS)

    def _editions_so_far(self):
        return range(len(self._editions))[::-1]

    async def _compare_pages(self):
        """Each page is right at its `as_of` under one whole edition."""
        for told in sorted(self._told, key=lambda told: told.as_of):
            differences = []
            for edition in told.editions:
                if not (difference := await self._difference(told.copy, told.rows, told.as_of, edition)):
                    break
                differences.append(f"under edition {edition}: {difference}")
            else:
                raise AssertionError(f"{label(told.copy)} is wrong at {told.as_of}, {'; '.join(differences)}")

    async def _compare_snapshots(self):
        """In each snapshot, all members are right after one and the same transaction, under one edition."""
        for snapshot in self._snapshots:
            # A commit's time here can be later than its real one, so the first after the snapshot counts too.
            known = sum(time <= snapshot.time for time in self._commits) + 1
            moments = ((t, edition) for t in self._commits[:known][::-1] for edition in snapshot.editions)
            for time, edition in moments:
                if await self._is_right(snapshot, time, edition):
                    break
            else:
                raise AssertionError(
                    f"members disagree in the snapshot {snapshot.time}: {snapshot.documents}"
                )
            self.counts["snapshots"] += 1

    async def _is_right(self, snapshot, time, edition):
        for copy in snapshot.members:
            form = Form(copy.view.get("partition"), "tenant")
            rows = [form.load(dict(row)) for row in snapshot.documents[copy.view["_id"]] if form.holds(row)]
            if await self._difference(copy, rows, time, edition):
                return False
        return True

    async def _compare_at_rest(self):
        await caught_up(self._harness, self._copies, self.patience)
        for copy in self._copies:
            assert copy.as_of, f"{label(copy)} has no as_of at rest"
            last = self._commits[-1], len(self._editions) - 1
            difference = await self._difference(copy, list(copy.rows.values()), *last)
            assert not difference, f"{label(copy)} is wrong at rest: {difference}"

    async def _difference(self, copy, rows, time, edition):
        """Say how rows differ from the oracle's, if they do."""
        if (key := (label(copy), time, edition)) not in self._expected:
            views = self._editions[edition]
            [view] = [view for view in views if view["_id"] == copy.view["_id"]]
            view = for_partition(view, copy.view["partition"]) if "partition_by" in view else view
            self._expected[key] = await self._harness.oracle.aggregate(view, time, views)
        try:
            assert_same_rows(rows, self._expected[key])
        except AssertionError as error:
            return str(error)
        return None
