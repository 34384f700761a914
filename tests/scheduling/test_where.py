import math

import pytest
from msgspec.msgpack import Ext

from headrace.errors import InvalidArgument
from headrace.protocol.tags import NUMBER, NUMBER_PREFIX, OPAQUE
from headrace.scheduling.where import compile_where


def boxed(number):
    return Ext(NUMBER, NUMBER_PREFIX.pack(number) + b"object")


VALUES = {"1": 1, "2.5": 2.5, "boxed": boxed(3), "a": "a", "none": None, "nan": math.nan}
VALUES |= {"opaque": Ext(OPAQUE, b"object"), "list": [1]}
ROWS = {name: {"x": value} for name, value in VALUES.items()} | {"absent": {"y": 1}}


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        (1.0, {"1"}),
        (3, {"boxed"}),
        (boxed(2.5), {"2.5"}),
        (None, {"none"}),
        (math.nan, set()),
        ({"==": "a"}, {"a"}),
        ({"!=": 3}, set(ROWS) - {"boxed"}),
        ({"<": 2.5}, {"1"}),
        ({"<=": boxed(2.5)}, {"1", "2.5"}),
        ({">": 2.5}, {"boxed"}),
        ({">=": "a"}, {"a"}),
        ({">=": 1, "<": 3, "!=": 1}, {"2.5"}),
        ({"in": [boxed(1), 3, "a", None]}, {"1", "boxed", "a", "none"}),
        ({"in": []}, set()),
        ({"not in": (1, "a")}, set(ROWS) - {"1", "a"}),
        ({"exists": True}, set(VALUES)),
        ({"exists": False}, {"absent"}),
    ],
)
def test_matches(condition, expected):
    matches = compile_where({"x": condition})
    assert {name for name, tags in ROWS.items() if matches(tags)} == expected


def test_all_conditions_must_hold():
    tags = {f"tag{number}": number for number in range(2000)}
    matches = compile_where(tags)
    assert matches(tags)
    assert not any(matches(tags | {name: -1}) for name in ("tag0", "tag1000", "tag1999"))


def test_no_conditions_is_no_filter():
    assert compile_where(None) is None
    assert compile_where({}) is None


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("x > 1", "must be a dict"),
        ({1: 1}, "must be a string"),
        ({"x": {}}, "no operator"),
        ({"x": [1, 2]}, "did you mean {'in'"),
        ({"x": {"not_in": [1]}}, "did you mean 'not in'"),
        ({"x": {"$gte": 1}}, "did you mean '>='"),
        ({"x": {7: 1}}, "use one of"),
        ({"x": {"in": "abc"}}, "needs a list"),
        ({"x": {"in": [[1]]}}, "can compare only"),
        ({"x": {"==": {"<": 1}}}, "can compare only"),
        ({"x": Ext(OPAQUE, b"object")}, "can compare only"),
        ({"x": {"<": None}}, "number or a string"),
        ({"x": {"exists": 1}}, "True or False"),
    ],
)
def test_malformed_filters_are_refused(where, message):
    with pytest.raises(InvalidArgument, match=message):
        compile_where(where)
