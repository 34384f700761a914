import re
from fractions import Fraction

import numpy as np


def cells(result):
    return [re.split(r"  +", line) for line in result.out.splitlines()]


def test_fields_tags_and_history(cli, client, name):
    train = client.partition(name, tasks=["rollout", "update"])
    columns = {"ids": [np.arange(2), np.arange(500)], "text": ["", "long " * 99], "object": [None, Fraction(1, 2)]}
    train.put(columns, keys=["a", "b"], tags=[{}, {"step": 3, "odd": Fraction(1, 3)}], groups=["g", "g"], version=0)
    train.update(["a"], {"reward": np.ones(1)})
    train.take("rollout", "ids", 2, numpy=True).extend({"response": [np.arange(1), np.arange(3)]}, done=[True, False])
    shown = cli("show", name, "b")
    lines = cells(shown)
    assert lines[0][0].endswith(f"of {name}, key 'b', group 'g', version 0")
    assert ["ids", "int64 [500]", "3.9 KiB", "[0, 1, 2, 3, 4, 5, 6, 7, ...]"] in lines
    assert ["response", "int64 [3]", "open", "[0, 1, 2]"] in lines
    assert ["reward", "-", "-", "(not written)"] in lines
    assert ["step", "3"] in lines and ["odd", "<pickled: fractions.Fraction>"] in lines
    assert [line[-1] for line in lines if line[0] == "object"] == ["<pickled: fractions.Fraction>"]
    history = [re.split("[,:]", line[1])[0] for line in lines[lines.index(["WHEN", "WHAT"]) + 1 :]]
    assert history == ["put", "leased", "appended", "extended"]
    assert "long " * 99 not in shown.out and "long " * 99 in cli("show", name, "b", "--full").out
    assert "Tasks: rollout (finished), update (to do)" in cli("show", name, "a").out


def test_a_key_wins_over_an_id(cli, client, name):
    train = client.partition(name)
    [first] = train.put({"x": np.ones(1)})
    assert cli("show", name, first).out.startswith(f"Row {first} ")
    [second] = train.put({"x": np.ones(1)}, keys=[str(first)])
    assert cli("show", name, first).out.startswith(f"Row {second} ")
    assert "not found" in cli("show", name, "9" * 30, code=1).err


def test_a_row_that_has_gone_shows_why(cli, client, name):
    train = client.partition(name)
    [row] = train.put({"x": np.ones(1)})
    train.take("reward", "x", 1, numpy=True).drop("too long")
    out = cli("show", name, row).out
    assert "has gone" in out and "dropped: too long" in out
