"""Rows that repeat a large value each get their own, although it is read once."""

import gc
import os
import pickle

import numpy as np
import pytest
import torch

import headrace
from headrace.client import cloning, copying
from headrace.settings import MIB


def image(seed, nbytes=MIB + 3):
    return np.random.default_rng(seed).integers(256, size=nbytes, dtype=np.uint8)


def sample(row):
    """Odd sizes, a second image, and one value that only begins like another."""
    pixels = np.concatenate([image(0), image(row, 100)]) if row == 3 else image(row // 4)
    return {"text": "a" * row, "pixels": pixels, "scale": torch.full([3], float(row)), "logo": image(9, 2 * MIB)}


def are_samples(cells, numbers):
    return all(
        np.array_equal(cell[name], value) for cell, row in zip(cells, numbers) for name, value in sample(row).items()
    ) and len(cells) == len(numbers)


@pytest.fixture(params=["auto", "tcp"])
def train(request, shared_service, name):
    with headrace.connect(shared_service.address, transport=request.param) as client:
        train = client.partition(name)
        for row in range(8):
            train.put({"before": np.array([row]), "inputs": [sample(row)], "after": [image(0)]}, keys=[str(row)])
        gc.collect()
        yield train
        train.clear()


def read(train, numbers):
    batch = train.get(list(map(str, numbers)), numpy=True)
    assert batch["before"].tolist() == list(numbers) and all(np.array_equal(x, image(0)) for x in batch["after"])
    return batch["inputs"]


def test_each_row_is_its_readers_own_and_outlives_the_rows(train):
    cells = read(train, order := [5, 3, 0, 7, 1, 2, 6, 4])
    assert len(cloning._live) == 1
    for _ in range(3):  # which must not reuse the memory of the first
        assert are_samples(read(train, [4, 5, 6]), [4, 5, 6])
    train.clear()
    while cells:
        assert are_samples(pickle.loads(pickle.dumps(cells)), order[-len(cells) :])
        changed = cells.pop(0)
        changed["pixels"][:] = changed["logo"][:] = 0
    del changed
    assert not cloning._live


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_keeps_its_rows_when_the_parent_lets_go(train):
    cells, (wait, go) = read(train, [0, 1]), os.pipe()
    if not (child := os.fork()):
        os.read(wait, 1)
        os._exit(0 if np.array_equal(cells[1]["pixels"], image(0)) else 1)
    del cells
    try:
        assert are_samples(read(train, [4, 5]), [4, 5])
    finally:
        os.write(go, b"!")
        status = os.waitpid(child, 0)[1]
    assert status == 0


def test_a_caller_who_keeps_many_results_gets_copies(train, monkeypatch):
    monkeypatch.setattr(cloning, "MAX_FILES", 2)
    kept = [read(train, [0, 1]) for _ in range(4)]
    assert len(cloning._live) == 2 and all(are_samples(each, [0, 1]) for each in kept)


@pytest.mark.parametrize("seed", range(3))
def test_a_copy_with_helpers_fills_every_byte(seed):
    source, target = image(seed, 20 * MIB), np.zeros(20 * MIB, np.uint8)
    cuts = np.sort(np.random.default_rng(seed).integers(20 * MIB, size=(2, 12)))
    copying.copy(*([part.data for part in np.split(whole, at)] for whole, at in zip((target, source), cuts)))
    assert np.array_equal(target, source)
