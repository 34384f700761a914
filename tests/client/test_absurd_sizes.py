"""Sizes that no machine could hold get a typed error, and change nothing."""

import itertools
import resource
from pathlib import Path

import numpy as np
import pytest
import torch

from headrace import InvalidArgument, OutOfSpace, Pad

HUGE = 2**40
BROADCAST = torch.zeros(1, 1).expand(2, HUGE)


@pytest.fixture
def part(client, name):
    """Meanwhile this process may grow by only 1 GiB, so that a failing test cannot exhaust the machine."""
    part, limits = client.partition(name), resource.getrlimit(resource.RLIMIT_DATA)
    part.put({"ids": [np.arange(2), np.arange(3)]})
    in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (in_use + 2**30, limits[1]))
    yield part
    resource.setrlimit(resource.RLIMIT_DATA, limits)
    assert len(part.take("work", ["ids"], numpy=True, timeout=30)) == 2


@pytest.mark.parametrize("call", ["get", "delete", "update", "close_groups"])
def test_too_many_rows(part, call):
    for rows in (range(HUGE), range(2**70), np.broadcast_to(0, HUGE), BROADCAST, itertools.count()):
        with pytest.raises(InvalidArgument, match="limit of 1048576"):
            getattr(part, call)(rows)


def test_a_huge_pad(part):
    with pytest.raises(InvalidArgument, match="multiple"):
        part.get(list(part.list()), pad=Pad(multiple=HUGE))
    with pytest.raises(InvalidArgument, match="multiple"):
        part.take("work", ["ids"], 2, pad=Pad(multiple=HUGE))


@pytest.mark.parametrize(
    "make", [lambda: BROADCAST, lambda: list(BROADCAST), lambda: np.broadcast_to(0.0, (2, HUGE)), lambda: range(HUGE)]
)
def test_a_column_that_cannot_be_copied(part, make):
    with pytest.raises(OutOfSpace, match="no memory"):
        part.put({"x": make()})


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, lambda tensor: [tensor]])
def test_too_many_dimensions(part, wrap):
    with pytest.raises(InvalidArgument, match="dimensions"):
        part.put({"x": wrap(torch.zeros([1] * 65))})
