"""Readers of the shop's views, who must notice nothing of an upgrade."""

from tests.compatibility.shop import VIEWS
from tests.support.harness import PATIENCE
from tests.support.oracle import ComposedOracle, Copy, aggregate_raw, assert_same_rows, same, stored_rows


class Undisturbed(Copy):
    """Once it has a version, it takes no reset, and no row that it already has."""

    async def apply(self, page):
        if self.version is not None:
            name = self.view["_id"]
            assert not page.reset, f"{name} was reset"
            again = [
                row for row in page.changed if row.key in self.rows and same(row.value, self.rows[row.key])
            ]
            assert not again, f"{name} sent rows again"
        await super().apply(page)


def readers(db, kind=Undisturbed):
    oracle = ComposedOracle(db)
    for view in VIEWS:
        oracle.remember(view)
    return {view["_id"]: kind(db, confined(view), oracle=oracle) for view in VIEWS if "form" not in view}


def confined(view):
    """With the pipeline that gives the rows of the view's partition."""
    scope = [{"$match": {"tenant": view["partition"]}}] if "partition" in view else []
    return {**view, "pipeline": [*scope, *view["pipeline"]]}


async def stored_groups(db):
    """How many documents there are in the collections that all views shared for their groups."""
    names = await db.list_collection_names(filter={"name": {"$regex": r"^materializer\.state"}})
    return sum([await db[name].count_documents({}) for name in names])


async def check_all(harness, copies):
    """Wait for every view. Gives the names of those whose readers got rows or tombstones."""
    news = set()
    for view in VIEWS:
        if copy := copies.get(name := view["_id"]):
            if any(page.changed or page.tombstones for page in await harness.check(copy)):
                news.add(name)
        else:
            await harness.views.wait(name, timeout=PATIENCE)
            assert_same_rows(await stored_rows(harness.db, name), await aggregate_raw(harness.db, view))
    return news
