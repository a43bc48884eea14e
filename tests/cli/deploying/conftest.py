import json

import pytest


@pytest.fixture
def folder(tmp_path):
    """Makes a folder hold these views and no others."""

    def fill(*views):
        for old in tmp_path.glob("*.json"):
            old.unlink()
        for each in views:
            (tmp_path / f"{each['_id']}.json").write_text(json.dumps(each))
        return tmp_path

    return fill
