"""What the tests of several stores share."""

import os
import signal
from pathlib import Path

import numpy as np

import headrace
from tests.support import eventually


def values(numbers, width=64):
    """Rows whose every element tells which row it belongs to."""
    numbers = np.asarray(numbers, np.int64)
    return {"n": numbers, "x": numbers[:, None] * 1_000_000 + np.arange(width)}


def numbers_in(columns):
    """Checks the rows against `values`, and returns their numbers."""
    np.testing.assert_array_equal(columns["x"], values(columns["n"], columns["x"].shape[1])["x"])
    return columns["n"].tolist()


def read_all(partition):
    return numbers_in(partition.get(list(partition.list()), ["n", "x"], numpy=True))


def stored(client):
    """Live bytes, by the address of each store that is up."""
    return {store.address: store.stored_bytes for store in client.status().stores if store.up}


def repaired(client, replicas=2):
    status = client.status()
    live = sum(partition.nbytes for partition in status.partitions.values())
    return sum(store.stored_bytes for store in status.stores if store.up) == replicas * live


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not alive(pid))


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


class Fleet:
    """A ledger without a store, and stores that joined it, all on loopback."""

    def __init__(self, serve, exits, stores, state_dir=None, **settings):
        self._serve, self._exits, self._state_dir = serve, exits, state_dir
        self._settings = {"store": False, **settings, **self._folder("ledger")}
        self.start_ledger()
        self.stores = [self.join(f"store{index}") for index in range(stores)]
        self.client = self.connect()

    def _folder(self, name):
        return {} if self._state_dir is None else {"state_dir": self._state_dir / name}

    def start_ledger(self):
        self.ledger = self._serve(**self._settings)

    def join(self, name="late", **settings):
        return self._serve(join=self.ledger.address, **{**self._folder(name), **settings})

    def connect(self, store=None, **options):
        client = headrace.connect(self.ledger.address, store=store and store.address, **options)
        return self._exits.enter_context(client)

    def put(self, store, numbers, width=64, partition="rows", **options):
        with headrace.connect(self.ledger.address, store=store.address) as client:
            return client.partition(partition).put(values(numbers, width), **options)

    def lose(self, store):
        """Returns once the ledger knows."""
        kill(store.pid)
        eventually(lambda: store.address not in stored(self.client))
