from headrace.compat.transfer_queue.samplers import BaseSampler

__all__ = ["BaseSampler"]
