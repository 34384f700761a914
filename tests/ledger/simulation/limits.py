"""Makes the ledger's slices and caches so small that a few rows overflow them."""

import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

SMALL = {
    "SLICE_ROWS": 2,
    "SLICE_ITEMS": 2,
    "SLICE_BLOBS": 1,
    "BLOCK_ROWS": 2,
    "CATCH_UP_ROWS": 8,
    "MAX_IDLE": 2,
    "MIN_ENTRIES": 4,
}


@contextmanager
def small_limits():
    modules = [module for name, module in sys.modules.items() if name.startswith("headrace.ledger.")]
    with ExitStack() as stack:
        for name, value in SMALL.items():
            users = [module for module in modules if hasattr(module, name)]
            assert users, f"the ledger no longer has {name}"
            for module in users:
                stack.enter_context(mock.patch.object(module, name, value))
        yield
