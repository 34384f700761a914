"""Data parallelism over gloo, among ranks on one host. With one rank, it does nothing."""

import os
import sys
from collections.abc import Sequence

import torch
from torch import Tensor, distributed


def join(rank: int, size: int, rendezvous: str) -> None:
    if size > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        distributed.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=size)


def all_reduce(tensors: Sequence[Tensor]) -> None:
    """Sums each over all ranks, in place."""
    if distributed.is_initialized():
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        distributed.all_reduce(flat)
        for tensor, total in zip(tensors, torch.split(flat, [tensor.numel() for tensor in tensors])):
            tensor.copy_(total.view_as(tensor))


def barrier() -> None:
    if distributed.is_initialized():
        distributed.barrier()


def leave() -> None:
    barrier()
    if distributed.is_initialized():
        distributed.destroy_process_group()
