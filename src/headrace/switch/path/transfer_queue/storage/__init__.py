from headrace.compat.transfer_queue.errors import StorageKeyNotFoundError

__all__ = ["StorageKeyNotFoundError"]
