"""Bad input gets a typed error that names the culprit, and changes nothing."""

import threading

import numpy as np
import pytest
from msgspec.structs import replace

import headrace
from headrace import DuplicateKey, Gate, InvalidArgument, InvalidType, NotFound, Order, Ranks, Ratio, StaleHandle
from tests.client.helpers import numbered, take, tokens

FLOATS, LOCK = np.zeros(2), threading.Lock()


@pytest.fixture
def part(client, name):
    part = client.partition(name, group_size=2, tasks=["work", "other"])
    part.put({**numbered(2), "ids": tokens([3, 9])}, keys=["a", "b"], tags={"step": 1})
    return part


def contents(part):
    return part.list(), repr(part.get(["a", "b"], numpy=True)), replace(part.status(), tasks={})


def refused(part, call, error, culprit):
    before = contents(part)
    with pytest.raises(error, match=culprit) as caught:
        call()
    assert isinstance(caught.value, headrace.Error)
    assert contents(part) == before


def cases(table):
    return pytest.mark.parametrize(("call", "error", "culprit"), table.values(), ids=table)


PARTITION_CALLS = {
    "columns of different lengths": (lambda p: p.put({"x": [1, 2], "short": [1]}), InvalidArgument, "short"),
    "a column that is no column": (lambda p: p.put({"text": "ab"}), InvalidArgument, "text"),
    "columns that are no dict": (lambda p: p.put([1, 2]), InvalidArgument, "dict"),
    "no columns": (lambda p: p.put({}), InvalidArgument, "column"),
    "a field name that is no string": (lambda p: p.put({7: [1]}), InvalidArgument, "7"),
    "a key twice": (lambda p: p.put(numbered(2), keys=["c", "c"]), DuplicateKey, "'c'"),
    "a key that exists": (lambda p: p.put(numbered(2), keys=["c", "a"]), DuplicateKey, "'a'"),
    "too few keys": (lambda p: p.put(numbered(2), keys=["c"]), InvalidArgument, "keys"),
    "a key that is no string": (lambda p: p.put(numbered(1), keys=[5]), InvalidArgument, "keys"),
    "too few tags": (lambda p: p.put(numbered(2), tags=[{}]), InvalidArgument, "tags"),
    "too few groups": (lambda p: p.put(numbered(2), groups=["g"]), InvalidArgument, "groups"),
    "an overfull group": (lambda p: p.put(numbered(3), groups="g"), InvalidArgument, "'g'"),
    "another dtype": (lambda p: p.put({"new": FLOATS, "n": FLOATS}), InvalidType, "`n`.*int64.*float64"),
    "another dtype, in bulk": (lambda p: p.put({"n": np.zeros((2, 2**16))}), InvalidType, "`n`"),
    "an unpicklable value": (lambda p: p.put({"lock": [None, LOCK]}), InvalidType, "lock.*row 1|row 1.*lock"),
    "an unpicklable tag": (lambda p: p.put(numbered(1), tags={"guard": LOCK}), InvalidType, "guard"),
    "no copies": (lambda p: p.put(numbered(1), repeat=0), InvalidArgument, "repeat"),
    "a negative version": (lambda p: p.put(numbered(1), version=-1), InvalidArgument, "version"),
    "a negative timeout": (lambda p: p.put(numbered(1), timeout=-1), InvalidArgument, "timeout"),
    "several timeouts": (lambda p: p.put(numbered(1), timeout=FLOATS), InvalidArgument, "timeout"),
    "a repeat for each row": (lambda p: p.put(numbered(2), repeat=np.array([1, 2])), InvalidArgument, "repeat"),
    "get of a missing key": (lambda p: p.get(["a", "nobody"]), NotFound, "nobody"),
    "get of a missing field": (lambda p: p.get(["a"], ["n", "absent"]), NotFound, "absent"),
    "get of an id never given": (lambda p: p.get([2**40]), NotFound, str(2**40)),
    "get of a float": (lambda p: p.get([1.5]), InvalidArgument, "rows"),
    "update of a missing key": (lambda p: p.update(["a", "nobody"], {"x": [1, 2]}), NotFound, "nobody"),
    "update of a row twice": (lambda p: p.update(["a", "a"], {"x": [1, 2]}), InvalidArgument, "'a'"),
    "update with too few values": (lambda p: p.update(["a", "b"], {"x": [1]}), InvalidArgument, "`x`"),
    "update with another dtype": (lambda p: p.update(["a"], {"n": FLOATS[:1]}, tags={"t": 1}), InvalidType, "`n`"),
    "delete of a missing key": (lambda p: p.delete(["a", "nobody"]), NotFound, "nobody"),
    "an unknown operator": (lambda p: p.count({"step": {"$lt": 2}}), InvalidArgument, "did you mean '<'"),
    "a filter that is no dict": (lambda p: p.list(lambda tags: True), InvalidArgument, "where"),
    "closing an unknown group": (lambda p: p.close_groups("nobody"), NotFound, "nobody"),
    "waiting for an undeclared task": (lambda p: p.wait_finished("wrok", timeout=0), InvalidArgument, "wrok"),
}


@cases(PARTITION_CALLS)
def test_a_bad_call_on_a_partition(part, call, error, culprit):
    refused(part, lambda: call(part), error, culprit)


BATCH_CALLS = {
    "too few values": (lambda b: b.commit({"x": [1]}), InvalidArgument, "`x`"),
    "another dtype": (lambda b: b.commit({"x": [1, 2], "m": FLOATS}, tags={"t": 1}), InvalidType, "`m`"),
    "an unpicklable value": (lambda b: b.commit({"lock": [LOCK, LOCK]}), InvalidType, "lock"),
    "a bad emit": (lambda b: b.commit({"x": [1, 2]}, emit={"n": FLOATS}), InvalidType, "`n`"),
    "too few done flags": (lambda b: b.extend({"x": tokens([1, 1])}, done=[True]), InvalidArgument, "done"),
    "done as a column": (lambda b: b.extend({"x": tokens([1, 1])}, done=np.zeros((2, 1), bool)), InvalidType, "done"),
    "done in words": (lambda b: b.extend({"x": tokens([1, 1])}, done=["stop", "length"]), InvalidType, "done"),
    "an emit from no rows": (lambda b: b.select([]).commit(emit=numbered(1)), InvalidArgument, "empty"),
    "extending strings": (lambda b: b.extend({"text": ["a", "b"]}, done=False), InvalidType, "text"),
    "a field not asked for": (lambda b: b["ids"], NotFound, "ids"),
    "a position outside the batch": (lambda b: b.select([2]), InvalidArgument, "2"),
    "a position twice": (lambda b: b.select([0, 0]), InvalidArgument, "twice"),
    "a reason that is no string": (lambda b: b.drop(None), InvalidArgument, "reason"),
}


@cases(BATCH_CALLS)
def test_a_bad_call_on_a_batch_leaves_its_lease(part, call, error, culprit):
    part.put({"m": np.arange(2)})
    batch = take(part, "work", ["n"], 2)
    refused(part, lambda: call(batch), error, culprit)
    batch.commit()
    assert part.status().tasks["work"].finished == 2


IMPOSSIBLE_TAKES = {
    "an undeclared task": ({"task": "wrok"}, "`wrok`.*did you mean `work`"),
    "no rows": ({"batch_size": 0}, "batch_size"),
    "no multiple of the group size": ({"batch_size": 3, "whole_groups": True}, "multiple of the group size"),
    "a row over the token budget": ({"max_tokens": 2}, "'a'.* 3 tokens"),
    "a group over the token budget": ({"max_tokens": 10, "whole_groups": True}, "12 tokens"),
    "a row over the micro budget": ({"batch_size": 2, "micro_tokens": 5}, "'b'.* 9 tokens"),
    "tokens without lengths": ({"fields": ["n"], "max_tokens": 5}, "length="),
    "a rank that does not exist": ({"batch_size": 2, "ranks": Ranks(2, 2)}, "no rank 2"),
    "more ranks than rows": ({"batch_size": 2, "ranks": Ranks(0, 4)}, "4 ranks"),
    "more ranks than groups": ({"batch_size": 2, "whole_groups": True, "ranks": Ranks(0, 2)}, "2 ranks"),
    "an order without its tag": ({"order": Order("priority")}, "tag"),
    "an order by name": ({"order": "random"}, "headrace.Order"),
    "an unknown policy": ({"max_staleness": 1, "on_stale": "keep"}, "on_stale"),
    "a negative staleness": ({"max_staleness": -1}, "max_staleness"),
    "a misspelt option": ({"max_stalness": 1}, "max_stalness.*max_staleness"),
}


@pytest.mark.parametrize(("terms", "reason"), IMPOSSIBLE_TAKES.values(), ids=IMPOSSIBLE_TAKES)
def test_a_take_that_can_never_be_met_fails_at_once(part, terms, reason):
    refused(
        part, lambda: part.take(**{"task": "work", "fields": ["ids"], "timeout": 5, **terms}), InvalidArgument, reason
    )
    assert len(take(part, "work", ["n"])) == 2


@pytest.mark.parametrize("settings", [{"group_size": 4}, {"tasks": ["work"]}, {"keep_rows": 1}], ids=str)
def test_settings_that_contradict_the_partition(client, part, settings):
    refused(part, lambda: client.partition(part.name, **settings), InvalidArgument, next(iter(settings)))


@pytest.mark.parametrize(
    ("settings", "culprit"),
    [
        ({"group_size": 0}, "group_size"),
        ({"tasks": ["a", "a"]}, "tasks"),
        ({"gate": Gate(1)}, "generator"),
        ({"tasks": ["a"], "gate": Gate(0)}, "groups_per_version"),
        ({"tasks": ["a"], "uses": {"b": 2}}, "`b`"),
        ({"uses": {"a": None}, "ratio": Ratio("a", 2, min_rows=4, slack=1)}, "slack"),
    ],
    ids=str,
)
def test_bad_settings_create_no_partition(client, name, settings, culprit):
    with pytest.raises(InvalidArgument, match=culprit):
        client.partition(name, **settings)
    assert name not in client.partitions()


@pytest.mark.parametrize("setting", ["tasks", "emitters", "uses"])
def test_the_limit_on_tasks_holds_for_declared_ones(client, name, setting):
    def settings(count):
        names = [f"task{number}" for number in range(count)]
        return {setting: dict.fromkeys(names, 2) if setting == "uses" else names}

    with pytest.raises(InvalidArgument, match=r"1025 tasks.*1024"):
        client.partition(name, **settings(1025))
    assert name not in client.partitions()
    client.partition(name, **settings(1024)).clear()


def test_a_put_after_seal(part):
    part.seal()
    refused(part, lambda: part.put(numbered(1)), headrace.Sealed, part.name)


@pytest.mark.parametrize("call", ["get", "update", "delete"])
def test_a_stale_id(part, call):
    [gone] = part.put(numbered(1))
    part.delete(gone)
    more = [{"x": [1, 2]}] if call == "update" else []
    refused(part, lambda: getattr(part, call)(["a", gone], *more), StaleHandle, f"row {gone}")


def test_a_get_never_gives_fewer_fields_than_some_row_has(part):
    part.update("a", {"x": [1]})
    with pytest.raises(NotFound, match=r"'b'.*`x`|`x`.*'b'"):
        part.get(["a", "b"])


def test_a_value_that_the_reader_refuses_goes_back_to_the_task(client, another_client, name):
    part = client.partition(name)
    ids = part.put({"code": [lambda: 1]})
    with pytest.raises(headrace.PickleRefused, match="code"):
        take(another_client(allow_pickle=False).partition(name), "work", ["code"], 1)
    assert take(part, "work", ["code"], 1, timeout=30).rows == ids


def test_numpy_integers_serve_wherever_integers_do(client, name):
    one, two = np.int64(1), np.int32(2)
    part = client.partition(name, group_size=two)
    ids = part.put(numbered(1), repeat=two, version=one, groups=[one])
    assert part.advance(to=two) == 2
    assert take(part, "work", ["n"], two, max_staleness=one, ranks=Ranks(one - 1, one)).rows == ids
    assert part.delete([np.int64(row) for row in ids]) == 2


def test_numpy_values_serve_wherever_plain_ones_do(client, name):
    part = client.partition(name)
    part.put(numbered(2), groups=np.int64(7))
    batch = take(part, "work", ["n"], partial=np.array(["x", "y"]), writes=np.array(["x", "y"]), numpy=np.True_)
    assert [micro.groups for micro in batch.micro_batches(np.int64(1))] == [[7], [7]]
    batch.extend({"x": tokens([1, 1])}, done=np.array(False))
    assert part.status().tasks["work"].ready == 2


def test_what_a_masked_row_emits_is_discarded(client, name):
    part = client.partition(name)
    part.put(numbered(3))
    part.seal()
    batch = take(part, "work", ["n"], 4, ranks=Ranks(1, 2))
    real, masked = batch.micro_batches(1)
    assert [len(each.commit(emit=numbered(1)).emitted) for each in (masked, real)] == [0, 1]


def test_every_error_is_also_a_built_in_one():
    errors = [getattr(headrace, name) for name in headrace.__all__]
    errors = [each for each in errors if isinstance(each, type) and issubclass(each, Exception)]
    assert all(issubclass(error, headrace.Error) for error in errors)
    built_in = (ValueError, KeyError, OSError, RuntimeError)
    assert [error for error in errors if not issubclass(error, built_in)] == [headrace.Error]


def test_a_huge_quota_holds_nothing_back(client, name):
    part = client.partition(name, tasks=["rollout", "update"], quota=2**63)
    ids = part.put(numbered(2))
    take(part, "rollout", ["n"]).commit()
    assert take(part, "update", ["n"]).rows == ids
