from headrace.compat.transfer_queue.samplers import SeqlenBalancedSampler, get_seqlen_balanced_partitions

__all__ = ["SeqlenBalancedSampler", "get_seqlen_balanced_partitions"]
