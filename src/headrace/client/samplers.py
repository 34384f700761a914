"""Users' own samplers. Each runs in a process of its own, so a slow or broken one hurts only its callers."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from headrace.client.children import Child
from headrace.errors import InvalidType, SamplerError, Unavailable
from headrace.protocol.handshake import Started
from headrace.protocol.replies import SamplerRequest, Table


class Candidates:
    """What a sampler's `sample(candidates, batch_size, **sampler_args)` chooses from. It returns some of `rows`."""

    def __init__(self, request: SamplerRequest, describe: Callable[[str, Sequence[int]], Table]) -> None:
        self.partition, self.task = request.partition or "", request.task
        self.rows = request.rows
        """The ids of the ready rows, oldest first."""
        self.final = request.final
        """Whether no other row can still become ready."""
        self._describe = describe

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def _table(self) -> Table:
        return self._describe(self.partition, self.rows)

    def _aligned(self, values: list[Any], gone: Any) -> list[Any]:
        by_row = dict(zip(self._table.rows, values))
        return [by_row.get(row, gone) for row in self.rows]

    @cached_property
    def tags(self) -> list[dict[str, Any]]:
        """Fetched on first use, as are `keys` and `groups`."""
        return self._aligned(self._table.tags, {})

    @cached_property
    def keys(self) -> list[str | None]:
        return self._aligned(self._table.keys, None)

    @cached_property
    def groups(self) -> list[int | str | None]:
        return self._aligned(self._table.groups, None)


def start_sampler(name: str, sampler: Any, service: Started) -> Child:
    import cloudpickle  # so that classes from `__main__` and notebooks work

    if not hasattr(sampler, "sample"):
        raise InvalidType(f"sampler `{name}` has no `sample` method")
    try:
        pickled = cloudpickle.dumps(sampler)
    except Exception as error:
        raise InvalidType(f"sampler `{name}` cannot be pickled: {error}") from None
    child = Child(f"sampler `{name}`", "headrace.client.sampler_process", pickle.dumps((service, name, pickled)))
    try:
        if problem := child.answer():
            raise Unavailable(f"sampler `{name}` could not start: {problem.decode()}")
    except Unavailable as error:
        child.stop()
        raise SamplerError(str(error)) from None
    return child
