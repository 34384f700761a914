import pytest

from headrace import Gate, InvalidArgument, Order
from headrace.protocol.commands import NewRows
from headrace.protocol.status import GateStatus

TASKS = ("rollout", "update")


def test_each_version_lets_so_many_more_groups_start(partition):
    part = partition(tasks=TASKS, group_size=2, gate=Gate(1, max_staleness=1))
    part.put(8)
    assert part.commit(part.take("rollout", 2)) == [0, 1]
    assert part.take("rollout", 8).rows == [2, 3]
    why = part.blocked("rollout", 2)
    assert "the gate is closed until the version advances from 0, with 1 group accepted and 1 running" in why
    assert part.status().gate == GateStatus(running=1, accepted=1, capacity=0)
    part.advance()
    assert part.take("rollout", 8).rows == [4, 5]


def test_max_running_counts_the_groups_that_are_not_complete(partition):
    part = partition(tasks=TASKS, gate=Gate(9, max_running=2))
    part.put(5)
    running = part.take("rollout", 5)
    assert "the gate is closed: 2 groups running, which is max_running" in part.blocked("rollout", 1)
    assert part.commit(running) == [0, 1]
    assert part.take("rollout", 5).rows == [2, 3]


def test_a_dropped_group_returns_its_credit_and_a_trained_one_does_not(partition):
    part = partition(tasks=TASKS, gate=Gate(1))
    part.put(3)
    part.drop(part.take("rollout", 1))
    assert part.commit(part.take("rollout", 1), "y") == [1]
    part.commit(part.take("update", 1, fields=("y",)))
    assert (part.rows(), part.status().gate.capacity) == ([2], 0)


def test_a_group_that_has_started_pays_once_and_goes_first(partition):
    part = partition(tasks=TASKS, group_size=2, gate=Gate(1))
    part.put(4, tags=[{"level": level} for level in (5, 5, 9, 9)])
    assert part.release(part.take("rollout", 1, order=Order("highest", "level"))) == [2]
    assert part.take("rollout", 4).rows == [2, 3]


def test_a_run_that_resumes_has_no_credit_from_earlier_versions(partition):
    part = partition(tasks=TASKS, gate=Gate(2))
    part.advance(to=10)
    part.put(9)
    assert part.take("rollout", 9).rows == [0, 1]


def test_an_emitted_group_that_is_dropped_returns_its_prompts_credit(partition):
    part = partition(tasks=TASKS, gate=Gate(1))
    part.put(2)
    part.commit(part.take("rollout", 1), emit=NewRows(1, groups=["turn"]), emit_write=part.write("y", 1))
    assert part.status().gate.capacity == 0
    part.drop(part.take("update", 1, fields=("y",)))
    assert part.take("rollout", 1).rows == [1]


def test_a_later_task_is_told_that_the_gate_holds_its_writer(partition):
    part = partition(tasks=TASKS, gate=Gate(1))
    part.put(2)
    part.commit(part.take("rollout", 1), "y")
    assert "`rollout` is held because the gate is closed" in part.blocked("update", 2, fields=("y",))


def test_it_needs_a_generator_and_chooses_that_ones_rows(partition):
    with pytest.raises(InvalidArgument, match="needs generator="):
        partition(gate=Gate(1))
    part = partition(tasks=TASKS, gate=Gate(1))
    part.put(2)
    for choice in ({"rows": [1]}, {"order": Order("random")}):
        with pytest.raises(InvalidArgument, match="the gate chooses"):
            part.take("rollout", **choice)
    assert part.take("update", rows=[1]).rows == [1]
