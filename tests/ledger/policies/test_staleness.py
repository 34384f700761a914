from headrace.protocol.commands import Describe

Y = ("y",)


def test_a_group_is_dropped_whole_once_its_oldest_stamp_is_past_the_bound(partition):
    part = partition(group_size=2)
    for version in (0, 2, 1, 2):
        part.put(1, version=version)
    part.put(2)  # without a stamp, rows never age
    part.advance(to=2)
    assert part.take("update", groups=2, max_staleness=1).rows == [2, 3, 4, 5]
    assert (part.status().dropped, part.status().dropped_groups) == ({"stale": 2}, {"stale": 1})


def test_a_commit_is_stamped_with_the_version_at_which_its_lease_began(partition):
    part = partition()
    part.put(2)
    early = part.take("rollout", 1)
    part.advance()
    part.commit(early, "y")
    part.commit(part.take("rollout", 1), "y")
    assert part.take("update", fields=Y, max_staleness=0).rows == [1]


def test_counting_drops_nothing(partition):
    part = partition()
    part.put(2, version=0)
    part.put(1, version=1)
    part.advance()
    assert part.take("update", max_staleness=0, peek=True).ready == 1
    assert part.rows() == [0, 1, 2]


def test_regenerate_makes_a_row_as_it_was_put(partition):
    part = partition()
    part.put(1, tags=[{"level": 1}])
    part.commit(part.take("rollout", 1), "y", tags=[{"level": 2, "reward": 1}])
    part.advance()
    assert "1 lacks `y`" in part.blocked("update", 1, fields=Y, max_staleness=0, on_stale="regenerate")
    assert (part.call(Describe).tags, part.status().dropped) == ([{"level": 1}], {"regenerated": 1})
    part.commit(part.take("rollout", 1), "y")
    assert part.take("update", 1, fields=Y, max_staleness=0).stamps == [1]


def test_regenerate_drops_a_row_that_was_too_old_as_it_was_put(partition):
    part = partition()
    part.put(1, version=0)
    part.advance()
    part.blocked("update", 1, max_staleness=0, on_stale="regenerate")
    assert (part.rows(), part.status().dropped) == ([], {"stale": 1})


def test_wait_holds_a_batch_for_work_that_would_grow_too_old(partition):
    part, terms = partition(), {"fields": Y, "max_staleness": 1, "on_stale": "wait"}
    part.put(2)
    quick, slow = part.take("rollout", 1), part.take("rollout", 1)
    part.advance()
    part.commit(quick, "y", version=1)
    assert "on_stale='wait' holds the batch for unfinished work of version 0" in part.blocked("update", 1, **terms)
    part.commit(slow, "y")
    assert part.take("update", 1, **terms).rows == [1]
