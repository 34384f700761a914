"""The GRPO objective, and the optimiser step that follows it."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor, nn

from headrace.recipes.grpo.settings import Settings

# Bounds an exponent, so that one very unlikely token can neither overflow nor drown out the batch.
_MAX_LOG_RATIO = 10.0


def group_advantages(rewards: Tensor, groups: Sequence[Hashable] | Tensor) -> Tensor:
    """How far each reward lies above its group's mean, in standard deviations. Rows may come in any order."""
    members: dict[Hashable, list[int]] = defaultdict(list)
    for row, group in enumerate(groups.tolist() if isinstance(groups, Tensor) else groups):
        members[group].append(row)
    # In single precision, the rounding of a mean would give equal rewards an advantage.
    advantages = rewards.to(torch.float64, copy=True)
    for rows in members.values():
        deviation, mean = torch.std_mean(advantages[rows], correction=0)
        advantages[rows] = (advantages[rows] - mean) / (deviation + 1e-4)
    return advantages.float()


def grpo_loss(
    log_probs: Sequence[Tensor],
    *,
    old: Sequence[Tensor],
    sampled: Sequence[Tensor],
    reference: Sequence[Tensor],
    advantages: Tensor,
    settings: Settings,
    mask: Tensor | None = None,
) -> Tensor:
    """These rows' share of one step's loss: add it up, never average it, over micro-batches and ranks.

    The four lists hold each response's log-probs: under the weights being trained, the recent weights that
    clipping stays near, the weights that sampled each token, and the first weights. Rows where `mask` is False
    count for nothing, whatever they hold.
    """
    rows = [row for row in range(len(log_probs)) if mask is None or mask[row]]
    if not rows:
        return torch.cat(list(log_probs))[:0].sum()  # zero, yet `backward` works and fills every gradient

    def flat(column: Sequence[Tensor]) -> Tensor:
        return torch.cat([column[row] for row in rows])

    def log_ratio(above: Tensor, below: Tensor) -> Tensor:
        return (above - below).clamp(max=_MAX_LOG_RATIO)

    new, recent = flat(log_probs), flat(old).detach()
    advantage = advantages[rows].repeat_interleave(torch.tensor([len(log_probs[row]) for row in rows]))
    ratio = log_ratio(new, recent).exp()
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - settings.clip, 1 + settings.clip) * advantage)

    drift = log_ratio(flat(reference).detach(), new)
    kl = drift.exp() - drift - 1

    # Per token, since the pieces of a partial rollout come from different weights.
    importance = (recent - flat(sampled).detach()).exp().clamp(max=settings.max_importance)

    # A constant divisor favours no length, and ranks need not exchange token counts.
    tokens_per_step = settings.rows_per_step * settings.max_response_tokens
    return (importance * (settings.kl_weight * kl - gain)).sum() / tokens_per_step


def make_optimizer(policy: nn.Module, settings: Settings) -> torch.optim.Optimizer:
    return torch.optim.Adam(policy.parameters(), lr=settings.learning_rate, fused=True)


def apply_gradients(policy: nn.Module, optimizer: torch.optim.Optimizer, settings: Settings) -> None:
    """One weight update, from gradients already summed over the step's micro-batches and ranks."""
    nn.utils.clip_grad_norm_(policy.parameters(), settings.max_grad_norm)
    optimizer.step()
    optimizer.zero_grad()
