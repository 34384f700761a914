"""What the ledger says of keys and tags, on a fake clock. The keys move as verl's do."""

import pytest

from headrace.ledger import Ledger
from headrace.ledger.diagnostics import contents
from headrace.ledger.table import moves
from headrace.protocol import commands
from headrace.protocol.commands import NewRows
from tests.ledger.bench import Bench


class Keys(Bench):
    def put(self, at, keys, **tags):
        self.now = at
        self.call(commands.Update(partition="train", rows=keys, tags=[tags] * len(keys), create=True))

    def clear(self, at, keys):
        self.now = at
        self.call(commands.Delete(partition="train", rows=keys))

    def contents(self, at=None):
        self.now = self.now if at is None else at
        return self.call(commands.Status(contents=True)).contents["train"]

    def why(self, key):
        return self.call(commands.Why(partition="train", task=key))


@pytest.fixture
def train():
    return Keys()


def test_a_key_that_others_have_passed_is_named_with_its_tags(train):
    train.put(0, ["a", "b"], is_prompt=True, status="pending", global_steps=1)
    train.put(5, ["a", "b"], status="running")
    train.put(20, ["b"], status="finished")
    assert train.contents(64).stuck == 0
    train.clear(70, ["b"])
    train.put(600, ["c"], is_prompt=True, status="pending", global_steps=9)
    found = train.contents(605)
    text = "key 'a' has had the same tags for 10 min, while others moved on: "
    text += "is_prompt=True, status='running', global_steps=1"
    assert (found.stuck, found.stuck_seconds, found.why) == (1, {"a": 600}, ["1 key is stuck", text])
    assert train.why("a").values == [text]
    assert train.why("c").values[0].startswith("key 'c' has had the same tags for 5.0 s, and no key like it has passed")
    assert train.why("b").message == "there is no task or key `b` in `train`"


def test_keys_that_wait_their_turn_are_not_stuck(train):
    for second, key in enumerate("abc"):
        train.put(second, [f"{key}_0"], status="success", seq_len=9)
    train.put(100, ["d"], is_prompt=True, status="running")
    train.put(200, ["d"], status="finished")  # later, but a key of another kind
    train.clear(300, ["a_0"])  # of the same kind, but it came first
    found = train.contents(900)
    assert found.stuck == 0
    assert found.why[0] == "no key has been stuck for a minute; a key last came, went or changed its tags 10 min ago"
    assert "key 'b_0' has had the same tags for 15 min" in found.why[1]
    train.clear(901, ["c_0"])
    assert train.contents().stuck_seconds == {"b_0": 900}


def test_the_same_tags_again_are_no_move_and_a_new_tag_is_one(train):
    train.put(0, ["a", "b"], status="running")
    train.put(500, ["a", "b"], status="running")
    assert train.contents(600).stuck == 0
    train.put(600, ["b"], reward=1.0)
    assert train.contents().stuck_seconds == {"a": 600}
    train.put(601, ["a"], status="aborted")
    assert train.contents().stuck == 0


def test_many_stuck_keys_are_counted_and_the_longest_named(train):
    for number in range(30):
        train.put(number, [f"k{number}"], status="running")
    train.put(40, ["k0"], turn=2)
    train.put(41, [f"new{number}" for number in range(500)], status="running")
    train.put(42, [f"new{number}" for number in range(500)], status="finished")
    found = train.contents(600)
    assert list(found.stuck_seconds) == [f"k{number}" for number in range(1, 11)]
    assert (found.why[0], found.why[-1]) == ("30 keys are stuck", "and 20 more")


def test_after_a_restart_tags_count_as_new(train):
    train.put(0, ["a", "b"], status="running")
    train.put(1, ["b"], status="finished")
    snapshot, train.ledger = train.ledger.snapshot().finish(), Ledger(now=1000)
    train.ledger.restore(snapshot)
    assert train.contents(1100).stuck == 0
    train.clear(1100, ["b"])
    assert train.contents().stuck_seconds == {"a": 100}


def test_the_memory_of_moves_is_bounded(train):
    for turn in range(2 * moves.MAX_STATES):
        train.put(turn, ["a"], turn=turn)
    assert len(train.ledger.state.partitions["train"].moves._left) == moves.MAX_STATES


def test_a_large_partition_is_sampled_evenly(train, monkeypatch):
    monkeypatch.setattr(contents, "MAX_ROWS", 500)
    tags = [{"member": number % 4, "half": number // 2000} for number in range(4000)]
    train.call(commands.Put(partition="train", rows=NewRows(4000, keys=list(map(str, range(4000))), tags=tags)))
    train.call(commands.Put(partition="val", rows=NewRows(100)))
    found = train.contents()
    assert found.sampled == 400 and found.why[0].startswith("of the oldest 400 keys, ")
    assert [each.rows for each in found.tags["half"].values] == [2000, 2000]
    assert [each.rows for each in found.tags["member"].values] == pytest.approx([1000] * 4, rel=0.25)


def test_rows_with_very_many_tags_make_the_sample_smaller(train):
    train.put(0, list(map(str, range(400))), **{f"tag{number}": 0 for number in range(1000)})
    found = train.contents()
    assert (found.sampled, len(found.tags), found.other_tags) == (200, contents.MAX_TAGS, 1000 - contents.MAX_TAGS)


def test_a_plain_status_looks_at_no_row(train):
    train.put(0, ["a"], status="running")
    assert train.call(commands.Status()).contents == {}
