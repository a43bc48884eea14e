"""What a step holds depends on the settings, and not on a join's fan-out or on the size of the view."""

from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import pytest

from materializer.engine.committer import Committer
from materializer.targets.diff import Diff
from tests.engine import kinds
from tests.engine.trial import assert_no_hidden_fault
from tests.plan.case import TOTAL, UNWOUND, group, lookup
from tests.support.harness import metric

ORDERS, ROWS, RANGE, IDS = 300, 20, 40, 60
SETTINGS = {"max_transaction_rows": ROWS, "build_range": RANGE, "max_pending_ids": IDS}
RATED = [lookup("shops", "seller"), UNWOUND, group("$_id", total=TOTAL, rate={"$sum": "$joined.rate"})]


@contextmanager
def peaks():
    """The most of each kind of thing that any step held when it came to commit."""
    most, shown = Counter(), Counter()
    commit, show = Committer.commit, Diff.show

    def counted_show(diff, documents):
        shown[diff.changes] += len(documents := list(documents))
        show(diff, documents)

    async def counted_commit(committer):
        write_set, rows = committer.write_set, committer.write_set.rows
        held = Counter(
            source_keys=len((rows.partly_committed if rows else write_set.state).dirty[0].keys),
            table_writes=write_set.tables.count,
            changed_rows=rows.changes.count if rows else 0,
            stored_rows=shown[rows.changes] if rows else 0,
        )
        most.update(held - most)
        return await commit(committer)

    with patch.object(Committer, "commit", counted_commit), patch.object(Diff, "show", counted_show):
        yield most


def assert_within_limits(most):
    assert most["source_keys"] <= IDS and most["table_writes"] <= 2 * ROWS
    assert 0 < most["changed_rows"] <= RANGE and 0 < most["stored_rows"] <= 2 * RANGE


@pytest.mark.soak
async def test_a_joined_document_that_half_the_rows_join_is_followed_in_bounded_steps(harness, db):
    await kinds.stock(db, ORDERS)
    copies = await kinds.declare(harness, "indexed_join", "copied_join")
    copies["groups"] = await harness.declare(RATED, "groups")
    daemon = await harness.start(**SETTINGS)
    await kinds.check(harness, copies)
    with peaks() as most:
        await db.shops.update_one({"_id": 0}, {"$inc": {"rate": 1}})
        await kinds.check(harness, copies)
    assert_within_limits(most)
    assert_no_hidden_fault(daemon)
    assert metric(daemon, "fallbacks_total", view="indexed_join", reason="too_many_changes") == 1


@pytest.mark.soak
async def test_a_rebuild_meets_the_existing_rows_in_bounded_steps(harness, db):
    await kinds.stock(db, ORDERS)
    copies = await kinds.declare(harness, "scan", "sums")
    daemon = await harness.start(**SETTINGS)
    await kinds.check(harness, copies)
    with peaks() as most:
        for name, copy in copies.items():
            most_go = {"$match": {"_id": {"$mod": [5, 0]}}}
            copy.view = (await harness.declare([most_go, *copy.view["pipeline"]], name)).view
        await kinds.check(harness, copies)
    assert_within_limits(most)
    assert {copy.resets for copy in copies.values()} == {1}
    assert_no_hidden_fault(daemon)
