"""A replay buffer for verl: `custom_sampler.path=pkg://headrace.compat.verl`, `custom_sampler.name=ReplayBuffer`."""

from headrace.compat.verl._buffer import ReplayBuffer

__all__ = ["ReplayBuffer"]
