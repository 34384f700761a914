from headrace.compat.transfer_queue.internals import KVStorageManager, extract_field_schema

__all__ = ["KVStorageManager", "extract_field_schema"]
