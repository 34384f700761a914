import json
import math
import os
import sys
import time
from datetime import datetime
from fractions import Fraction

import numpy as np
import pyarrow.parquet as pq
import pytest

import headrace
from headrace.cli import parquet, results, sources

HOSTILE = "\x1b[2J\x07\u202e\x7f[bold]{x}'\"\n"


@pytest.fixture
def query(cli, name):
    def run(sql, *options, partition=name):
        lines = cli("query", partition, sql, "--json", *options).out.splitlines()
        return [tuple(json.loads(line).values()) for line in lines]

    return run


@pytest.fixture
def train(client, name):
    train = client.partition(name)
    columns = {"reward": np.array([1.0, 0.0, 0.5]), "tokens": [np.arange(n) for n in (2, 0, 5)], "text": [*"xyz"]}
    train.put(columns, keys=[*"abc"], groups=[*"ggh"], tags=[{"source": "math"}, {"source": "math"}, {}], version=0)
    return train


@pytest.fixture
def reads(monkeypatch):
    """The field and the count of rows of each read of values."""
    seen, read = [], sources.Live.read

    def noting(self, partition, field, rows, partial):
        seen.append((field, len(rows)))
        return read(self, partition, field, rows, partial)

    monkeypatch.setattr(sources.Live, "read", noting)
    return seen


def test_a_table_and_the_columns(cli, train, name):
    before = train.status()
    sql = "SELECT _tag_source, avg(reward) AS mean, sum(_len_tokens) AS n FROM rows GROUP BY 1 ORDER BY 1;"
    assert cli("query", name, sql).out == "_tag_source  mean  n\nmath          0.5  2\nNULL          0.5  5\n"
    listed = [line.split()[0] for line in cli("query", name).out.splitlines()[1:]]
    assert listed == list(json.loads(cli("query", name, f"FROM {name} LIMIT 1", "--json").out))
    assert {"_id", "_key", "_group", "_version", "_gone_at", "_gone_why", "_tag_source", "_len_tokens"} < {*listed}
    assert train.status() == before


ALL = {"reward", "tokens", "text"}


@pytest.mark.parametrize(
    ("sql", "fields", "first"),
    [
        ("SELECT count(*), max(_len_tokens) FROM rows -- tokens", set(), (3, 5)),
        ("SELECT 'tokens' AS text, REWARD FROM rows", {"reward"}, ("tokens", 1)),
        ("SELECT r.tokens.len() FROM rows r", {"tokens"}, (2,)),
        ("WITH t AS (SELECT max(reward) FROM rows) SELECT * FROM t", {"reward"}, (1,)),
        ("SELECT _key FROM rows WHERE EXISTS (SELECT * FROM (VALUES (1)))", set(), ("a",)),
        ("SELECT _key FROM (SELECT * EXCLUDE (tokens, text) FROM rows)", {"reward"}, ("a",)),
        ("SELECT count(*) FROM rows a JOIN rows b USING (text)", {"text"}, (3,)),
        ("SELECT count(*) FROM rows NATURAL JOIN (SELECT 'y' AS text)", ALL, (1,)),
        ("SELECT #4 FROM rows", ALL, ("x",)),
        ("SELECT c FROM rows t(a, b, c)", ALL, ([0, 1],)),
        ("SELECT to_json(t)->>'text' FROM rows t", ALL, ("x",)),
        ("SELECT COLUMNS('^te') FROM query_table('rows')", ALL, ("x",)),
        ("PIVOT rows ON _group USING sum(reward) GROUP BY _version", ALL, (0, 1, 0.5)),
    ],
)
def test_only_the_named_fields_are_read(query, train, reads, sql, fields, first):
    assert query(sql)[0] == first
    assert {field for field, _ in reads} == fields


@pytest.mark.parametrize(
    ("sql", "rows", "answer"),
    [
        ("SELECT reward FROM rows LIMIT 1", 1, [1]),
        ("SELECT reward FROM rows LIMIT 1 OFFSET 2", 3, [0.5]),
        ("SELECT reward FROM rows LIMIT 1 + 1", 3, [1, 0]),
        ("SELECT reward FROM rows LIMIT 1%", 3, []),
        ("SELECT reward FROM rows WHERE _key = 'c' LIMIT 1", 3, [0.5]),
        ("SELECT reward FROM rows ORDER BY 1 LIMIT 1", 3, [0]),
        ("SELECT sum(reward) FROM rows LIMIT 1", 3, [1.5]),
    ],
)
def test_a_plain_limit_reads_only_its_rows(query, train, reads, sql, rows, answer):
    assert [value for (value,) in query(sql)] == answer
    assert reads == [("reward", rows)]


def test_values_pass_through_in_steps(query, client, name, reads, monkeypatch):
    client.partition(name).put({"x": np.arange(6000).reshape(6, 1000), "large": np.zeros((6, 4000))})
    monkeypatch.setattr(parquet, "STEP_BYTES", 2 * 8000)
    assert query("SELECT sum(list_sum(x)), sum(_len_large) FROM rows") == [(sum(range(6000)), 24000)]
    assert reads == [("x", 2)] * 3


def test_lengths_of_every_layout(query, client, name, reads):
    train = client.partition(name)
    wide = [np.zeros((3, n)) for n in (7, 9)]
    train.put({"dense": np.zeros((2, 4, 2)), "wide": wide}, repeat=2)
    train.take("rollout", [], 2, numpy=True).extend({"out": [np.arange(1), np.arange(2)]}, done=[True, False])
    train.take("rollout", [], 1, partial=["out"], numpy=True).extend({"out": [np.arange(3)]}, done=[False])
    lengths = query("SELECT _len_dense, _len_wide, _len_out FROM rows")
    assert not reads
    assert lengths == query("SELECT len(dense), len(wide[1]), len(out) FROM rows")
    assert lengths == [(4, 7, 1), (4, 7, 5), (4, 9, None), (4, 9, None)]


def test_awkward_names(cli, query, client):
    partition = 'it\'s "odd"; --'
    names = ["Reward", "reward", "reward_1", "_ID", "a.b", 'x" FROM rows; --', "É", "é", "nul\0"]
    client.partition(partition).put({each: [at] for at, each in enumerate(names)}, tags=[{"T": 1, "t": 2, "": 3}])
    found = json.loads(cli("query", partition, 'FROM "it\'s ""odd""; --"', "--json").out)
    renamed = ["Reward_2", "reward_3", *names[2:-1], "nul\\x00"]
    assert [found[each] for each in renamed] == list(range(len(names)))
    assert (found["__tag_T_1"], found["__tag_t_2"], found["__tag_"], found["__key"]) == (1, 2, 3, None)
    assert query('SELECT "a.b", "x"" FROM rows; --", é FROM rows', partition=partition) == [(4, 5, 7)]
    assert "`Reward_2` or `reward_3`" in cli("query", partition, "SELECT reward FROM rows", code=1).err


def test_mixed_missing_and_pickled_values(cli, query, client, name):
    train = client.partition(name)
    tags = [{"step": 1}, {"step": "1"}, {}]
    rows = train.put({"info": [{"answer": "4"}, {"answer": None}, Fraction(1, 2)]}, tags=tags)
    train.update(rows[1:], {"reward": np.array([math.nan, 1])})
    assert query("SELECT _tag_step, info->>'answer', reward FROM rows") == [
        (1, "4", None),
        ("1", None, "nan"),
        (None, None, 1),
    ]
    assert query("SELECT count(*) FROM rows WHERE reward > 5") == [(1,)]  # to DuckDB, NaN is the greatest
    assert query("SELECT count(*) FROM rows WHERE (_tag_step->>'$') = '1'") == [(2,)]
    assert "--unpickle" in cli("query", name, "SELECT info FROM rows").err
    assert query("SELECT info FROM rows")[::2] == [({"answer": "4"},), ("<pickled: fractions.Fraction>",)]
    assert query("SELECT info FROM rows", "--unpickle")[2] == ("Fraction(1, 2)",)


def test_an_empty_partition(cli, query, client, name, tmp_path):
    client.partition(name)
    assert query("SELECT count(*), max(_version) FROM rows") == [(0, None)]
    assert cli("query", name, "SELECT _key FROM rows").out == "_key\n"
    cli("query", name, "FROM rows", "-o", tmp_path / "out.parquet")
    assert len(pq.read_table(tmp_path / "out.parquet")) == 0


def test_files(cli, train, name, tmp_path, monkeypatch):
    scratch = tmp_path / "it's [a]=b"
    scratch.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    (tmp_path / "labels.csv").write_text("_key,label\nc,good\n")
    sql = f"SELECT label, tokens, tokens, DATE '2020-01-02' AS day FROM rows JOIN '{tmp_path}/labels.csv' USING (_key)"
    expected = {"label": "good", "tokens": [*range(5)], "tokens_1": [*range(5)], "day": "2020-01-02"}
    assert "wrote 1 row" in cli("query", name, sql, "-o", tmp_path / "out.jsonl").err
    assert json.loads((tmp_path / "out.jsonl").read_text()) == expected
    cli("query", name, sql, "-o", tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet").to_pylist() == [expected | {"day": datetime(2020, 1, 2).date()}]

    late = "SELECT CASE WHEN i < 500000 THEN i ELSE error('too late') END FROM range(600000) t(i)"
    before = (tmp_path / "out.parquet").read_bytes()
    assert "too late" in cli("query", name, late, "-o", tmp_path / "out.parquet", code=1).err
    assert (
        "Parquet cannot hold" in cli("query", name, "SELECT INTERVAL 1 DAY", "-o", tmp_path / "a.parquet", code=1).err
    )
    assert (tmp_path / "out.parquet").read_bytes() == before
    assert len(os.listdir(tmp_path)) == 4 and not os.listdir(scratch)


def test_long_results_are_cut_unless_full(cli, train, name):
    sql = "SELECT repeat('x', 200) AS x, INTERVAL 2 DAY AS age FROM range(101)"
    cut, full = cli("query", name, sql), cli("query", name, sql, "--full")
    assert cut.out.splitlines()[1:] == ["x" * 77 + "...  2 days"] * results.TABLE_ROWS and "--full" in cut.err
    assert full.out.count("x" * 200) == 101 and not full.err


def test_text_stays_text(cli, client, name):
    client.partition(name).put({HOSTILE: [HOSTILE]}, keys=[HOSTILE], tags=[{HOSTILE: [HOSTILE]}])
    failing = "SELECT _key::INTEGER FROM rows"
    outputs = [cli("query", name), cli("query", name, "FROM rows"), cli("query", name, failing, code=1)]
    as_json = cli("query", name, "FROM rows", "--json")
    for each in (*outputs, as_json):
        assert (each.out + each.err).replace("\n", "").isprintable() and "[bold]{x}" in each.out + each.err
    assert len(outputs[1].out.splitlines()) == 2
    assert json.loads(as_json.out)[HOSTILE] == HOSTILE


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["SELEC 1"], "syntax error"),
        ([" "], "expected one query"),
        (["SELECT 1; SELECT 2"], "expected one query"),
        (["CREATE TABLE t AS SELECT 1"], "expected one query"),
        (["SELECT '\udc80'"], "not valid text"),
        (["SELECT rewrad FROM rows"], "did you mean `reward`"),
        (["SELECT source FROM rows"], "did you mean `_tag_source`"),
        (["FROM columns"], "the table is `rows`"),
        (["SELECT detokenize(tokens) FROM rows"], "needs --tokenizer"),
        (["FROM rows", "--text", "tokens"], "needs --tokenizer"),
        (["FROM rows", "--memory", "lots"], "--memory takes a size"),
        (["FROM rows", "-o", "out.csv"], ".parquet or .jsonl"),
        (["FROM rows", "--checkpoint", "a", "--state-dir", "b"], "not both"),
    ],
)
def test_bad_input(cli, train, name, arguments, said):
    assert said in cli("query", name, *arguments, code=1).err


def test_no_extension_is_fetched(query, train):
    settings = "current_setting('autoinstall_known_extensions'), current_setting('autoload_known_extensions')"
    assert query(f"SELECT {settings}") == [(False, False)]


def test_a_missing_extra(cli, train, name, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "duckdb", None)
    assert "needs duckdb: pip install 'headrace[export]'" in cli("query", name, "FROM rows", code=1).err
    assert "needs duckdb" in cli("export", name, "--where", "true", "-o", tmp_path / "out", code=1).err
    cli("export", name, "-o", tmp_path / "out")


def test_export_takes_a_condition(cli, train, name, tmp_path):
    cli("export", name, "--where", "reward < 1 AND _len_tokens > 0 -- short", "-f", "text", "-o", tmp_path / "out")
    table = pq.read_table(tmp_path / "out")
    assert table["text"].to_pylist() == ["z"] and "reward" not in table.column_names


def test_rows_that_have_gone(cli, query, serve, tmp_path, monkeypatch):
    began = time.time()
    with headrace.connect(serve(history_bytes=2**20, spill_dir=tmp_path).address) as client:
        monkeypatch.setenv("HEADRACE_ADDRESS", client.address)
        train = client.partition("train", tasks=["update"])
        train.put({"x": [np.arange(n) for n in range(1, 5)]}, keys=[*"abcd"])
        train.take("update", "x", 1, numpy=True).commit()
        train.take("update", "x", 1, numpy=True).drop("too \x1b long")
        train.delete(["c"])
        sql = "SELECT _gone_why, _len_x, x[-1] FROM rows"
        expected = [("freed", 1, 0), ("dropped: too \x1b long", 2, 1), ("deleted", 3, 2), (None, 4, 3)]
        assert query(sql, partition="train") == expected
        [(when,)] = query("SELECT min(_gone_at) FROM rows", partition="train")
        assert began - 1 < datetime.fromisoformat(when).timestamp() < time.time() + 1
        assert query("SELECT _key FROM rows", "--no-history", partition="train") == [("d",)]

        for flags, keys in (([], ["d"]), (["--history"], [*"abcd"])):
            cli("export", "train", *flags, "-o", tmp_path / "out")
            table = pq.read_table(tmp_path / "out")
            assert (table["_key"].to_pylist(), "_gone_why" in table.column_names) == (keys, bool(flags))
        shown = cli("show", "train", "b").out
        assert "It has gone: dropped: too \\x1b long, at " in shown and "[0, 1]" in shown

        client.mark("step \x1b 1")
        status = cli("status").out
        assert "Marks, oldest first: 'step \\x1b 1'" in status
        lines = status.splitlines()
        heading = next(at for at, line in enumerate(lines) if line.endswith("KEPT"))
        assert lines[heading + 1].endswith(f" {client.status().stores[0].kept_bytes} B")

        train.clear()
        assert query(sql, partition="train") == [*expected[:3], ("cleared", 4, 3)]
        assert "It has gone: cleared" in cli("show", "train", "d").out


def test_a_field_whose_form_has_changed(query, serve, tmp_path, monkeypatch):
    """Each step sees only its own rows, whose form may be narrower than the column's."""
    monkeypatch.setattr(parquet, "STEP_ROWS", 1)
    with headrace.connect(serve(history_bytes=2**20, spill_dir=tmp_path).address) as client:
        train = client.partition("train")
        train.delete(train.put({"wide": [np.zeros((3, 7))], "x": np.array([1]), "y": np.array([1])}))
        train.put({"wide": [np.zeros((3, 9))], "x": np.array([0.5]), "y": ["one"]})
        found = query("SELECT _len_wide, x, y FROM rows", "-a", client.address, partition="train")
    assert found == [(7, 1, 1), (9, 0.5, "one")]
