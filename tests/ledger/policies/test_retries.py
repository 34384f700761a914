from headrace.protocol.commands import Reset


def fail(part, task, count):
    return part.release(part.take(task, count), failed=True)


def test_a_row_is_set_aside_with_its_group_until_a_reset(partition):
    part = partition(group_size=2, max_tries=2)
    part.put(2)
    assert (fail(part, "reward", 1), part.status().set_aside) == ([0], [])
    assert (fail(part, "reward", 1), part.status().set_aside) == ([0], [0, 1])
    assert "2 rows set aside after too many tries" in part.blocked("update", 1)
    part.call(Reset, rows=[0])
    assert (fail(part, "reward", 2), part.status().set_aside) == ([0, 1], [])


def test_a_lease_that_times_out_is_a_failure_and_a_release_is_not(partition):
    part = partition(max_tries=1)
    part.put(1)
    part.release(part.take("reward", 1))
    assert part.take("reward", 1, lease_timeout=5).rows == [0]
    part.pass_time(5)
    assert part.status().set_aside == [0]


def test_a_row_on_its_last_try_goes_alone(partition):
    part = partition(max_tries=2)
    part.put(4)
    fail(part, "reward", 2)
    assert [part.take("reward", 2).rows for _ in range(3)] == [[0], [1], [2, 3]]


def test_finishing_a_row_forgives_its_failures(partition):
    part = partition(max_tries=2)
    part.put(1)
    fail(part, "reward", 1)
    part.commit(part.take("reward", 1))
    assert (fail(part, "update", 1), part.status().set_aside) == ([0], [])


def test_a_late_row_of_a_group_that_is_set_aside_joins_it_there(partition):
    part = partition(group_size=2, max_tries=1)
    part.put(1, groups=["a"])
    fail(part, "reward", 1)
    part.put(1, groups=["a"])
    assert part.status().set_aside == [0, 1]
