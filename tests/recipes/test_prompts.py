from pathlib import Path

import pytest

from headrace.errors import InvalidArgument
from headrace.recipes.grpo.prompts import read_prompts

PLAIN = "The café was\n\n  I thought  \n"
RECORDS = '{"prompt": "The café was", "id": 1}\n \n{"prompt": "I thought"}'


def read(tmp_path, content, name="prompts.txt"):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_prompts(path)


@pytest.mark.parametrize("text", [PLAIN, RECORDS], ids=["plain", "records"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings_and_line_breaks_give_the_same_prompts(tmp_path, text, encoding):
    for line_break in ("\n", "\r\n", "\r", "\r\r\n"):
        content = text.replace("\n", line_break).encode(encoding)
        assert read(tmp_path, content) == [(1, "The café was"), (3, "I thought")]


def test_marks_left_by_joining_files_are_dropped(tmp_path):
    assert read(tmp_path, "\ufeffone\n\ufefftwo\n\x1a") == [(1, "one"), (2, "two")]


@pytest.mark.parametrize("text", ["{name} walked in", '{"Jaws"} is', "[Spoilers] It", '"Jaws"', "1984", "a\u2028b"])
def test_plain_prompts_may_look_a_little_like_json(tmp_path, text):
    assert read(tmp_path, text) == [(1, text)]


def test_a_json_prompt_is_kept_exactly(tmp_path):
    assert read(tmp_path, '{"prompt": " Review:\\n"}') == [(1, " Review:\n")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"prompt": "a"}\n\n{"prompt": "b"', "line 3: invalid JSON"),
        ('{"prompt": "a"}\nThe film was', "line 2: invalid JSON"),
        ("{'prompt': 'a'}", "line 1: invalid JSON"),
        ('{\n  "prompt": "a"\n}', "line 1: invalid JSON"),
        ('[{"prompt": "a"}]', "line 1: each line must be one JSON object"),
        ('{"text": "a"}', r'line 1: no "prompt" member among \["text"\]'),
        ('{"prompt": null}', "line 1: .* not null"),
        ('{"prompt": " "}', "line 1: .* some text"),
        ('{"prompt": "\\ud83d"}', "line 1: .* half of an escaped character"),
        ("one\r\nThe café".encode("cp1252"), "line 2: the byte 0xE9 is not valid UTF-8.*older encoding"),
        (b"\xef\xbb\xbfone\n\xe9", "line 2: the byte 0xE9 is not valid UTF-8"),
        ("one\ntwo".encode("utf-16")[:-1], "line 2: .* not valid UTF-16.*cut short"),
        ("你好\n世界".encode("utf-16-be"), "line 1: this is not text.*UTF-16 without a byte-order mark"),
        pytest.param('{"prompt": ' + "[" * 100_000, "line 1: .* nested too deeply", id="deep"),
        (b"PK\x03\x04", r"line 1: this is not text.*U\+0003"),
        ("\n \n", "has no prompts"),
    ],
)
def test_errors_name_the_file_and_line(tmp_path, content, message):
    with pytest.raises(InvalidArgument, match=rf"prompts\.txt,? {message}"):
        read(tmp_path, content)


def test_a_jsonl_file_is_never_read_as_plain_text(tmp_path):
    with pytest.raises(InvalidArgument, match="line 1: invalid JSON"):
        read(tmp_path, "The film was", "prompts.jsonl")


@pytest.mark.parametrize("name", ["absent.txt", "."])
def test_an_unreadable_path(tmp_path, name):
    with pytest.raises(InvalidArgument, match="cannot read the prompts file"):
        read_prompts(tmp_path / name)


def test_the_example_file():
    assert read_prompts(Path(__file__).parents[2] / "examples/prompts.txt")[0] == (1, "The movie was")
