from headrace.compat.transfer_queue.streaming import StreamingDataLoader

__all__ = ["StreamingDataLoader"]
