"""Reads a prompts file: one prompt per line, or JSON Lines with a `prompt` member."""

import codecs
import json
import re
from pathlib import Path
from typing import NamedTuple

from headrace.errors import InvalidArgument

# UTF-32 first: its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Not `splitlines`, which also breaks at characters that a JSON string may hold.
_LINE_BREAK = re.compile(r"\r*\n|\r")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")
# Invisible at a line's edge: joined files leave byte-order marks inside, and old tools end with Ctrl-Z.
_EDGES = re.compile(r"^[\s\ufeff\u200b]+|(?<![\s\ufeff\u200b\x1a])[\s\ufeff\u200b\x1a]+$")
# Meant as JSON, valid or not, unlike "{name} walked in" or "[Spoilers] The film".
_RECORD = re.compile(r"""(\[\s*)?\{\s*(["'“][^"'”]*["'”]\s*:|prompt\s*:|$)|\[$|\[\s*".*"\s*\]$""")
_EXPECTED = 'each line must be one JSON object, like {"prompt": "The film was"}'


class Line(NamedTuple):
    number: int
    text: str


def read_prompts(path: Path | str) -> list[Line]:
    """The prompts with their line numbers. Blank lines are skipped, and plain lines trimmed.

    The file is JSON Lines if its name says so or any line opens like a JSON object.
    """
    path = Path(path)
    lines = []
    for number, raw in enumerate(_LINE_BREAK.split(_read_text(path)), start=1):
        if _CONTROL.search(raw):
            raise InvalidArgument(f"{path}, line {number}: this is not text; save the file as plain text in UTF-8")
        if text := _EDGES.sub("", raw):
            lines.append(Line(number, text))
    if not lines:
        raise InvalidArgument(f"{path} has no prompts")
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or any(_RECORD.match(line.text) for line in lines):
        return [Line(number, _prompt_member(text, f"{path}, line {number}")) for number, text in lines]
    return lines


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InvalidArgument(f"cannot read the prompts file {path}: {error.strerror}") from error
    encoding = _encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        # Old code pages cannot be told apart, and a wrong guess would train on garbled text.
        number = len(_LINE_BREAK.split(data[: error.start].decode(encoding, errors="replace")))
        raise InvalidArgument(
            f"{path}, line {number}: this is not {encoding.upper()} text; save the file as plain text in UTF-8"
        ) from error


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # UTF-16 without a mark: spaces, line breaks and Latin letters put their zero bytes all on one side.
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if abs(even - odd) > len(data) / 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _prompt_member(text: str, where: str) -> str:
    try:
        record = json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        raise InvalidArgument(f"{where}: invalid JSON at column {error.colno} ({error.msg}); {_EXPECTED}") from error
    if not isinstance(record, dict):
        raise InvalidArgument(f"{where}: {_EXPECTED}")
    if "prompt" not in record:
        raise InvalidArgument(f'{where}: no "prompt" member among {json.dumps(list(record), ensure_ascii=False)}')
    prompt = record["prompt"]
    if not isinstance(prompt, str) or not prompt.strip():
        raise InvalidArgument(f'{where}: "prompt" must be a string with some text, not {json.dumps(prompt):.60}')
    if re.search(r"[\ud800-\udfff]", prompt):
        raise InvalidArgument(f'{where}: "prompt" holds half of an escaped character')
    return prompt
