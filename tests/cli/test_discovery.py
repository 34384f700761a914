"""Commands without an address. Each runs in a network namespace of its own, where it can find no other service."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from tests.cluster.hosts import Network

SERVE = """
service = headrace.serve(**{settings!r})
keep = [*globals().get("keep", []), service]
with headrace.connect(service.address) as client:
    client.partition({partition!r}).put(values([7]), keys=["a"])
service.address, service.secret, service.pid
"""


@pytest.fixture
def host(processes):
    return Network(processes, 1, "ipv4").hosts[0]


def serve_on(host, partition="train", **settings):
    return host(SERVE.format(partition=partition, settings=settings))


def join(host, address, secret, **settings):
    host(f"keep = [*globals().get('keep', []), headrace.serve(join={address!r}, secret={secret!r}, **{settings!r})]")


def command(host, *arguments, code=0, **variables):
    words = [*host.enter, sys.executable, "-m", "headrace", *map(str, arguments)]
    done = subprocess.run(words, capture_output=True, text=True, env={**os.environ, **variables})
    assert done.returncode == code, done
    return done


def partitions(host, *arguments, **variables):
    return list(json.loads(command(host, "status", "--json", *arguments, **variables).stdout)["partitions"])


def test_the_only_service_is_found_while_it_lives(host):
    address, secret, _ = serve_on(host, listen="0.0.0.0:0")
    join(host, f"127.0.0.1:{address.rpartition(':')[2]}", secret)
    done = command(host, "show", "train", "a")
    assert "key 'a'" in done.stdout and done.stderr == ""
    host("[each.close() for each in keep] and None")
    [line] = command(host, "status", code=1).stderr.splitlines()
    assert "no Headrace service on this host" in line and "--address" in line


@pytest.mark.slow
def test_a_host_with_only_a_store_finds_the_ledger_and_its_secret(processes, tmp_path):
    head, worker = Network(processes, 2, "ipv4").hosts
    first, secret, _ = serve_on(head, listen=head.listen)
    join(worker, first, secret)
    assert command(worker, "status").stdout.startswith(f"Headrace at {first}:")
    assert "[7000000, " in command(worker, "show", "train", "a").stdout
    command(worker, "why", "train")
    command(worker, "trace", "-o", tmp_path / "run.json")
    assert "wrote 1 row" in command(worker, "export", "train", "-o", tmp_path / "rows.parquet").stderr

    second, secret, _ = serve_on(head, "other", listen=head.listen)
    assert "needs its secret" in command(worker, "status", "-a", second, code=1).stderr
    join(worker, second, secret)
    listed = command(worker, "status", code=1).stderr
    assert first in listed and second in listed and secret not in listed
    assert partitions(worker, "-a", second) == ["other"]


@pytest.mark.slow
def test_of_several_only_the_one_on_ray_is_chosen_unasked(host):
    (first, *_), (second, secret, _) = serve_on(host, "first"), serve_on(host, "second")
    [line] = command(host, "status", code=1).stderr.splitlines()
    assert f"{first} (up " in line and f"{second} (up " in line and "1 row)" in line

    join(host, second, secret, node="a Ray node's id")
    done = command(host, "status")
    assert done.stdout.startswith(f"Headrace at {second}:") and f"also has {first}" in done.stderr
    assert partitions(host, "-a", first) == partitions(host, HEADRACE_ADDRESS=first) == ["first"]

    serve_on(host, "third", node="another Ray node's id")
    assert command(host, "status", code=1).stderr.count("on Ray") == 2


@pytest.mark.slow
def test_a_paused_service_is_listed_and_not_passed_over(host):
    (paused, _, pid), (other, *_) = serve_on(host), serve_on(host)
    os.kill(pid, signal.SIGSTOP)
    try:
        line = command(host, "status", code=1).stderr
    finally:
        os.kill(pid, signal.SIGCONT)
    assert f"{paused} (it does not answer)" in line and other in line


ANOTHER_USER = """
import os, socket
from headrace.protocol import handshake
greeting, name = handshake.GREETING.pack(handshake.MAGIC, handshake.VERSION, b""), handshake.local_name("127.0.0.1", 9)
os.setuid(65534)
listener = socket.socket(socket.AF_UNIX)
listener.bind(name)
listener.listen()
print("listening")
connection, heard = listener.accept()[0], b""
try:
    connection.send(greeting)
    heard = connection.recv(4096)
except ConnectionError:
    pass
print(heard)
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can run a process as another user")
def test_another_users_socket_hears_nothing_and_does_not_count(host, processes):
    other = processes.start(ANOTHER_USER, prefix=host.enter)
    assert other.stdout.readline() == "listening\n"
    _, secret, _ = serve_on(host)
    assert partitions(host, HEADRACE_SECRET=secret) == ["train"]
    assert other.stdout.readline() == "b''\n"


ON_RAY = """
import ray, headrace.cluster
from tests.ray_support import RayCluster
nodes = RayCluster()
driver = nodes.driver()
driver.__enter__()
service = headrace.cluster.start()

@ray.remote
class AgentLoopWorker:
    async def generate(self):
        self.client = headrace.connect()
        self.client.partition("rollouts").put(values([1]), keys=["a"])
        return os.getpid()

worker = AgentLoopWorker.options(name="agent_loop.0").remote()
service.address, ray.get(worker.generate.remote())
"""


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_real_ray_cluster_is_found_beside_another_service(host):
    pytest.importorskip("ray")
    serve_on(host)
    address, pid = host(ON_RAY)
    try:
        text = command(host, "status").stdout
    finally:
        host("nodes.close()")
    assert text.startswith(f"Headrace at {address}:") and "Partition rollouts: 1 row" in text
    assert f"ray::AgentLoopWorker on {socket.gethostname()} pid {pid} " in text
