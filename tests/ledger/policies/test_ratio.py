import pytest

from headrace import InvalidArgument, Ratio
from headrace.protocol.commands import ReserveSpace, Seal


@pytest.fixture
def part(partition):
    """Unused samples must stay between 2 and 6."""
    return partition(uses={"update": None}, ratio=Ratio("update", samples_per_insert=2, min_rows=2, slack=2))


def samples_until_blocked(part):
    for count in range(99):
        try:
            part.commit(part.take("update", 1))
        except TimeoutError:
            return count
    return None


def test_takes_wait_for_min_rows_and_then_for_each_put(part):
    part.put(1)
    assert "its ratio allows 2 samples a row, from 2 rows on" in part.blocked("update", 1)
    for _ in range(3):
        part.put(1)
        assert samples_until_blocked(part) == 2


def test_puts_wait_for_the_task_to_catch_up(part):
    assert [part.put(1) for _ in range(4)] == [True, True, True, False]
    with pytest.raises(TimeoutError, match="`update` is behind its ratio of 2 samples a row"):
        part.call(ReserveSpace, rows=1, timeout=0)
    part.commit(part.take("update", 2))
    assert [part.put(1) for _ in range(2)] == [True, False]


def test_a_put_larger_than_the_slack_goes_in_when_the_task_could_not_go_on(part):
    part.put(2)
    assert not part.put(50)
    samples_until_blocked(part)
    assert part.put(50)


def test_rows_that_are_released_cost_nothing(part):
    part.put(2)
    part.release(part.take("update", 2))
    assert samples_until_blocked(part) == 2


def test_a_dropped_row_takes_its_unused_samples_with_it(part):
    part.put(3)
    part.drop(part.take("update", 1))
    assert samples_until_blocked(part) == 2


def test_other_tasks_and_takes_after_the_seal_are_free(part):
    part.put(1)
    assert part.take("log", 1).rows == [0]
    part.call(Seal)
    assert part.take("update", 1).rows == [0]


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"ratio": Ratio("update", 1, 1, 1), "tasks": ("other",)}, "not among the declared tasks"),
        ({"ratio": Ratio("update", 2, 1, 1), "uses": {"update": None}}, "slack must be at least"),
        ({"ratio": Ratio("update", 2, 1, 2)}, "needs uses="),
    ],
)
def test_a_ratio_that_can_never_be_kept_is_refused(partition, settings, problem):
    with pytest.raises(InvalidArgument, match=problem):
        partition(**settings)
