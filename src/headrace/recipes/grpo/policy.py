"""Sampling from a language model and scoring with it, on lists of 1-D token tensors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence


class Policy(nn.Module, ABC):
    """A causal language model. It stays in eval mode: with dropout, no two stages would agree on a log-prob."""

    end_tokens: Sequence[int]
    max_response_tokens: int

    @abstractmethod
    def forward(self, tokens: Tensor, mask: Tensor, keep: int, cache: Any = None) -> tuple[Tensor, Any]:
        """The logits after each of the last `keep` tokens, and a cache for the next call.

        `mask` is False on padding, and covers the cached tokens as well as `tokens`.
        """


class Generated(NamedTuple):
    tokens: list[Tensor]  # only the new ones
    log_probs: list[Tensor]
    done: Tensor  # per row: it has ended, or reached the longest response


@torch.no_grad()
def generate(
    policy: Policy,
    prompts: Sequence[Tensor],
    responses: Sequence[Tensor] | None = None,
    *,
    max_new_tokens: int | None = None,
    generator: torch.Generator | None = None,
) -> Generated:
    """Continues each prompt and its response so far, to the end or by at most `max_new_tokens`."""
    if responses is None:
        responses = [prompt[:0] for prompt in prompts]
    tokens, mask = _pad_left(prompts, responses)
    end_tokens = torch.tensor(policy.end_tokens, dtype=torch.long)
    room = policy.max_response_tokens - torch.tensor([len(response) for response in responses])
    done = (room <= 0) | (torch.isin(tokens[:, -1], end_tokens) & (room < policy.max_response_tokens))

    limit = policy.max_response_tokens if max_new_tokens is None else max_new_tokens
    sampled = torch.zeros(len(prompts), limit, dtype=torch.long)
    sampled_log_probs = torch.zeros(len(prompts), limit)
    counts = torch.zeros(len(prompts), dtype=torch.long)
    cache = None
    for index in range(limit):
        if done.all():
            break
        logits, cache = policy(tokens, mask, 1, cache)
        distribution = logits[:, -1].log_softmax(-1)
        tokens = torch.multinomial(distribution.exp(), 1, generator=generator)
        sampled[:, index] = tokens[:, 0]
        sampled_log_probs[:, index] = distribution.gather(1, tokens)[:, 0]
        counts += ~done
        done |= torch.isin(tokens[:, 0], end_tokens) | (counts >= room)
        # What a finished row goes on to sample is padding, so its positions stay within the model's context.
        mask = torch.cat([mask, ~done[:, None]], dim=1)

    lengths = counts.tolist()
    return Generated(
        [row[:length] for row, length in zip(sampled, lengths)],
        [row[:length] for row, length in zip(sampled_log_probs, lengths)],
        done,
    )


def log_probs(policy: Policy, prompts: Sequence[Tensor], responses: Sequence[Tensor]) -> list[Tensor]:
    """The log-prob of every response token. Call it under `torch.no_grad()` unless training."""
    tokens, mask = _pad_left(prompts, responses)
    lengths = [len(response) for response in responses]
    # All rows end in the same column, so only the last few need logits, which dominate with a large vocabulary.
    keep = max(*lengths, 1)
    logits, _ = policy(tokens[:, :-1], mask[:, :-1], keep)
    chosen = logits.log_softmax(-1).gather(2, tokens[:, -keep:, None])[..., 0]
    wanted = torch.arange(keep, 0, -1) <= torch.tensor(lengths)[:, None]
    return list(chosen[wanted].split(lengths))


def positions(mask: Tensor, count: int) -> Tensor:
    """The position of each of the last `count` tokens in its own row, padding aside."""
    return (mask.cumsum(1)[:, -count:] - 1).clamp(min=0)


def _pad_left(prompts: Sequence[Tensor], responses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    # An absent response may arrive as an empty tensor of any dtype.
    rows = [torch.cat([prompt.long(), response.long()]) for prompt, response in zip(prompts, responses, strict=True)]
    tokens = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
    # Filler rows can be empty, and scoring needs one token to read and one to predict.
    tokens = nn.functional.pad(tokens, (max(2 - tokens.shape[1], 0), 0), value=-1)
    return tokens.clamp(min=0), tokens >= 0
