"""A quiet Ray cluster on loopback, started once for all the tests of a process.

Import the fixtures that a module needs: `from tests.ray_support import ray_node, ray_nodes  # noqa: F401`.
This process is a Ray driver only while such a module runs, and what it started on Ray ends with the module.
"""

import atexit
import functools
import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

from headrace.cluster import quiet
from tests.support import eventually

ROOT = Path(__file__).parent.parent


def quiet_variables(home):
    return {
        **quiet.quiet_variables(Path(home)),
        "RAY_TMPDIR": str(home),
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "RAY_memory_monitor_refresh_ms": "0",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    }


class RayCluster:
    """Its processes are this one's children, and are ended through their handles."""

    def __init__(self, ip="127.0.0.1"):
        from ray.cluster_utils import Cluster
        from ray.util import get_node_ip_address

        assert ip != "127.0.0.1" or get_node_ip_address() == ip, "Ray was imported before quiet.BEFORE_IMPORT was set"
        self._ip, self._home = ip, tempfile.mkdtemp(prefix="ray")  # short, since sockets go below it
        self._variables = quiet_variables(self._home)
        self._cluster = Cluster()
        self.head = self.add_node(include_dashboard=False)
        self.address = self._cluster.address
        self.logs = Path(self.head.get_logs_dir_path())

    @property
    def env(self):
        """For a child process in which `ray.init()` should join this cluster."""
        return {**os.environ, **self._variables, "RAY_ADDRESS": self.address}

    def add_node(self, **options):
        """Returns Ray's node, which has a `node_id`. `resources={...}` gives it named resources."""
        defaults = {"num_cpus": 8, "object_store_memory": 100 * 2**20, "node_ip_address": self._ip}
        with mock.patch.dict(os.environ, self._variables):
            node = self._cluster.add_node(**{**defaults, **options})
            if "RAY_AUTH_MODE" in os.environ:  # newer releases turn tokens on, and keep theirs in HOME
                self._variables["RAY_AUTH_MODE"] = os.environ["RAY_AUTH_MODE"]
        return node

    def remove_node(self, node):
        """Kills the node's own processes; its workers follow."""
        import ray

        self._cluster.remove_node(node, allow_graceful=True)
        eventually(lambda: all(each["NodeID"] != node.node_id or not each["Alive"] for each in ray.nodes()), 90)

    @contextmanager
    def driver(self):
        import ray

        with mock.patch.dict(os.environ, self._variables):
            ray.init(address=self.address, _node_ip_address=self._ip, logging_level="ERROR")
        try:
            yield self
        finally:
            ray.shutdown()

    def close(self):
        import ray

        ray.shutdown()  # an interrupted run is still connected, and Ray will not stop a node under its driver
        with mock.patch.dict(os.environ, self._variables):  # or it would remove another cluster's address file
            self._cluster.shutdown()
        shutil.rmtree(self._home, ignore_errors=True)


@functools.cache
def _shared():
    cluster = RayCluster()
    atexit.register(cluster.close)
    return cluster


@pytest.fixture(scope="module")
def ray_node():
    """A `RayCluster` of one node, with `ray.init` done."""
    pytest.importorskip("ray")
    with _shared().driver() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def ray_nodes(ray_node):
    """The same with a second node, `.second`, which alone has the resource "second". Import `ray_node` too."""
    ray_node.second = ray_node.add_node(resources={"second": 100})
    yield ray_node
    ray_node.remove_node(ray_node.second)
