from headrace.compat.transfer_queue.samplers import RankAwareSampler

__all__ = ["RankAwareSampler"]
