"""Ray's real memory monitor, on a node whose limit is a few GiB above what the machine uses now."""

import os
import tempfile
from pathlib import Path

import pytest

from tests.ray_support import quiet_variables

pytestmark = pytest.mark.slow
HEADROOM = 4 * 2**30  # more than Ray sets out to free, so that it need kill nobody after the actor that grew

JOB = """
import sys, time
import ray, torch
import transfer_queue as tq
import headrace

@ray.remote(num_cpus=0)
class Trainer:
    held = []

    def grow(self):
        self.held.append(b"x" * 2**28)

ray.init(address="local", num_cpus=4, include_dashboard=False, object_store_memory=100 * 2**20, log_to_driver=False)
tq.init({"backend": {"Headrace": {"state_dir": sys.argv[1] or None}}})
tq.kv_put("k", "p", {"x": torch.arange(4)})
supervisor = ray.get_actor("headrace", namespace="headrace-supervisors")
trainer = Trainer.remote()
try:
    for _ in range(int(sys.argv[2])):
        ray.get(trainer.grow.remote())
        time.sleep(0.3)
except ray.exceptions.RayError as error:
    print("killed for memory:", "running low on memory" in str(error))
with headrace.connect() as client:
    print("found:", list(client.partition("p").list()))
print("read:", tq.kv_batch_get(["k"], "p")["x"][0].tolist())
print("never restarted:", bool(ray.get(supervisor.starter.remote())))
tq.close()
"""


@pytest.mark.parametrize("durable", [False, True], ids=["in memory", "state_dir"])
@pytest.mark.parametrize("by_group", ["0", "1"], ids=["Ray's default order", "its older order"])
def test_the_rows_outlive_an_actor_that_outgrows_the_node(processes, tmp_path, durable, by_group):
    pytest.importorskip("ray")
    lines = map(str.split, Path("/proc/meminfo").read_text().splitlines())
    memory = {name.rstrip(":"): int(size) * 1024 for name, size, *_ in lines}
    if memory["MemAvailable"] < 2 * HEADROOM:
        pytest.skip("too little free memory to fill safely")
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        env = os.environ | quiet_variables(home)
        env |= {
            "RAY_memory_monitor_refresh_ms": "100",
            "RAY_memory_usage_threshold": str(1 - (memory["MemAvailable"] - HEADROOM) / memory["MemTotal"]),
            "RAY_worker_killing_policy_by_group": by_group,
        }
        job = processes.start(JOB, tmp_path if durable else "", 3 * HEADROOM // 2 // 2**28, env=env)
        printed = job.communicate()[0].splitlines()
    assert printed == ["killed for memory: True", "found: ['k']", "read: [0, 1, 2, 3]", "never restarted: True"]
