import json

import bson
import pytest
from bson import Binary, Decimal128, Int64, MaxKey, MinKey, ObjectId, Regex, Timestamp, json_util
from bson.datetime_ms import DatetimeMS
from hypothesis import given, settings
from hypothesis import strategies as st

from materializer.literals import parse_pipeline, parse_yaml

quick = settings(max_examples=100, derandomize=True, deadline=None, database=None)

int32 = st.integers(-(2**31), 2**31 - 1)
int64 = st.integers(-(2**63), 2**63 - 1)
without_nul = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=8)
keys = without_nul.filter(lambda key: not key.startswith("$")) | st.sampled_from(["$regex", "$type", "$sum"])
scalars = st.one_of(
    st.sampled_from([None, True, False, MinKey(), MaxKey()]),
    int32,
    int64.map(Int64),
    int64.map(DatetimeMS),
    st.datetimes(),
    st.floats(allow_nan=False),
    st.decimals(-1000, 1000, places=2).map(Decimal128),
    st.text(max_size=8),
    st.binary(max_size=8),
    st.binary(min_size=12, max_size=12).map(ObjectId),
    st.uuids().map(Binary.from_uuid),
    st.builds(Regex, without_nul, st.sampled_from(["", "i", "msx"])),
    st.builds(Timestamp, st.integers(0, 2**32 - 1), st.integers(0, 2**32 - 1)),
)
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=10)
pipelines = st.lists(values, max_size=4)


def encoded(pipeline):
    return bson.encode({"pipeline": pipeline})


def as_mongosh(value):
    match value:
        case list():
            return "[" + "".join(f"{as_mongosh(item)}, // item\n" for item in value) + "]"
        case dict():
            return "{" + "".join(f"{json.dumps(k)}: {as_mongosh(v)}," for k, v in value.items()) + "}"
        case Int64():
            return f"NumberLong('{int(value)}')"
        case float():
            return f"Double({json.dumps(value)})" if abs(value) < 2**53 else json.dumps(value)
        case DatetimeMS():
            return f"new Date(Long('{int(value)}'))"
        case Decimal128() | ObjectId():
            return f"{type(value).__name__}('{value}')"
        case Binary():
            return f"UUID('{value.as_uuid()}')"
        case Timestamp():
            return f"Timestamp({value.time}, {value.inc})"
    return json_util.dumps(value, ensure_ascii=False)


@quick
@given(pipelines)
@pytest.mark.soak
def test_canonical_extended_json_reads_back_as_json_and_as_yaml(pipeline):
    text = json_util.dumps(pipeline, json_options=json_util.CANONICAL_JSON_OPTIONS)
    assert encoded(parse_pipeline(text)) == encoded(pipeline)
    assert encoded(parse_yaml(text, "a.yaml")) == encoded(pipeline)


@quick
@given(pipelines)
@pytest.mark.soak
def test_mongosh_literals_read_back(pipeline):
    assert encoded(parse_pipeline(as_mongosh(pipeline))) == encoded(pipeline)
