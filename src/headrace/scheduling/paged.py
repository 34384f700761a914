"""A dict for millions of ids. A plain one copies itself whole when it grows, which stops the service for 100 ms."""

from __future__ import annotations

from typing import Generic, TypeVar

T = TypeVar("T")

_PAGE_BITS = 14


class PagedDict(Generic[T]):
    __slots__ = ("_pages",)

    def __init__(self) -> None:
        self._pages: dict[int, dict[int, T]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._pages.values()))

    def __contains__(self, key: int) -> bool:
        return key in self._pages.get(key >> _PAGE_BITS, ())

    def __getitem__(self, key: int) -> T:
        return self._pages[key >> _PAGE_BITS][key]

    def __setitem__(self, key: int, value: T) -> None:
        try:
            self._pages[key >> _PAGE_BITS][key] = value
        except KeyError:
            self._pages[key >> _PAGE_BITS] = {key: value}

    def pop(self, key: int) -> T:
        page = self._pages[key >> _PAGE_BITS]
        value = page.pop(key)
        if not page:
            del self._pages[key >> _PAGE_BITS]
        return value
