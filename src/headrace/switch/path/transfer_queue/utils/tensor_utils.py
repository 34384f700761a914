from headrace.compat.transfer_queue.internals import get_nbytes

__all__ = ["get_nbytes"]
