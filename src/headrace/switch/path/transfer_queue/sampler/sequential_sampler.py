from headrace.compat.transfer_queue.samplers import SequentialSampler

__all__ = ["SequentialSampler"]
