import pytest

from headrace import Gate, InvalidArgument


def test_the_oldest_groups_go_whole(partition):
    part = partition(group_size=2, keep_rows=5)
    part.put(5)
    assert part.rows() == [0, 1, 2, 3, 4]
    part.put(1)
    assert (part.rows(), part.status().dropped) == ([2, 3, 4, 5], {"evicted": 2})


def test_late_rows_of_an_evicted_group_do_not_start_a_new_one(partition):
    part = partition(group_size=2, keep_rows=2)
    part.put(3, groups=["a", "b", "b"])
    part.put(1, groups=["a"])
    assert (part.rows(), part.status().dropped) == ([1, 2], {"evicted": 2})


def test_a_leased_row_is_evicted_and_can_still_be_committed(partition):
    part = partition(keep_rows=1)
    part.put(1)
    batch = part.take("update", 1)
    part.put(1)
    part.commit(batch, "y")
    assert (part.rows(), part.status().tasks["update"].finished) == ([1], 0)


def test_a_complete_group_that_is_evicted_returns_no_credit(partition):
    part = partition(generator="rollout", gate=Gate(1), keep_rows=1)
    part.put(1)
    part.commit(part.take("rollout", 1))
    part.put(1)
    assert (part.rows(), part.status().gate.capacity) == ([1], 0)


def test_a_batch_that_could_never_fill_is_refused(partition):
    part = partition(keep_rows=2)
    part.put(2)
    with pytest.raises(InvalidArgument, match="batch_size=3 can never be filled under keep_rows=2"):
        part.take("update", 3)
    assert part.take("update", 3, min_size=2).rows == [0, 1]
