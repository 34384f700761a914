"""The very same module, because callers assign to its globals."""

import sys

from headrace.compat.transfer_queue import interface

sys.modules[__name__] = interface
