"""TransferQueue's samplers, and the one that Relax's fork adds."""

from headrace.compat.transfer_queue.samplers.by_count import (
    LENGTH_TAG,
    BaseSampler,
    CannotBalance,
    GRPOGroupNSampler,
    Picked,
    RankAwareSampler,
    SeqlenBalancedSampler,
    SequentialSampler,
    get_seqlen_balanced_partitions,
    lengths_of,
    require_positive,
    require_rank,
    require_whole_groups,
)
from headrace.compat.transfer_queue.samplers.by_tokens import StreamingTokenBudgetSampler

__all__ = [
    "LENGTH_TAG",
    "BaseSampler",
    "CannotBalance",
    "GRPOGroupNSampler",
    "Picked",
    "RankAwareSampler",
    "SeqlenBalancedSampler",
    "SequentialSampler",
    "StreamingTokenBudgetSampler",
    "get_seqlen_balanced_partitions",
    "lengths_of",
    "require_positive",
    "require_rank",
    "require_whole_groups",
]
