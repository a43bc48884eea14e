"""However a stage is mistyped, planning gives a plan or a message, and never crashes."""

from collections import defaultdict
from contextlib import suppress
from random import Random

import pytest

from materializer import ViewError
from materializer.plan import Facts, Setting, make_plan, printed
from materializer.views.definition import Definition
from tests.corpus.views import VIEWS
from tests.plan.borderline import BORDERLINE
from tests.plan.typical import TYPICAL

SLIPS = [None, 0, 1.5, float("nan"), True, "", "$", "$$", "a.", [], [1], [[]], {}, {"": 1}, {"$a": {}}]


def mistyped(value, random):
    """With one part replaced or left out."""
    if not (isinstance(value, dict | list) and value) or random.random() < 0.15:
        return random.choice(SLIPS)
    copy = value.copy()
    place = random.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if random.random() < 0.1:
        del copy[place]
    else:
        copy[place] = mistyped(copy[place], random)
    return copy


@pytest.mark.soak
def test_a_mistyped_pipeline_gets_a_plan_or_a_message():
    random, planned = Random(1), 0
    for view in [*TYPICAL, *BORDERLINE, *(view for views in VIEWS.values() for view in views)] * 15:
        with suppress(ViewError):
            slipped = Definition.parse(view | {"pipeline": mistyped(view["pipeline"], random)})
            planned += bool(printed(make_plan(slipped, defaultdict(Facts), Setting("_part"))))
    assert planned > 1000
