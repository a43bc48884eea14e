"""Checking a definition, which needs no server."""

import re

import pytest
from bson import Binary, Decimal128, Int64, MaxKey, ObjectId, Regex, Timestamp
from bson.datetime_ms import DatetimeMS
from hypothesis import given, settings
from hypothesis import strategies as st

from materializer import ViewError
from materializer.views.declared import Declared
from materializer.views.definition import Definition

VIEW = {"_id": "totals", "source": "orders", "pipeline": []}
FIELDS = [field.alias or name for name, field in Definition.model_fields.items()]


def test_defaults_also_stand_for_null():
    view = Definition.parse({**VIEW, "target": None, "debounce": None})
    assert (view.target, view.form, view.mode) == ("totals", "versioned", "auto")
    assert (view.debounce, view.max_delay) == (0, 1)


@pytest.mark.parametrize("number", [int, float, Int64])
def test_numbers_may_have_any_drivers_type(number):
    fields = {"max_rows": number(5), "debounce": number(2), "indexes": [{"keys": {"total": number(-1)}}]}
    view = Definition.parse({**VIEW, **fields})
    assert (view.max_rows, view.debounce, view.indexes[0].keys) == (5, 2, {"total": -1})


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({"maxDelay": 1}, "unknown field 'maxDelay'. The nearest valid one is 'max_delay'"),
        ({"name": "x"}, "nearest valid one is '_id'"),
        ({"indexes": [{"key": {"a": 1}}]}, "nearest valid one is 'keys'"),
        ({"_id": 5}, "its name as `_id`"),
        ({"source": None}, "has no 'source'"),
        ({"source": ["orders"]}, "'source' is wrong"),
        ({"pipeline": {"$match": {}}}, "'pipeline' is wrong"),
        ({"paused": "false"}, "'paused' is wrong"),
        ({"form": "table"}, "'versioned' or 'generations'"),
        ({"debounce": "5 sec"}, "such as 250ms"),
        ({"debounce": -1}, "not a duration"),
        ({"timeout": 0}, "longer than 0"),
        ({"max_rows": 0}, "greater than 0"),
        ({"max_rows": True}, "should be a number"),
        ({"key_fields": "customer"}, "'key_fields' is wrong"),
        ({"key_fields": ["$customer"]}, "with no $"),
        ({"collation": {"strength": 2}}, "needs a locale"),
        ({"source": "system.users"}, "reserved"),
        ({"target": "storage.logs"}, "reserved"),
        ({"target": "a.tombstones"}, "tombstones"),
    ],
)
def test_a_fault_is_named(fields, shown):
    with pytest.raises(ViewError, match=re.escape(shown)):
        Definition.parse({**VIEW, **fields})


odd = [ObjectId(b"twelve bytes"), Regex("a"), Binary(b"x", 4), MaxKey(), Timestamp(1, 1), DatetimeMS(2**60)]
values = st.recursive(
    st.sampled_from(
        [*odd, None, True, -1, 2**62, float("nan"), Decimal128("NaN"), "", "$a", "a\0", "9" * 400]
    ),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["keys", "$match", ""]), inner)
    ),
    max_leaves=4,
)


@settings(max_examples=500)
@given(st.sampled_from(FIELDS), values)
def test_any_value_gives_a_definition_or_an_error_of_the_view(field, value):
    declared = Declared.of({**VIEW, field: value})
    assert isinstance(declared.definition, Definition) or declared.definition.cause
    assert isinstance(declared.name, str)
