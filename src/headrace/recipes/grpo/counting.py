"""The built-in workload: a small transformer learns from scratch to count from one digit up to another.

The prompt `7 3` asks for the digits after 3 as far as 7, so its answer is `4 5 6 7 <end>`.
"""

import random
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from headrace.recipes.grpo.policy import Policy, positions
from headrace.recipes.grpo.settings import Settings

_DIGITS = 10
_END = _DIGITS
_PROMPT_TOKENS = 2
_WIDTH, _HEADS, _LAYERS = 64, 4, 2
# Lets the last layer learn quickly at a rate low enough for the others to stay steady on stale rows.
_LOGIT_SCALE = 10.0


class Counting:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def prompts(self) -> Iterator[Tensor]:
        draw = random.Random(self._settings.seed)
        while True:
            yield torch.tensor(sorted(draw.sample(range(_DIGITS), 2), reverse=True))

    def policy(self) -> Policy:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self._settings.seed)
            return _Transformer(self._settings.max_response_tokens).eval()

    def rewards(self, prompts: Sequence[Tensor], responses: Sequence[Tensor]) -> Tensor:
        scores = [_score(prompt.tolist(), response.tolist()) for prompt, response in zip(prompts, responses)]
        return torch.tensor(scores)

    def decode(self, tokens: Tensor) -> str:
        return " ".join("<end>" if token == _END else str(token) for token in tokens.tolist())


def _score(prompt: list[int], response: list[int]) -> float:
    """The share of the answer's moves, such as 4 to 5 or 7 to the end, that the response makes. Extra tokens cost."""
    last, start = prompt
    wanted = set(pairwise([*range(start, last + 1), _END]))
    return len(wanted.intersection(pairwise([start, *response]))) / max(len(wanted), len(response))


class _Transformer(Policy):
    def __init__(self, max_response_tokens: int) -> None:
        super().__init__()
        self.end_tokens = [_END]
        self.max_response_tokens = max_response_tokens
        self.token = nn.Embedding(_END + 1, _WIDTH)
        self.position = nn.Embedding(_PROMPT_TOKENS + max_response_tokens, _WIDTH)
        self.blocks = nn.ModuleList(_Block() for _ in range(_LAYERS))
        self.norm = nn.LayerNorm(_WIDTH)
        self.head = nn.Linear(_WIDTH, _END + 1)
        # Every token starts equally likely, so no seed begins with a habit to unlearn.
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        nn.init.normal_(self.position.weight, std=0.3)

    def forward(self, tokens: Tensor, mask: Tensor, keep: int, cache: Any = None) -> tuple[Tensor, Any]:
        count, total = tokens.shape[1], mask.shape[1]
        visible = torch.ones(count, total, dtype=torch.bool).tril(total - count) & mask[:, None, None, :]
        hidden = self.token(tokens) + self.position(positions(mask, count))
        caches = []
        for block, past in zip(self.blocks, cache or [None] * _LAYERS):
            hidden, past = block(hidden, visible, past)
            caches.append(past)
        return _LOGIT_SCALE * self.head(self.norm(hidden[:, -keep:])), caches


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH))
        self.merge = nn.Linear(_WIDTH, _WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 2 * _WIDTH), nn.ReLU(), nn.Linear(2 * _WIDTH, _WIDTH)
        )

    def forward(self, hidden: Tensor, visible: Tensor, past: Tensor | None) -> tuple[Tensor, Tensor]:
        projected = self.project(hidden).unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        query, keys_values = projected[0], projected[1:]
        if past is not None:
            keys_values = torch.cat([past, keys_values], dim=3)
        attended = nn.functional.scaled_dot_product_attention(query, keys_values[0], keys_values[1], visible)
        hidden = hidden + self.merge(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden), keys_values
