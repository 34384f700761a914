"""Token ids as text."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer

from headrace.errors import InvalidArgument

NOT_TOKENS = ("mask", "position")  # integers with one of these in their name are left as they are

TokenizerName = Annotated[
    str | None,
    typer.Option("--tokenizer", metavar="DIR_OR_MODEL", help="Print token ids as text, with this model's tokenizer."),
]
TextNames = Annotated[
    list[str] | None,
    typer.Option(
        "--text", metavar="NAME", help="With --tokenizer, decode only this. Repeatable. Default: lists of integers."
    ),
]


class Tokenizer:
    def __init__(self, name: str, chosen: Sequence[str]) -> None:
        self.chosen = chosen
        try:
            self._decode, vocabulary = _load(name)
        except InvalidArgument:
            raise
        except Exception as error:  # `tokenizers` raises nothing narrower
            raise InvalidArgument(f"cannot load the tokenizer {name}: {' '.join(str(error).split())}") from None
        self._known = set(vocabulary.values())

    @classmethod
    def of(cls, name: str | None, chosen: Sequence[str] | None) -> Tokenizer | None:
        if name is None and chosen:
            raise InvalidArgument("--text needs --tokenizer")
        return None if name is None else cls(name, chosen or ())

    def applies_to(self, name: str) -> bool:
        return name in self.chosen if self.chosen else not any(word in name.lower() for word in NOT_TOKENS)

    def decode(self, ids: Sequence[int | None]) -> str:
        """Special tokens stay. An id that is no token, such as a label's -100, shows as `<-100>`."""
        return "".join(
            self._decode(list(run)) if known else "".join(f"<{each}>" for each in run)
            for known, run in groupby(ids, self._known.__contains__)
        )


def _load(name: str) -> tuple[Callable[..., str], dict[str, int]]:
    path = Path(name).expanduser()
    file = path / "tokenizer.json" if path.is_dir() else path
    if not path.exists() and name.startswith(("/", ".", "~")):
        raise InvalidArgument(f"cannot load the tokenizer {name}: there is no such folder")
    if file.is_file() and find_spec("tokenizers"):  # spares the seconds that importing transformers takes
        import tokenizers

        quick = tokenizers.Tokenizer.from_file(str(file))
        return partial(quick.decode, skip_special_tokens=False), quick.get_vocab()
    if find_spec("transformers") is None:
        raise InvalidArgument("--tokenizer needs transformers: pip install 'headrace[hf]'")
    from transformers import AutoTokenizer

    loaded = AutoTokenizer.from_pretrained(str(path) if path.exists() else name, trust_remote_code=False)
    return partial(loaded.decode, clean_up_tokenization_spaces=False), loaded.get_vocab()
