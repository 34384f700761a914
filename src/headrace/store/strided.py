"""Copies a window out of memory. The service imports this only when it is first asked to, since numpy is large."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from headrace.protocol.windows import Window


def copy_window(target: memoryview, window: Window, sources: Sequence[memoryview]) -> None:
    """`sources` are the bytes from the window's first to its last."""
    whole = sources[0] if len(sources) == 1 else b"".join(sources)
    run = np.dtype((np.void, window.run))
    counts, strides = [count for count, _ in window.steps], [stride for _, stride in window.steps]
    np.copyto(np.ndarray(counts, run, target), np.ndarray(counts, run, whole, strides=strides))
