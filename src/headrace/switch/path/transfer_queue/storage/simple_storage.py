from headrace.compat.transfer_queue.actors import SimpleStorageUnit
from headrace.compat.transfer_queue.errors import StorageKeyNotFoundError

__all__ = ["SimpleStorageUnit", "StorageKeyNotFoundError"]
