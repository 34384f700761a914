"""Turn a `where` dict into a test of a row's tags."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from typing import Any

from headrace.errors import InvalidArgument
from headrace.protocol.tags import PLAIN_TYPES, visible

Filter = Callable[[Mapping[str, Any]], bool]

_ABSENT = object()
_ORDERS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_OPERATORS = ("==", "!=", *_ORDERS, "in", "not in", "exists")
# Other query languages' names, which look nothing like ours.
_SPELLINGS = {"eq": "==", "=": "==", "ne": "!=", "<>": "!=", "nin": "not in"}
_SPELLINGS |= {"lt": "<", "le": "<=", "lte": "<=", "=<": "<=", "gt": ">", "ge": ">=", "gte": ">=", "=>": ">="}


def compile_where(where: Mapping[str, Any] | None) -> Filter | None:
    """A test that holds when all the conditions do, or `None` if there are none. The test never raises.

    `!=` and `not in` are the exact opposites of `==` and `in`, so they match a tag that is absent or of another type.
    """
    if where is None:
        return None
    if not isinstance(where, Mapping):
        raise InvalidArgument(f"where must be a dict of tag names to conditions, not {type(where).__name__}")
    tests = []
    for name, condition in where.items():
        if not isinstance(name, str):
            raise InvalidArgument(f"where: a tag name must be a string, not {name!r}")
        if not isinstance(condition, Mapping):
            condition = {"==": condition}
        if not condition:
            raise InvalidArgument(f"where[{name!r}] has no operator; use one of {', '.join(_OPERATORS)}")
        tests += [_compile(name, symbol, operand) for symbol, operand in condition.items()]
    return _all_of(tests) if tests else None


def compile_undecided(where: Mapping[str, Any]) -> Filter:
    """A test for tags that fail `where`: whether they do so only for want of some that have not been set."""
    tests = {name: compile_where({name: condition}) for name, condition in where.items()}
    return lambda tags: all(test(tags) for name, test in tests.items() if test and name in tags)


def required_values(where: Mapping[str, Any] | None) -> tuple[str, frozenset[Any]] | None:
    """A tag, and values of which a row must have one to pass a sound `where`. None if there is no such tag."""
    for name, condition in (where or {}).items():
        for symbol, operand in condition.items() if isinstance(condition, Mapping) else [("==", condition)]:
            values = map(visible, {"==": [operand], "in": operand}.get(symbol, ()))
            if found := frozenset(value for value in values if value == value):
                return name, found
    return None


def _all_of(tests: list[Filter]) -> Filter:
    # Nested closures beat a generator for every row; halving keeps the nesting shallow.
    if len(tests) == 1:
        return tests[0]
    first, second = _all_of(tests[: len(tests) // 2]), _all_of(tests[len(tests) // 2 :])
    return lambda tags: first(tags) and second(tags)


def _compile(name: str, symbol: Any, operand: Any) -> Filter:
    if symbol in ("==", "!="):
        if isinstance(operand, (list, tuple, set, frozenset)):
            meant = "in" if symbol == "==" else "not in"
            raise InvalidArgument(f"where[{name!r}] compares with a list; did you mean {{{meant!r}: [...]}}?")
        return _membership(name, [operand], symbol == "==")
    if symbol in ("in", "not in"):
        if not isinstance(operand, (list, tuple, set, frozenset)):
            raise InvalidArgument(f"where[{name!r}]: {symbol!r} needs a list, not {operand!r}")
        return _membership(name, list(operand), symbol == "in")
    if symbol in _ORDERS:
        if operand is None:
            raise InvalidArgument(f"where[{name!r}]: {symbol!r} needs a number or a string, not None")
        return _order(name, _ORDERS[symbol], _scalar(name, operand))
    if symbol == "exists":
        if not isinstance(operand, bool):
            raise InvalidArgument(f"where[{name!r}]: 'exists' needs True or False, not {operand!r}")
        return lambda tags: (name in tags) is operand
    word = str(symbol).strip("$_ ").lower()
    near = [_SPELLINGS[word]] if word in _SPELLINGS else get_close_matches(word, _OPERATORS, n=1)
    hint = f"did you mean {near[0]!r}?" if near else f"use one of {', '.join(_OPERATORS)}"
    raise InvalidArgument(f"where[{name!r}] has an unknown operator {symbol!r}; {hint}")


def _scalar(name: str, operand: Any) -> Any:
    value = visible(operand)
    if type(value) not in PLAIN_TYPES:
        raise InvalidArgument(f"where[{name!r}] can compare only with numbers, strings, booleans and None")
    return value


def _membership(name: str, operands: list[Any], wanted: bool) -> Filter:
    scalars = [_scalar(name, operand) for operand in operands]
    values = frozenset(value for value in scalars if value == value)  # a set would find NaN by identity

    def test(tags: Mapping[str, Any]) -> bool:
        value = tags.get(name, _ABSENT)
        if type(value) not in PLAIN_TYPES:
            value = visible(value)
            if type(value) is not float:
                return not wanted
        return (value in values) is wanted

    return test


def _order(name: str, compare: Callable[[Any, Any], bool], bound: Any) -> Filter:
    comparable = frozenset({str} if type(bound) is str else {bool, int, float})

    def test(tags: Mapping[str, Any]) -> bool:
        value = tags.get(name)
        if type(value) not in comparable:
            value = visible(value)
            if type(value) not in comparable:
                return False
        return compare(value, bound)

    return test
