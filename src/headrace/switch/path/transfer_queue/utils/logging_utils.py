from headrace.compat.transfer_queue.logs import get_logger

__all__ = ["get_logger"]
