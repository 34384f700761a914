"""What a run learns: its prompts, its model and its reward."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from torch import Tensor

from headrace.recipes.grpo.counting import Counting
from headrace.recipes.grpo.huggingface import HuggingFace
from headrace.recipes.grpo.policy import Policy
from headrace.recipes.grpo.settings import Settings


class Workload(Protocol):
    """Each part loads on first use, so a stage pays only for what it calls."""

    def prompts(self) -> Iterator[Tensor]:
        """Prompts as 1-D token tensors, without end, in an order set by the seed."""

    def policy(self) -> Policy:
        """A new copy of the model, with the same first weights in every process."""

    def rewards(self, prompts: Sequence[Tensor], responses: Sequence[Tensor]) -> Tensor:
        """A score from 0 to 1 for each response."""

    def decode(self, tokens: Tensor) -> str:
        """Tokens as a person would read them."""


def make_workload(settings: Settings) -> Workload:
    return HuggingFace(settings) if settings.model else Counting(settings)
