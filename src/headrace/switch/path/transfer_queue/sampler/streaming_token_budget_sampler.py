from headrace.compat.transfer_queue.samplers import StreamingTokenBudgetSampler

__all__ = ["StreamingTokenBudgetSampler"]
