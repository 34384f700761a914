import pytest

from headrace.protocol.replies import Ended


@pytest.fixture
def part(partition):
    """Five groups of one row, of which the first is still being generated."""
    part = partition(tasks=("rollout", "reward", "update"), quota=2)
    part.put(5)
    part.slow = part.take("rollout", 1)
    part.commit(part.take("rollout", 4))
    return part


def test_every_later_task_gets_the_same_groups(part):
    assert part.commit(part.take("reward", 9)) == [1, 2]
    part.commit(part.slow)
    assert part.commit(part.take("update", 9)) == [1, 2]
    assert "version 0 has its quota of 2 groups" in part.blocked("update", 1)


def test_the_other_groups_carry_over_oldest_first(part):
    part.commit(part.take("reward", 9))
    part.commit(part.slow)
    part.advance()
    assert part.take("reward", 9).rows == [0, 3]


def test_a_dropped_group_is_replaced(part):
    part.drop(part.take("reward", 1))
    assert part.take("reward", 9).rows == [2, 3]


def test_dropping_a_group_of_an_earlier_version_frees_no_place_in_this_one(part):
    old = part.take("reward", 2)
    part.advance()
    assert part.take("reward", 1).rows == [3]
    part.commit(part.slow)
    part.drop(old)
    assert part.take("reward", 9).rows == [4]


def test_after_a_task_has_left_the_step_only_its_return_replaces_a_group(part):
    part.commit(part.take("reward", 9, until="step"))
    assert part.take("reward", 9, until="step") == Ended()
    part.drop(part.take("update", 1))
    assert part.commit(part.take("update", 9)) == [2]
    assert "`reward` has left this step, so a dropped group is replaced only if" in part.blocked("update", 1)
    assert part.commit(part.take("reward", 9, until="step")) == [3]
    assert part.take("update", 9).rows == [3]
