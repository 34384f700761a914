import pytest

from headrace import InvalidArgument
from headrace.protocol.commands import CloseGroups, Commit
from headrace.protocol.replies import Opened


def rewards(*values):
    return [{"reward": value} for value in values]


@pytest.fixture
def part(partition):
    return partition(group_size=2, generator="rollout", drop_uniform="reward")


def test_a_group_is_judged_when_its_last_value_comes(part):
    part.put(4)
    for reward, left in [(1, [0, 1, 2, 3]), (1.0, [2, 3]), (1, [2, 3]), (0, [2, 3])]:
        part.commit(part.take("rollout", 1), tags=rewards(reward))
        assert part.rows() == left
    assert part.status().dropped_groups == {"uniform": 1}


def test_an_open_group_is_judged_when_it_closes_and_one_row_is_not_uniform(partition):
    part = partition(drop_uniform="reward")
    part.put(3, groups=["a", "a", "b"], tags=rewards(1, 1, 1))
    assert part.rows() == [0, 1, 2]
    part.call(CloseGroups, groups=["a", "b"])
    assert part.rows() == [2]


def test_why_tells_all_groups_from_some(part):
    cause = "dropped as uniform, with the same `reward` on all its rows"
    part.put(4, tags=rewards(1, 1, 0, 0))
    assert f"every group that was judged (2 so far) was {cause}" in part.blocked("update", groups=1)
    assert "uniform" not in part.blocked("rollout", groups=1)
    part.put(2, tags=rewards(0, 1))
    part.commit(part.take("update", groups=1))
    assert f"2 groups so far, each {cause}" in part.blocked("update", groups=1)


def test_a_field_must_come_whole_and_with_its_sums(part):
    part.put(2)
    batch = part.take("rollout", 2)
    reply = part.call(Commit, lease=batch.lease, rows=batch.rows, write=part.write("reward", 2))
    assert isinstance(reply, Opened) and part.status().fields == {}
    with pytest.raises(InvalidArgument, match="cannot judge `reward` in pieces"):
        part.commit(batch, "reward", done=[False, False])
