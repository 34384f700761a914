import numpy as np
import pytest

import headrace
from tests.support import eventually


def numbered(count, start=0):
    """Columns whose field `n` counts the rows."""
    return {"n": np.arange(start, start + count)}


def tokens(lengths):
    return [np.full(length, length, np.int32) for length in lengths]


def plain(column):
    """A column of any kind as nested lists."""
    cells = column.unbind() if getattr(column, "is_nested", False) else column
    return [cell.tolist() if hasattr(cell, "tolist") else cell for cell in cells]


def take(partition, task, fields, batch_size=None, **options):
    """A take that must be answered without waiting."""
    return partition.take(task, fields, batch_size, **{"timeout": 0, "numpy": True, **options})


def blocked(partition, task, fields, batch_size=None, **options):
    """Asserts that the take would have to wait, and returns the reason."""
    with pytest.raises(headrace.Timeout) as caught:
        take(partition, task, fields, batch_size, **options)
    return str(caught.value)


def drain(partition, task, fields, batch_size=None, **options):
    """All batches of a stream that must reach its end without waiting."""
    return list(partition.stream(task, fields, batch_size, **{"timeout": 0, "numpy": True, **options}))


def numbers(batches):
    return [plain(batch["n"]) for batch in batches]


def await_waiters(partition, task, count=1):
    eventually(lambda: getattr(partition.status().tasks.get(task), "waiters", 0) == count)
