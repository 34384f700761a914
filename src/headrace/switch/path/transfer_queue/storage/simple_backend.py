"""`simple_storage`, by the name that it had until 0.1.6."""

from headrace.compat.transfer_queue.actors import SimpleStorageUnit

__all__ = ["SimpleStorageUnit"]
