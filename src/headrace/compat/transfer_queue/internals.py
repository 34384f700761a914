"""Helpers of the original that NeMo-RL calls at start, to learn how values are described and stored."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from headrace.compat.transfer_queue import schema, values
from headrace.errors import InvalidArgument


def extract_field_schema(data: Any) -> schema.Schema:
    """The `field_schema` of a TensorDict. A batch of no rows has no fields."""
    return {name: schema.of_column(column) for name, column in data.items()} if values.row_count(data) else {}


def get_nbytes(dtypes: Sequence[Any], shapes: Sequence[Sequence[int]]) -> list[int]:
    """The size of a tensor of each dtype and shape."""
    if len(dtypes) != len(shapes):
        raise InvalidArgument(f"{len(dtypes)} dtypes were given for {len(shapes)} shapes")
    return [dtype.itemsize * math.prod(shape) for dtype, shape in zip(dtypes, shapes)]


class KVStorageManager:
    """Only says how a batch is cut into cells. A storage backend cannot be built on it."""

    @staticmethod
    def _generate_values(data: Any) -> list[Any]:
        """The cells of a TensorDict: every row of the first field by name, then of the next."""
        columns = values.plain_columns(data)
        return [cell for name in sorted(columns) for cell in columns[name]]
