import json
import os

import numpy as np
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

TEXT = "héllo 世界\n\x1b[2J[bold]{x}<eos>"


@pytest.fixture
def folder(tmp_path):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<eos>"], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(["hello there"], trainer)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


@pytest.fixture(autouse=True)
def _row(client, name, folder):
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    columns = {"ids": [np.array(ids)], "labels": [[-100, ids[0], 10**9]], "loss_mask": [np.ones(2, np.int64)]}
    client.partition(name).put(columns, keys=["a"])
    client.partition(name).put({"other": [0]})


def test_query(cli, name, folder):
    def run(sql, *options):
        return list(
            map(json.loads, cli("query", name, sql, "--json", "--tokenizer", folder, *options).out.splitlines())
        )

    sql = "SELECT ids, labels, loss_mask FROM rows"
    expected = [{"ids": TEXT, "labels": "<-100>h<1000000000>", "loss_mask": [1, 1]}]
    expected.append(dict.fromkeys(expected[0]))
    assert run(sql) == expected
    assert run(sql, "--text", "ids")[0]["labels"][0] == -100
    assert run("SELECT _key FROM rows WHERE detokenize(ids) LIKE '%世界%'") == [{"_key": "a"}]
    cli("query", name, sql, "--tokenizer", folder, "-o", folder / "out.parquet")
    assert pq.read_table(folder / "out.parquet").to_pylist() == expected
    assert "héllo 世界\\n\\x1b[2J[bold]{x}<eos>" in cli("query", name, sql, "--tokenizer", folder).out
    assert "did you mean `ids`" in cli("query", name, sql, "--tokenizer", folder, "--text", "idz", code=1).err


def test_show(cli, name, folder):
    out = cli("show", name, "a", "--tokenizer", folder / "tokenizer.json").out
    assert " tokens:\n  | héllo 世界\n  | \\x1b[2J[bold]{x}<eos>\n" in out
    assert "labels, 3 tokens:" in out and "loss_mask, " not in out


def test_a_tokenizer_that_cannot_be_loaded(cli, name, folder):
    assert "no such folder" in cli("show", name, "a", "--tokenizer", folder / "gone", code=1).err
    (folder / "tokenizer.json").write_text("{")
    assert "cannot load the tokenizer" in cli("show", name, "a", "--tokenizer", folder, code=1).err


@pytest.mark.slow
def test_a_models_name(start, client, name, folder):
    """From a cache laid out as the Hub's, with no network."""
    model, commit = folder / "hub" / "models--someone--tiny", "0" * 40
    (files := model / "snapshots" / commit).mkdir(parents=True)
    (model / "refs").mkdir()
    (model / "refs" / "main").write_text(commit)
    (folder / "tokenizer.json").rename(files / "tokenizer.json")
    (files / "config.json").write_text('{"model_type": "llama"}')
    (files / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    env = os.environ | {"HF_HUB_CACHE": str(folder / "hub"), "HF_HUB_OFFLINE": "1"}
    out, err = start("show", name, "a", "-a", client.address, "--tokenizer", "someone/tiny", env=env).communicate()
    assert "| héllo 世界\n" in out, err
