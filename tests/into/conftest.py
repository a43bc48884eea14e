import pytest

from tests.cli.conftest import _plain_environment, cli, command  # noqa: F401
from tests.faults.conftest import proxy  # noqa: F401
from tests.support.patience import patient_waits  # noqa: F401


@pytest.fixture
async def posts(db):
    """Post 0 has no comment, post 1 has one, and so on."""
    await db.posts.insert_many({"_id": n, "title": f"post {n}"} for n in range(4))
    await db.comments.insert_many({"post": n} for n in range(4) for _ in range(n))
    return db.posts
