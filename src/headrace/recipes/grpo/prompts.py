"""Reads a prompts file: one prompt per line, or JSON Lines with a `prompt` member."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from headrace.errors import InvalidArgument

# Not `splitlines`, which also breaks at characters that a JSON string may hold.
_LINE_BREAK = re.compile(r"\r*\n|\r")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")
# Invisible at a line's edge: joined files leave byte-order marks inside, and old tools end with Ctrl-Z.
_EDGES = re.compile(r"^[\s\ufeff\u200b]+|(?<![\s\ufeff\u200b\x1a])[\s\ufeff\u200b\x1a]+$")
# Meant as JSON, valid or not, unlike "{name} walked in" or "[Spoilers] The film".
_RECORD = re.compile(r"""(\[\s*)?\{\s*(["'“][^"'”]*["'”]\s*:|prompt\s*:|$)|\[$|\[\s*".*"\s*\]$""")
_SAVE_AGAIN = "save the file as plain text in UTF-8"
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
        if control := _CONTROL.search(raw):
            raise InvalidArgument(
                f"{path}, line {number}: this is not text, since it has the control character U+{ord(control[0]):04X}. "
                f"It may be a binary file, such as a spreadsheet, or UTF-16 without a byte-order mark; {_SAVE_AGAIN}"
            )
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
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        # Old code pages cannot be told apart, and a wrong guess would train on garbled text.
        number = len(_LINE_BREAK.split(error.object[: error.start].decode(error.encoding, errors="replace")))
        raise InvalidArgument(
            f"{path}, line {number}: the byte 0x{error.object[error.start]:02X} is not valid {error.encoding.upper()}. "
            "The file may be in an older encoding, such as Windows-1252 or GBK, or be binary or cut short; "
            f"{_SAVE_AGAIN}"
        ) from error


def _prompt_member(text: str, where: str) -> str:
    try:
        record = json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        raise InvalidArgument(f"{where}: invalid JSON at column {error.colno} ({error.msg}); {_EXPECTED}") from error
    except (RecursionError, ValueError) as error:
        raise InvalidArgument(f"{where}: the JSON is nested too deeply, or has a number that is too long") from error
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
