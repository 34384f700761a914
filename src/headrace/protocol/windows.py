"""Evenly spaced runs of bytes: what a slice of a cell comes to."""

from __future__ import annotations

import math
from typing import Annotated

from msgspec import Meta, Struct

from headrace.protocol.types import Natural, Positive


class Window(Struct, frozen=True, array_like=True, gc=False):
    """`run` bytes at `offset`, repeated by each of `steps`. The runs ascend, and do not overlap."""

    offset: Natural
    run: Positive
    steps: Annotated[
        tuple[tuple[Positive, Positive], ...], Meta(max_length=32)
    ] = ()  # (count, stride), outermost first

    @property
    def nbytes(self) -> int:
        return self.run * math.prod(count for count, _ in self.steps)

    @property
    def reach(self) -> int:
        """From its first byte to its last."""
        return self.run + sum((count - 1) * stride for count, stride in self.steps)
