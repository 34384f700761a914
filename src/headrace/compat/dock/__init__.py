"""MindSpeed-RL's topics and transfer dock. docs/trainers.md lists the differences."""

from headrace.compat.dock._grpo import GRPOTransferDock
from headrace.compat.dock._padding import pad_experience
from headrace.compat.dock._topics import TopicClient

__all__ = ["GRPOTransferDock", "TopicClient", "pad_experience"]
