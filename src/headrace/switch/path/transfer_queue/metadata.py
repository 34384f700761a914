from headrace.compat.transfer_queue.internals import extract_field_schema
from headrace.compat.transfer_queue.kv_metadata import KVBatchMeta
from headrace.compat.transfer_queue.metadata import BatchMeta

__all__ = ["BatchMeta", "KVBatchMeta", "extract_field_schema"]
