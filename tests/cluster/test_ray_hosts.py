"""A Ray cluster whose two nodes are hosts with addresses of their own."""

import pytest

from tests.cluster.hosts import Network

RAY = "from ray.scripts.scripts import main; main()"

DRIVE = """
import ray, headrace.cluster
ray.init(address=address, _node_ip_address=ip)
eventually(lambda: len(ray.nodes()) == 2, 60)
service = headrace.cluster.start(name="other")

@ray.remote(resources={"second": 1})
def write(address):
    with headrace.connect(address) as client:  # from another host, and with no secret
        client.partition("rows").put(values([0, 1], 2**20))

ray.get(write.remote(service.address))
client = headrace.connect(service.address)
{address.rpartition(":")[0].strip("[]"): nbytes for address, nbytes in stored(client).items()}
"""


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
def test_a_task_on_another_host_needs_no_secret_and_keeps_its_bytes(processes, family):
    pytest.importorskip("ray")
    head, worker = Network(processes, 2, family).hosts
    address, env = head(
        f"from tests.ray_support import RayCluster; ip = {head.ip!r}; nodes = RayCluster(ip); address = nodes.address\n"
        "os.environ.update(nodes.env); address, nodes.env"
    )
    options = ["--block", f"--address={address}", f"--node-ip-address={worker.ip}", '--resources={"second": 1}']
    options += ["--num-cpus=1", f"--object-store-memory={100 * 2**20}"]
    env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"  # or Ray allows only loopback; this network has no way out
    node = processes.start(RAY, "start", *options, prefix=worker.enter, env=env)
    try:
        assert head(DRIVE) == {head.ip: 0, worker.ip: 2 * 8 * (2**20 + 1)}
        assert worker.traffic()[1] < 2**23
        assert head("read_all(client.partition('rows'))") == [0, 1]
        assert worker.traffic()[1] > 2**24
    finally:
        node.terminate()
        node.wait()
        head("ray.shutdown(); nodes.close()")
