"""Carries the trainer's weights to the other stages, through a partition of their own."""

import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from headrace.client.partition import Partition
from headrace.recipes.grpo.plan import LATEST
from headrace.recipes.grpo.policy import Policy


@torch.no_grad()
def publish(weights: Partition, policy: Policy, version: int) -> None:
    """Overwriting one row frees the old weights, and a reader gets either version whole."""
    weights.update(LATEST, {"values": parameters_to_vector(policy.parameters())[None], "version": [version]})


class Follower:
    """A copy of the policy. Every process builds or loads its first version for itself."""

    def __init__(self, weights: Partition, policy: Policy, version: int = 0) -> None:
        self._weights, self.policy, self.version = weights, policy.requires_grad_(False), version

    def catch_up(self, version: int) -> None:
        """Afterwards the weights are of this version, or newer."""
        if self.version < version:
            latest = self._weights.get(LATEST)
            vector_to_parameters(latest["values"][0], self.policy.parameters())
            self.version = int(latest["version"][0])
