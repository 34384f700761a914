from headrace.compat.transfer_queue.samplers import GRPOGroupNSampler

__all__ = ["GRPOGroupNSampler"]
