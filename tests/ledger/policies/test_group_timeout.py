"""A restart gives each deadline its whole length again, so these tests make no call while time is running."""


def test_without_a_generator_the_time_runs_from_the_first_row(partition):
    part = partition(group_size=2, group_timeout=10)
    part.put(3, groups=["whole", "whole", "half"])
    assert "'half' has 1 of 2 rows" in part.blocked("update", groups=2)
    part.pass_time(9)
    assert len(part.bench.ledger.state.partitions["p"].rows) == 3
    part.pass_time(1)
    part.put(1, groups=["half"])
    assert (part.rows(), part.status().dropped) == ([0, 1], {"deadline": 2})


def test_with_a_generator_the_time_runs_from_the_first_lease(partition):
    part = partition(generator="rollout", group_timeout=10)
    part.put(3)
    part.pass_time(99)
    part.release(part.take("rollout", 2))
    assert part.commit(part.take("rollout", 1)) == [0]
    part.pass_time(10)
    assert (part.rows(), part.status().dropped_groups) == ([0, 2], {"deadline": 1})
